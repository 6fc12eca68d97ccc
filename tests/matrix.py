"""Runs the suite on the oldest and newest of what the library supports.

python -m tests.matrix [--core] [--run NAME]... [pytest arguments]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from sqla_queue.testing.postgres.guardian import helper_command

ROOT = Path(__file__).parent.parent
ENVIRONMENTS = ROOT / ".venv" / "matrix"


class Run(NamedTuple):
    python: str
    sqlalchemy: str
    """A line, with the newest of all else, or "lowest" for every bound in pyproject.toml."""
    sync_driver: str
    async_driver: str
    postgresql: str


RUNS = {
    "lowest": Run("3.11", "lowest", "psycopg2", "asyncpg", "15"),
    "lowest-psycopg": Run("3.11", "lowest", "psycopg", "psycopg", "14"),
    "sqlalchemy-2.0": Run("3.11", "2.0", "psycopg2", "asyncpg", "14"),
    "newest": Run("3.14", "2.1", "psycopg", "psycopg", "18"),
}
# What --core leaves out, to save time. A new folder is in until it is named here.
NOT_CORE = [
    *("chaos", "dashboard/browser", "demo", "doctor"),
    *("faults", "maintenance", "model", "testing"),
]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], cwd=ROOT, check=True)


def interpreter(version):
    """This Python if it is that version, or else conda-forge's."""
    if sys.version.startswith(f"{version}."):
        return sys.executable
    prefix = ENVIRONMENTS / f"python-{version}"
    complete = prefix / ".complete"
    if not complete.exists():
        shutil.rmtree(prefix, ignore_errors=True)
        # The build's name rules out the free-threaded one.
        package = f"python {version}.* *_cp{version.replace('.', '')}"
        with tempfile.TemporaryDirectory() as downloads:
            download = [*helper_command("_download.py"), package, prefix, downloads]
            subprocess.run(download, check=True)
        complete.touch()
    return prefix / "bin" / "python"


def install(run):
    """Make the run's virtual environment, and return its Python."""
    folder = ENVIRONMENTS / f"{run.python}-{run.sqlalchemy}"
    python, pins = folder / "bin" / "python", folder / "pins.txt"
    uv("venv", "--clear", "--python", interpreter(run.python), folder)
    project = ["pyproject.toml", "--all-extras", "--python", python]
    if run.sqlalchemy == "lowest":
        # Resolved apart from the test tools, so that none of them can lift a version unnoticed.
        uv("pip", "compile", *project, "--resolution=lowest-direct", "--no-deps", "-o", pins)
    else:
        pins.write_text(f"sqlalchemy=={run.sqlalchemy}.*\n")
    options = ["--compile-bytecode", "--editable", ".", "--group", "dev", "--constraints", pins]
    uv("pip", "install", *options, "--requirements", *project)
    return python


def passes(name, arguments):
    run = RUNS[name]
    print(f"\n{name}: {run}", flush=True)
    environment = os.environ | {
        "SQLA_QUEUE_TEST_SYNC_DRIVER": run.sync_driver,
        "SQLA_QUEUE_TEST_ASYNC_DRIVER": run.async_driver,
        "SQLA_QUEUE_POSTGRES_VERSION": run.postgresql,
    }
    pytest = subprocess.run([install(run), "-m", "pytest", *arguments], cwd=ROOT, env=environment)
    return pytest.returncode == 0


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--core", action="store_true", help=f"leave out {', '.join(NOT_CORE)}")
    parser.add_argument("--run", action="append", choices=RUNS, help="only these runs")
    options, arguments = parser.parse_known_args()
    if options.core:
        arguments += [f"--ignore=tests/{folder}" for folder in NOT_CORE]
    results = {name: passes(name, arguments) for name in options.run or RUNS}
    for name, passed in results.items():
        print("passed" if passed else "FAILED", name)
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
