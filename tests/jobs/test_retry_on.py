"""`Retry` and `retry_on=`: a handler decides whether there is a next attempt, and when."""

import asyncio

import pytest
from sqlalchemy import text

from sqla_queue import Abort, ArgumentError, Context, DefinitionError, Retry, Snooze
from sqla_queue.monitoring.tracing import outcomes
from sqla_queue.testing import drain
from tests.support.app import Effect, Email, Job
from tests.support.waiting import wait_until


def wait_of(job):
    """Seconds from its last error to its next attempt."""
    return round((job.run_at - job.errors[-1].at).total_seconds())


def caused(error, cause):
    error.__cause__ = cause
    return error


def group(*errors):
    return ExceptionGroup("several", errors)


@pytest.mark.parametrize("is_async", [False, True])
def test_what_is_raised_decides_the_next_attempt(app, is_async):
    cases = [
        (Retry(), 100, "Retry"),
        (Retry(500, "busy"), 500, "Retry: busy"),
        (caused(Retry(500), KeyError("k")), 500, "Retry: KeyError: 'k'"),
        (ConnectionResetError("reset"), 100, "ConnectionResetError: reset"),
        (asyncio.CancelledError(), 100, "CancelledError"),
        (KeyError("k"), "dead", "KeyError: 'k'"),
        (Abort("no"), "dead", "Abort: no"),
        (group(OSError(), Retry(200), group(Retry(300, "b")), Snooze(900)), 300, "Retry: b"),
        (group(Snooze(900), OSError()), 100, "OSError"),
        (group(OSError(), Retry(200), KeyError()), "dead", "KeyError"),
    ]

    def call(index: int):
        raise cases[index][0]

    async def call_async(index: int):
        call(index)

    task = app.jobs.task(retry_on=OSError, backoff=100)(call_async if is_async else call)
    ids = app.enqueue_many(task, ({"index": n} for n in range(len(cases))))
    app.work()
    jobs = [app.get(each) for each in ids]
    assert [("dead" if j.status == "dead" else wait_of(j), j.last_error) for j in jobs] == [
        case[1:] for case in cases
    ]
    assert {job.attempts for job in jobs} == {1}
    assert "KeyError: 'k'\n\nThe above exception was the direct" in jobs[2].errors[0].traceback


def test_retry_rolls_back_and_gives_up_in_the_end(app):
    @app.jobs.task(max_attempts=3)
    def poll(ctx: Context):
        ctx.session.add(Effect(number=1))
        ctx.session.flush()
        raise Retry(60, "not ready")

    with app.Session.begin() as session:
        session.enqueue(poll)
        ran = drain(session, app.jobs, advance=121, raise_errors=False)
    assert [(job.status, job.attempts) for job in ran] == [
        ("pending", 1),
        ("pending", 2),
        ("dead", 3),
    ]
    assert app.effects() == []


def test_timeout_counts_as_a_timeout_error_also_for_spans(app):
    counted = {}

    class Counting:
        def __init__(self, ctx):
            self.ctx = ctx

        def __enter__(self): ...

        def __exit__(self, _, error, __):
            counted[self.ctx.task] = list(outcomes(self.ctx, error))

    async def hang():
        await asyncio.Event().wait()

    app.jobs.around(Counting)
    for name, retry_on in (("listed", [TimeoutError]), ("unlisted", ())):
        app.enqueue(app.jobs.task(name=name, retry_on=retry_on, timeout=0.01, backoff=100)(hang))
    app.work()
    assert [app.get(each).status for each in (1, 2)] == ["pending", "dead"]
    assert counted == {"listed": ["failed"], "unlisted": ["dead"]}


def test_failures_that_are_not_the_handlers_are_retried(app):
    @app.jobs.task(retry_on=(), backoff=100)
    def strict(ctx: Context):
        ctx.session.execute(text("DO $$ BEGIN RAISE serialization_failure; END $$"))

    app.sql(
        """INSERT INTO jobs (task, payload) VALUES ('strict', '{"newer": 1}'), ('strict', '{}')"""
    )
    with app.jobs.worker():  # the conflict counts as an attempt once its free retries are used up
        wait_until(
            lambda: app.sql("SELECT id FROM jobs WHERE attempts = 0 OR status = 'processing'") == []
        )
    assert [(app.get(n).status, app.get(n).attempts) for n in (1, 2)] == [("pending", 1)] * 2


def test_batches_subscribers_rows_and_claims(app):
    calls, topic = [], app.jobs.topic("news", int)

    @app.jobs.batch_task
    def throttled(items: list[int]):
        calls.append(items)
        raise Retry(500)

    @app.jobs.batch_task(retry_on=OSError, backoff=100)
    def itemised(items: list[int]):
        return [[Retry(500), OSError(), KeyError()][item] for item in items]

    @topic.subscriber(group="readers", retry_on=OSError)
    def read(event):
        raise KeyError

    @app.emails.handler(retry_on=OSError)
    def deliver(email: Email):
        raise Retry(500) if email.region == "eu" else KeyError

    with app.Session.begin() as session:
        session.enqueue(throttled, 0)
        session.fail(session.claim(Job), Retry(700))
        for task in (throttled, itemised):
            session.enqueue_many(task, [{"item": n} for n in range(3)])
        session.publish(topic, 1)
        for region in ("eu", "us"):
            session.enqueue(Email(region=region))
        drain(session, app.jobs, app.emails, raise_errors=False)
        jobs = [app.jobs.get(session, n) for n in range(1, 9)]
        jobs += [app.emails.get(session, n) for n in (1, 2)]
    assert calls == [[0, 1, 2]]
    assert ["dead" if job.status == "dead" else wait_of(job) for job in jobs] == [
        *(700, 500, 500, 500),
        *(500, 100, "dead"),
        "dead",
        *(500, "dead"),
    ]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"retry_on": OSError()}, "takes exception classes"),
        ({"retry_on": lambda error: True}, "raise Retry or Abort"),
        ({"retry_on": (OSError, Abort)}, "always ends a job"),
        ({"retry_on": ExceptionGroup}, "name those"),
        ({"autoretry_for": (OSError,)}, "Use retry_on="),
        ({"max_retries": 3}, "Use max_attempts="),
    ],
)
def test_bad_options_name_the_fix(app, options, fix):
    for define in (app.jobs.task, app.emails.handler):
        with pytest.raises((DefinitionError, ArgumentError), match=fix):
            define(**options)(deliver)


def deliver(email: Email): ...


def test_retry_takes_its_delay_first():
    with pytest.raises(TypeError, match=r"Retry\(reason=\.\.\.\) from error"):
        Retry(OSError("down"))


@pytest.mark.parametrize(
    ("option", "fix"),
    [
        ("countdown", "Use delay="),
        ("exc", r"Use raise Retry\(\.\.\.\) from error"),
        ("eta", "Use delay=eta - datetime"),
        ("max_retries", "Use the task's max_attempts="),
        ("dealy", "'dealy'. The options are delay, reason"),
    ],
)
def test_retry_in_celery_spelling_names_the_fix(option, fix):
    with pytest.raises(ArgumentError, match=fix):
        Retry(**{option: 5})
