import json
import threading

import pytest
from click.testing import CliRunner

from sqla_queue import SchemaError
from sqla_queue.cli import main
from sqla_queue.worker import health
from tests.faults import workload
from tests.faults.processes import APP
from tests.support.waiting import wait_until


@pytest.fixture
def probe(app, make_queue, monkeypatch):
    def probe(*options, url=app.url, driver="psycopg"):
        monkeypatch.setattr(workload, "jobs", make_queue(url, driver), raising=False)
        result = CliRunner().invoke(main, ["health", APP, *options])
        return result.exit_code, result.output.strip()

    return probe


def test_command_passes_only_while_a_worker_runs_on_this_host(app, make_queue, probe):
    assert probe()[0] == 1
    with make_queue(app.url).worker(name="ada"):
        assert probe() == probe(driver="asyncpg") == (0, "Healthy: 1 worker")
        assert json.loads(probe("--any-host", "--json")[1])["workers"] == ["ada"]
        assert probe("--host", "other") == (1, "Unhealthy: no worker of jobs on other is running")
    assert probe()[0] == 1


def test_command_fails_once_the_worker_is_silent(app, make_queue, probe, proxy):
    with make_queue(proxy.url).worker():
        proxy.refuse()
        app.sql("UPDATE jobs_registry SET updated_at = now() - interval '1 min'")

        code, output = probe()
        assert (code, output.endswith("has gone silent")) == (1, True)
        assert probe(url=proxy.url)[0] == 1


def test_worker_that_cannot_claim_is_unhealthy_until_it_can(
    app, tasks, make_queue, probe, monkeypatch
):
    monkeypatch.setattr(health, "STALLED_AFTER", 2)
    app.sql("ALTER TABLE jobs ADD CONSTRAINT closed CHECK (status <> 'processing')")
    with make_queue(app.url).worker(lease=0.6) as worker:
        app.enqueue(tasks.write, 1)
        wait_until(lambda: 'constraint "closed"' in probe()[1])
        wait_until(lambda: any('constraint "closed"' in each for each in worker.health().problems))

        app.sql("ALTER TABLE jobs DROP CONSTRAINT closed")
        wait_until(worker.health)
        wait_until(app.effects)


def test_blocked_event_loop_is_unhealthy(app, monkeypatch):
    monkeypatch.setattr(health, "LOOP_BLOCKED_AFTER", 0.1)
    release = threading.Event()

    @app.jobs.task
    async def block():
        release.wait()

    app.enqueue(block)
    with app.jobs.worker() as worker:
        wait_until(lambda: "event loop has been blocked" in str(worker.health().problems))
        release.set()
        wait_until(worker.health)


def test_background_loop_survives_an_unexpected_error(app, make_queue, caplog):
    jobs, calls = make_queue(app.url), []

    def call(database):
        calls.append(database)
        return 0.01 / (len(calls) != 2)

    jobs._definition.periodic.append(lambda: call)
    with jobs.worker() as worker:
        wait_until(lambda: len(calls) > 3)
        assert worker.health()
    assert "ZeroDivisionError" in caplog.text


def test_error_that_no_retry_can_mend_ends_the_worker(app, tasks, make_queue, in_folder):
    worker = make_queue(app.url).worker(grace=0).__enter__()
    app.sql("CREATE TABLE notes (job_id bigint REFERENCES jobs)")
    app.enqueue(tasks.crunch, 0)
    wait_until(lambda: "it has failed" in str(worker.health().problems))

    with pytest.raises(SchemaError):
        worker.__exit__(None)
