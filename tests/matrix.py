"""Runs the suite on both SQLAlchemy lines, all three drivers, and the oldest and newest server.

python -m tests.matrix [pytest arguments]
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Run(NamedTuple):
    sqlalchemy: str
    sync_driver: str
    async_driver: str
    postgresql: str


RUNS = [Run("2.0", "psycopg2", "asyncpg", "14"), Run("2.1", "psycopg", "psycopg", "18")]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], cwd=ROOT, check=True)


def passes(run, arguments):
    print(f"\n{run}", flush=True)
    folder = ROOT / ".venv" / f"sqlalchemy-{run.sqlalchemy}"
    python = folder / "bin" / "python"
    uv("venv", "--allow-existing", "--python", sys.executable, folder)
    project = ["--editable", ".", "--requirements", "pyproject.toml", "--all-extras"]
    wanted = f"sqlalchemy=={run.sqlalchemy}.*"
    uv(
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        python,
        *project,
        "--group",
        "dev",
        wanted,
    )
    environment = os.environ | {
        "SQLA_QUEUE_TEST_SYNC_DRIVER": run.sync_driver,
        "SQLA_QUEUE_TEST_ASYNC_DRIVER": run.async_driver,
        "SQLA_QUEUE_POSTGRES_VERSION": run.postgresql,
    }
    pytest = subprocess.run([python, "-m", "pytest", *arguments], cwd=ROOT, env=environment)
    return pytest.returncode == 0


if __name__ == "__main__":
    results = {run: passes(run, sys.argv[1:]) for run in RUNS}
    for run, passed in results.items():
        print("passed" if passed else "FAILED", run)
    sys.exit(not all(results.values()))
