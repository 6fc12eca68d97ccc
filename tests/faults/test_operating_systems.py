"""Imitations of what is different on Windows, macOS and machines without psycopg's wheels."""

import asyncio
import os
import signal
import sys
import tomllib
from ctypes.util import find_library
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from sqlalchemy import text

from sqla_queue import AsyncContext
from sqla_queue.worker import executors
from tests.faults import workload
from tests.faults.processes import is_gone
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]

# Python runs a `sitecustomize` module at its start, in child processes too.
MACOS = """
import os, sys
from sqlalchemy import Pool, event
import sqla_queue.cli.commands.worker

sys.platform, started_as = "darwin", os.getpid()
event.listen(Pool, "connect", lambda *_: os.getpid() == started_as or os.abort())
"""
WINDOWS_PATHS = """
import platform
real = platform.uname()
platform.uname = lambda: real._replace(system="Windows")
"""


@pytest.fixture
def windows(monkeypatch):
    """psycopg itself then refuses the default event loop."""

    class Proactor(asyncio.SelectorEventLoop):
        pass

    for module in (asyncio, asyncio.events):
        monkeypatch.setattr(module, "new_event_loop", Proactor)
    monkeypatch.setattr(asyncio, "ProactorEventLoop", Proactor, raising=False)
    monkeypatch.setattr(executors, "find_spec", lambda _: None)  # it has no uvloop
    monkeypatch.setattr(sys, "platform", "win32")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg async", "asyncpg"])
def test_worker_runs_on_windows(app, tasks, make_queue, windows, driver):
    app.enqueue(tasks.write, 1)
    app.enqueue(tasks.write_async, 2)
    make_queue(app.url, driver).worker(burst=True).run()

    assert app.effects() == [1, 2]


def test_async_handlers_leave_a_callers_loop_that_psycopg_refuses(app, windows):
    @app.jobs.task(max_attempts=1)
    async def ask(ctx: AsyncContext):
        return await ctx.session.scalar(text("SELECT 1"))

    async def main():
        async with app.jobs.worker():
            await asyncio.to_thread(wait_until, lambda: app.get(job).result == 1)

    job = app.enqueue(ask)
    asyncio.run(main())


@pytest.fixture
def run_as_on(run, tmp_path):
    def run_as_on(system, *arguments):
        (folder := tmp_path / "site").mkdir()
        (folder / "sitecustomize.py").write_text(system)
        return run(*arguments, PYTHONPATH=os.pathsep.join([str(folder), str(ROOT)]))

    return run_as_on


def test_reloading_starts_the_worker_on_windows(app, tasks, run_as_on):
    app.enqueue(tasks.write, 1)
    worker = run_as_on(WINDOWS_PATHS, "worker", "--reload").started()
    wait_until(app.effects)
    worker.signal(signal.SIGINT)
    assert worker.exit_code() == 0


def test_sidecar_keeps_leases_where_a_fork_cannot_connect(app, tasks, run_as_on):
    worker = run_as_on(MACOS, "worker", "--lease", 1.5).started()
    [sidecar] = worker.children()
    wait_until(lambda: sidecar.num_threads() > 1)  # it has imported the application
    job = app.enqueue(tasks.crunch, 3)
    with workload.idle_queue(app.engine).worker(lease=0.3):
        wait_until(lambda: app.get(job).status == "done" or app.get(job).errors)

    assert (app.get(job).status, app.get(job).attempts) == ("done", 1)
    worker.signal(signal.SIGKILL)
    wait_until(lambda: is_gone(sidecar))


@pytest.mark.parametrize(
    ("system", "machine", "python", "has_wheel"),
    [
        ("linux", "x86_64", "CPython", True),
        ("linux", "aarch64", "CPython", True),
        ("darwin", "arm64", "CPython", True),
        ("win32", "AMD64", "CPython", True),
        ("win32", "ARM64", "CPython", False),
        ("linux", "armv7l", "CPython", False),
        ("linux", "s390x", "CPython", False),
        ("freebsd14", "amd64", "CPython", False),
        ("linux", "x86_64", "PyPy", False),
    ],
)
def test_psycopgs_wheel_is_required_only_where_there_is_one(system, machine, python, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    where = {
        "sys_platform": system,
        "platform_machine": machine,
        "platform_python_implementation": python,
    }
    needed = [
        each
        for each in map(Requirement, project["dependencies"])
        if each.name == "psycopg" and (not each.marker or each.marker.evaluate(where))
    ]
    assert needed
    assert any("binary" in each.extras for each in needed) == has_wheel


@pytest.mark.skipif(not find_library("pq"), reason="libpq is not installed")
def test_worker_runs_on_psycopg_without_its_wheel(app, tasks, run):
    app.enqueue(tasks.write, 1)
    app.enqueue(tasks.write_async, 2)

    assert run("worker", "--burst", PSYCOPG_IMPL="python").exit_code() == 0
    assert app.effects() == [1, 2]
