"""Give each peer a virtual environment of its own, and the programs that it needs."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import rattler

from perf.catalogue import Entry

FOLDER = Path(sys.prefix, "peers")
UV = Path(sys.executable).with_name("uv")
# What `perf.trials` itself imports.
TRIAL_PACKAGES = ("psutil", "psycopg[binary]", "sqlalchemy", "uvloop")


@dataclass(frozen=True)
class Environment:
    python: Path = Path(sys.executable)
    path: str = os.environ["PATH"]


def prepare(entry: Entry) -> Environment:
    return _prepare(entry.system, entry.packages, entry.programs)


@cache
def _prepare(name: str, packages: tuple[str, ...], programs: tuple[str, ...]) -> Environment:
    python, path = Environment.python, Environment.path
    if programs:
        prefix = FOLDER / f"{name}-programs"
        asyncio.run(_install_programs(programs, prefix))
        path = os.pathsep.join([str(prefix / "bin"), path])
        if any(program.startswith("python=") for program in programs):
            python = prefix / "bin" / "python"
    if packages:
        _uv("venv", "--allow-existing", "--python", python, FOLDER / name)
        python = FOLDER / name / "bin" / "python"
        _uv("pip", "install", "--python", python, *packages, *TRIAL_PACKAGES)
    return Environment(python, path)


async def _install_programs(specs: Sequence[str], prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


def _uv(*arguments: str | Path) -> None:
    subprocess.run([UV, "--quiet", *arguments], check=True)
