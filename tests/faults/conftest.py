from types import SimpleNamespace

import pytest
from sqlalchemy import Engine, create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from tests.chaos.proxy import Proxy
from tests.faults import workload
from tests.faults.processes import APP, Command

DRIVERS = [
    "psycopg",
    "asyncpg",
    pytest.param("psycopg2", marks=pytest.mark.slow),
    pytest.param("psycopg async", marks=pytest.mark.slow),
]


@pytest.fixture
def tasks(app):
    """The tasks that worker processes know, to enqueue through `app`."""
    return SimpleNamespace(**workload.define(app.engine).tasks)


@pytest.fixture
def run(app, tmp_path):
    """Starts `sqla-queue COMMAND APP ...`, and kills its process group after the test."""
    started = []

    def run(command, *options, url=app.url, application=APP, **environment):
        log = tmp_path / f"{len(started)}.log"
        started.append(Command([command, application, *options], url, tmp_path, log, environment))
        return started[-1]

    yield run
    for each in started:
        each.close()


@pytest.fixture
def traces(tmp_path):
    """The process of each run that left a trace of this name."""

    def traces(name):
        file = tmp_path / f"{name}.trace"
        return [int(pid) for pid in file.read_text().split()] if file.exists() else []

    return traces


@pytest.fixture
def open_gate(tmp_path):
    return (tmp_path / "gate").touch


@pytest.fixture
def proxy(app):
    with Proxy(app.url) as proxy:
        yield proxy


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture
def make_queue(app):
    """A queue on the tables of `app`, reached at another URL or by another driver."""
    engines = []

    def make_queue(url, driver="psycopg", **options):
        name, _, kind = driver.partition(" ")
        make = create_async_engine if name == "asyncpg" or kind else create_engine
        engine = make(url.set(drivername=f"postgresql+{name}"), **options)
        engines.append(engine)
        return workload.define(engine)

    yield make_queue
    for engine in engines:
        if isinstance(engine, Engine):
            engine.dispose()


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    """For the handlers of workload.py that use files, when they run in this process."""
    monkeypatch.chdir(tmp_path)
