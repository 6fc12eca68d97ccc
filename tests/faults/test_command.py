"""`sqla-queue worker` with no supervisor, and what holds with or without one."""

import os
import signal

import pytest
from click.testing import CliRunner

from sqla_queue.cli import main
from sqla_queue.cli.commands.worker import _own_command, worker_command
from tests.faults.processes import is_gone
from tests.faults.workload import idle_queue
from tests.support.waiting import wait_until

either_way = pytest.mark.parametrize(
    "mode", [(), pytest.param(("--processes", 1), marks=pytest.mark.slow)], ids=["alone", "child"]
)


def test_burst_works_its_queues_and_logs_only_failures(app, tasks, run):
    app.enqueue(tasks.write.using(queue="mail"), 1)
    app.enqueue(tasks.write_async.using(queue="reports"), 2)
    app.enqueue(tasks.write, 3)
    forked = app.enqueue(tasks.fork_and_terminate.using(queue="mail"))
    app.enqueue(tasks.connect_elsewhere.using(queue="mail", max_attempts=1))
    worker = run("worker", "--queue", "mail, reports", "--burst")

    assert worker.exit_code() == 0
    assert app.effects() == [1, 2]
    assert app.get(forked).result == -signal.SIGTERM
    lines = (line for line in worker.output.splitlines() if "jobs_history" not in line)
    levels = [line.split()[2] for line in lines if line[:1].isdigit()]
    assert levels == ["INFO", "ERROR", "INFO"]
    assert "RuntimeError: Could not reach amqp://shop:***@broker" in worker.output


def test_a_mistyped_queue_is_pointed_out(run):
    worker = run("worker", "--queue", "defualt,x", "--burst")
    assert worker.exit_code() == 0
    [warning] = (line for line in worker.output.splitlines() if "WARNING" in line)
    assert warning.endswith("no queue 'defualt'. Did you mean default?")


@either_way
def test_handler_that_holds_the_gil_past_its_lease_keeps_its_job(app, tasks, run, traces, mode):
    job = app.enqueue(tasks.crunch, 3)
    with idle_queue(app.engine).worker(lease=0.3):
        assert run("worker", "--lease", 1.2, "--burst", *mode).exit_code() == 0

    assert (app.get(job).status, app.get(job).attempts) == ("done", 1)
    assert len(traces("crunch")) == 1


@either_way
def test_stopped_worker_loses_its_job_and_its_late_writes_are_rejected(
    app, tasks, run, traces, open_gate, mode
):
    job = app.enqueue(tasks.gated, 1)
    sleeper = run("worker", "--lease", 1, "--burst", *mode)
    [pid] = wait_until(lambda: traces("gated1"))
    os.kill(pid, signal.SIGSTOP)
    open_gate()
    other = run("worker", "--lease", 1, "--burst")
    assert other.exit_code() == 0
    os.kill(pid, signal.SIGCONT)

    assert sleeper.exit_code() == 0
    assert app.get(job).result == other.pid
    assert app.effects() == [1]


@pytest.mark.slow
def test_locks_of_a_stopped_worker_do_not_hold_up_the_next_attempt(
    app, tasks, run, traces, open_gate
):
    app.sql("INSERT INTO orders (email, receipts) VALUES ('ada@example.com', 0)")
    app.enqueue(tasks.gated, 1, locks_orders=True)
    sleeper = run("worker", "--lease", 1, "--burst")
    wait_until(lambda: traces("gated1"))
    sleeper.signal(signal.SIGSTOP)
    open_gate()

    assert run("worker", "--lease", 1, "--burst").exit_code() == 0
    sleeper.signal(signal.SIGCONT)
    assert sleeper.exit_code() == 0
    assert app.sql("SELECT receipts FROM orders") == [1]


@pytest.mark.slow
def test_claim_that_the_worker_does_not_know_of_is_not_kept_alive(app, tasks, run, traces):
    app.enqueue(tasks.crunch, 600)
    run("worker", "--lease", 1)
    wait_until(lambda: traces("crunch"))
    [job] = app.sql(
        "INSERT INTO jobs (task, status, attempts, claim_token, claimed_by, started_at,"
        " lease_expires_at) SELECT 'anything', status, 1, 7, claimed_by, now() - interval '1 min',"
        " now() + interval '1 s' FROM jobs RETURNING id"
    )
    with idle_queue(app.engine).worker(lease=1):
        wait_until(lambda: app.get(job).status == "done")
    assert app.counts() == {"done": 1, "processing": 1}


@pytest.mark.slow
@either_way
def test_first_sigterm_waits_for_jobs_and_a_second_hands_them_back(app, tasks, run, traces, mode):
    job = app.enqueue(tasks.gated, 1)
    worker = run("worker", "--grace", 600, "--lease", 0.6, *mode)
    wait_until(lambda: traces("gated1"))
    worker.signal(signal.SIGTERM)
    [signalled_at] = app.sql("SELECT now()")
    renewed = "SELECT lease_expires_at > CAST(:at AS timestamptz) + '1 s' FROM jobs"
    wait_until(lambda: app.sql(renewed, at=signalled_at)[0])
    unclaimed = app.enqueue(tasks.write, 2)
    others = worker.children()
    worker.signal(signal.SIGTERM)

    assert worker.exit_code() == 0
    assert all(map(is_gone, others))
    for each in (job, unclaimed):
        assert (app.get(each).status, app.get(each).attempts) == ("pending", 0)


def test_sigterm_while_the_application_loads_exits_quietly(run, traces):
    worker = run("worker", WORKLOAD_WAITS_AT_IMPORT="1")
    wait_until(lambda: traces("import"))
    worker.signal(signal.SIGTERM)

    assert (worker.exit_code(), worker.output) == (0, "")


@pytest.mark.slow
def test_killed_worker_leaves_no_process(run):
    worker = run("worker").started()
    [sidecar] = worker.children()
    worker.signal(signal.SIGKILL)

    wait_until(lambda: is_gone(sidecar))


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_wrong_password_ends_the_command_without_showing_it(app, run, driver):
    worker = run("worker", url=app.url.set(drivername=f"postgresql+{driver}", password="hunter2"))

    assert worker.exit_code() == 1
    assert "password authentication failed" in worker.output
    assert "hunter2" not in worker.output


@pytest.mark.slow
def test_reload_restarts_the_worker_with_the_new_code(app, run, tmp_path):
    def write_application(answer):
        source = "from tests.faults.workload import jobs\n@jobs.task\ndef ask(): return {!r}\n"
        (tmp_path / "shop.py").write_text(source.format(answer))

    def answer():
        [job] = app.sql("INSERT INTO jobs (task) VALUES ('ask') RETURNING id")
        return wait_until(lambda: app.get(job).result)

    write_application("old")
    worker = run("worker", "--reload", application="shop:jobs")
    assert answer() == "old"
    write_application("newer")
    worker.started(2)
    assert answer() == "newer"
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == 0
    assert worker.output.count(" has stopped. ") == 2


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("--max-memory", "lots", "512MB"),
        ("--concurrency", "0", "--concurrency"),
        ("--lease", "1ms", "at least 0.1 seconds"),
        ("--listen-url", "shop:hunter2@db/shop", "postgresql://"),
        ("--listen-url", "postgresql://shop:hunter2@db:port/shop", "postgresql://"),
    ],
)
def test_bad_option_is_refused_with_the_fix(option, value, complaint):
    result = CliRunner().invoke(main, ["worker", "shop:jobs", option, value])

    assert result.exit_code == 2
    assert complaint in result.output
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--payload-budget 1.5kB --max-memory 2GB --max-jobs 5 --metrics-port 0 --burst",
        "-q mail,reports -q bulk --schema acme -c 3 -p 2 --lease 1.5m --grace 0 --log-level ERROR",
    ],
)
def test_a_child_process_is_started_with_the_same_options(options):
    parent = worker_command.make_context("worker", ["shop:jobs", *options.split()])
    words = _own_command(parent)

    child = worker_command.make_context("worker", words[words.index("worker") + 1 :])

    assert child.params == parent.params
