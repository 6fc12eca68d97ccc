from types import SimpleNamespace

import pytest

from tests.chaos.proxy import Proxy
from tests.faults import workload
from tests.faults.processes import APP, Command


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
