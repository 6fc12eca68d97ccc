"""Whatever the application's code does, a job gets its outcome and the log gets the real cause."""

import asyncio
import io
import logging
import logging.config
import signal
from contextlib import contextmanager

import pytest

from sqla_queue import Abort, AsyncContext, Snooze
from sqla_queue.codec.failures import unwrapped
from sqla_queue.handling import batches
from sqla_queue.jobs import leases
from sqla_queue.monitoring.tracing import outcomes
from sqla_queue.schema import columns_of
from tests.support.app import Email, Job
from tests.support.waiting import wait_until

JOB_LOGGER = logging.getLogger("sqla_queue.job")


def work_until(app, condition):
    """Unlike a burst, this fails if a job is stranded."""
    with app.jobs.worker(concurrency=2, grace=0) as worker:
        wait_until(condition)
        assert worker.health()


def errors_logged(caplog):
    return [each for each in caplog.records if each.levelno == logging.ERROR]


def raiser(error):
    def raise_it(*_, **__):
        raise error

    return raise_it


@pytest.fixture
def fails(app):
    return app.jobs.task(name="fails", max_attempts=1)(lambda: 1 / 0)


# The application's code misbehaves


def test_a_record_factory_may_set_the_fields_of_a_job(app, fails, caplog, monkeypatch):
    def with_job_id(*details, **options):
        record = logging.LogRecord(*details, **options)
        record.job_id = None
        return record

    monkeypatch.setattr(logging, "_logRecordFactory", with_job_id)
    ids = app.enqueue_many(fails, [{}] * 10)
    work_until(app, lambda: app.counts() == {"dead": 10})
    assert sorted(each.job_id for each in errors_logged(caplog)) == ids


@pytest.mark.parametrize("part", ["factory", "filter", "handler"])
def test_broken_logging_stops_nothing_and_falls_back_to_stderr(
    app, fails, caplog, capsys, monkeypatch, part
):
    caplog.set_level(logging.DEBUG, "sqla_queue")
    broken = raiser(SystemExit("no logging today"))
    app.enqueue_many(fails, [{}] * 3)
    if part == "factory":
        monkeypatch.setattr(logging, "_logRecordFactory", broken)
    elif part == "filter":
        monkeypatch.setattr(caplog.handler, "filters", [broken])
    else:
        monkeypatch.setattr(caplog.handler, "emit", broken)
    work_until(app, lambda: app.counts() == {"dead": 3})
    assert capsys.readouterr().err.count("and is dead") == 3


@pytest.mark.parametrize("is_async", [False, True])
def test_errors_that_cannot_be_examined_still_fail_their_jobs(app, is_async):
    methods = ["__str__", "__getattr__", "__setattr__", "__bool__", "__eq__"]

    def fail(method: str):
        raise type("Odd", (Abort,), {method: raiser(KeyError("odd"))})

    async def fail_async(method: str):
        fail(method)

    task = app.jobs.task(name="fail")(fail_async if is_async else fail)
    ids = app.enqueue_many(task, [{"method": each} for each in methods])
    work_until(app, lambda: app.counts() == {"dead": len(methods)})
    assert {app.get(each).last_error[:3] for each in ids} == {"Odd"}


@pytest.mark.parametrize("backoff", [raiser(SystemExit()), lambda _: float("nan")])
def test_a_broken_backoff_gives_way_to_the_default(app, backoff):
    app.enqueue(app.jobs.task(name="fail", backoff=backoff)(lambda: 1 / 0))
    is_due_soon = "SELECT 1 FROM jobs WHERE last_error > '' AND run_at < now() + '1 min'"
    work_until(app, lambda: app.sql(is_due_soon))


@pytest.mark.parametrize("is_async", [False, True])
def test_an_error_before_the_handler_is_called_fails_its_jobs(app, monkeypatch, is_async):
    def index(items: list[int]): ...

    async def index_async(items: list[int]): ...

    task = app.jobs.batch_task(size=2, max_attempts=1)(index_async if is_async else index)
    monkeypatch.setattr(batches, "by_tenant", raiser(ValueError()))
    app.enqueue_many(task, [{"item": 1}, {"item": 2}])
    work_until(app, lambda: app.counts() == {"dead": 2})


@pytest.mark.parametrize(
    "hook",
    [
        pytest.param(raiser(SystemExit()), marks=pytest.mark.slow),
        lambda _, __, h: h.update(bad="\0"),
    ],
)
def test_an_enqueue_hook_that_fails_a_cron_tick_stops_nothing_else(app, fails, caplog, hook):
    app.jobs.task(name="tick", cron="* * * * *")(lambda: None)
    app.work()
    app.sql("""UPDATE jobs_registry SET data = data || '{"checked_at": "2020-01-01T00:00Z"}'""")
    job = app.enqueue(fails)
    app.jobs.on_enqueue(hook)
    work_until(app, lambda: app.get(job).status == "dead")
    assert "Could not enqueue the cron task tick" in caplog.text


def test_a_service_outlives_an_exit_in_one_of_its_steps(app, fails):
    exits = [SystemExit()]

    def exit_once(_):
        if exits and app.counts() == {"dead": 1}:
            raise exits.pop()
        return 0.01

    app.jobs._definition.periodic.append(lambda: exit_once)
    app.enqueue(fails)
    with app.jobs.worker():
        wait_until(lambda: not exits)
        app.enqueue(fails)
        wait_until(lambda: app.counts() == {"dead": 2})


# Exception groups


async def raise_in_task_group(error, depth):
    if not depth:
        raise error from KeyError("the first cause")
    async with asyncio.TaskGroup() as group:
        group.create_task(raise_in_task_group(error, depth - 1))


@pytest.mark.parametrize("has_hook", [False, True])
def test_an_error_in_a_task_group_counts_as_itself(app, caplog, has_hook):
    errors, seen = [Abort("no account"), Snooze(60), ValueError("bad sum")], []

    @app.jobs.task(backoff=60)
    async def act(number: int):
        await raise_in_task_group(errors[number], depth=2)

    @contextmanager
    def watch(ctx):
        try:
            yield
        except Exception as error:
            seen.extend(outcomes(ctx, error))
            raise

    if has_hook:
        app.jobs.around(watch)
    ids = app.enqueue_many(act, [{"number": number} for number in range(3)])
    app.work()
    assert [(job.status, job.attempts, job.last_error) for job in map(app.get, ids)] == [
        ("dead", 1, "Abort: no account"),
        ("pending", 0, None),
        ("pending", 1, "ValueError: bad sum"),
    ]
    assert sorted(seen) == (["dead", "failed", "snoozed"] if has_hook else [])
    assert "the first cause" in caplog.text
    assert "unhandled errors" not in caplog.text


def test_a_group_counts_as_its_error_for_one_item_of_a_batch(app):
    errors = [Abort("no account"), Snooze(60), ValueError("bad sum")]

    @app.jobs.batch_task(backoff=60)
    async def act(numbers: list[int]):
        calls = (raise_in_task_group(errors[number], depth=2) for number in numbers)
        return await asyncio.gather(*calls, return_exceptions=True)

    ids = app.enqueue_many(act, [{"item": number} for number in range(3)])
    app.work()
    assert [(job.status, job.attempts, job.last_error) for job in map(app.get, ids)] == [
        ("dead", 1, "Abort: no account"),
        ("pending", 0, None),
        ("pending", 1, "ValueError: bad sum"),
    ]


@pytest.mark.parametrize(("error", "status"), [(Abort("why"), "dead"), (OSError("why"), "pending")])
def test_a_group_counts_as_its_error_in_the_claim_api(app, error, status):
    with app.Session.begin() as session:
        session.enqueue(Email())
        [email] = session.claim(Email)
        session.fail(email, ExceptionGroup("outer", [ExceptionGroup("inner", [error])]))
        assert email.queue_status == status
        assert email.queue_last_error == f"{type(error).__name__}: why"


def test_the_rest_of_a_group_stays_in_the_traceback(app):
    @app.jobs.task
    async def act(ctx: AsyncContext):
        raise ExceptionGroup("two checks", [Snooze(1), ValueError("bad sum"), Abort("no account")])

    job = app.enqueue(act)
    app.work()
    assert app.get(job).last_error == "Abort: no account"
    [text] = app.sql("SELECT errors->0->>'traceback' FROM jobs")
    assert "ValueError: bad sum" in text
    assert "two checks" in text
    assert "During handling" not in text


def test_a_failure_outranks_a_snooze_and_a_long_snooze_a_short_one():
    short, long, failure = Snooze(1), Snooze(9), ValueError()
    assert unwrapped(ExceptionGroup("", [short, failure])) is failure
    assert unwrapped(ExceptionGroup("", [short, long])) is long


# Logging configuration

INI = """
[loggers]
keys=root
[handlers]
keys=
[formatters]
keys=
[logger_root]
handlers=
"""


@pytest.fixture
def output(monkeypatch):
    """What reaches `sqla_queue`. The configuration of logging is put back after the test."""
    for each in logging.root.manager.loggerDict.values():
        if isinstance(each, logging.Logger):
            monkeypatch.setitem(vars(each), "disabled", each.disabled)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.config, "_clearExistingHandlers", lambda: None)
    handler = logging.StreamHandler(io.StringIO())
    monkeypatch.setattr(logging.getLogger("sqla_queue"), "handlers", [handler])
    yield handler.stream
    JOB_LOGGER.setLevel(logging.NOTSET)


@pytest.mark.parametrize("is_file", [False, True])
def test_disabling_existing_loggers_does_not_silence_the_worker(app, fails, output, is_file):
    if is_file:
        logging.config.fileConfig(io.StringIO(INI))
    else:
        logging.config.dictConfig({"version": 1})
    app.enqueue(fails)
    app.work()
    assert "and is dead" in output.getvalue()


@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_logger_that_is_silenced_by_name_stays_silent(app, fails, output, is_disabled):
    JOB_LOGGER.disabled = is_disabled
    named = {} if is_disabled else {JOB_LOGGER.name: {"level": "CRITICAL"}}
    logging.config.dictConfig({"version": 1, "loggers": named})
    app.enqueue(fails)
    app.work()
    assert "and is dead" not in output.getvalue()


# Deaths


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "cause", "driver"),
    [
        (0, "exited with code 0", "psycopg"),
        (3, "exited with code 3", "asyncpg"),
        (-signal.SIGSEGV, "(SIGSEGV)", "psycopg2"),
    ],
)
def test_a_crash_is_named_in_the_jobs_error_and_its_death_is_logged(
    app, tasks, run, code, cause, driver
):
    job = app.enqueue(tasks.crash, code)
    url = app.url.set(drivername=f"postgresql+{driver}")
    supervisor = run("worker", "--processes", 1, "--burst", url=url)

    assert supervisor.exit_code() == 0
    assert cause in (error := app.get(job).last_error)
    assert supervisor.output.count(f"Job {job} (crash) is dead: {error}") == 1


def test_a_death_by_lease_is_logged_for_jobs_and_rows(app, fails, caplog):
    lapsed = "{0}status = 'processing', {0}attempts = 20, {0}max_attempts = 20, {0}isolated = true,"
    lapsed += " {0}claim_token = 1, {0}lease_expires_at = now() - interval '1 s'"
    app.enqueue(fails)
    with app.Session.begin() as session:
        session.enqueue(Email())
    app.sql(f"UPDATE jobs SET {lapsed.format('')}")
    app.sql(f"UPDATE emails SET {lapsed.format('queue_')}")
    with app.engine.begin() as connection:
        for model in (Job, Email):
            leases.reclaim(connection, columns_of(model))
    assert [(each.job_id, each.getMessage()) for each in errors_logged(caplog)] == [
        (1, f"Job 1 ({name}) is dead: {leases.LEASE_EXPIRED}") for name in ("fails", "Email")
    ]


def test_a_death_through_the_claim_api_is_logged(app, fails, caplog):
    ids = [app.enqueue(fails.using(max_attempts=attempts)) for attempts in (1, 2)]
    with app.Session.begin() as session:
        session.enqueue(Email())
        session.fail(session.claim(Job, limit=2), "no answer")
        session.fail(session.claim(Email), Abort("no address"))
    assert [each.getMessage() for each in errors_logged(caplog)] == [
        f"Job {ids[0]} (fails) is dead: no answer",
        "Job 1 (Email) is dead: Abort: no address",
    ]


def test_a_death_with_a_parent_is_logged_once(app, fails, caplog):
    parents = [app.enqueue(fails), app.enqueue(fails.using(delay=0.2))]
    child = app.enqueue(fails.using(after=parents))
    work_until(app, lambda: app.counts() == {"dead": 3} and not app.sql("TABLE jobs_signals"))
    assert caplog.text.count(f"Job {child} (fails) is dead: Its parent") == 1


def test_a_death_by_a_refused_completion_is_logged(app, caplog):
    app.sql("ALTER TABLE jobs_history ADD CHECK (task <> 'refused')")
    app.enqueue(app.jobs.task(name="refused", max_attempts=1)(lambda: None))
    app.work()
    assert "and is dead" in caplog.text
