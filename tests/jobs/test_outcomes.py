"""Whatever a handler does, its outcome is recorded and its neighbours are unharmed."""

import asyncio
import contextlib
import math
import threading

import pytest

from sqla_queue import Context
from tests.support.app import Effect, Email, Order
from tests.support.waiting import wait_until


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def deep_failure(depth=300):
    try:
        return deep_failure(depth - 1) if depth else 1 / 0
    except Exception as error:
        raise ValueError("x" * 1000) from error


@pytest.mark.parametrize("is_async", [False, True])
def test_anything_raised_fails_only_that_job(app, is_async, caplog):
    caplog.set_level("CRITICAL", "sqla_queue.job")  # xdist cannot report a lone surrogate
    errors = [
        (ValueError("a\x00b \ud800 '\"\\ {} %s"), "ValueError: a\\x00b \\ud800 '\"\\ {} %s"),
        (ValueError("x" * 10_000_000), "ValueError: xxx"),
        (Unprintable(), "Unprintable"),
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (GeneratorExit(), "GeneratorExit"),
        (asyncio.CancelledError(), "CancelledError"),
        (BaseExceptionGroup("both", [SystemExit(), KeyError()]), "SystemExit"),
    ]

    def explode(index: int):
        if index < len(errors):
            raise errors[index][0]

    async def explode_async(index: int):
        explode(index)

    task = app.jobs.task(max_attempts=1)(explode_async if is_async else explode)
    *failed, _ = app.enqueue_many(task, ({"index": n} for n in range(len(errors) + 1)))
    app.work()
    assert app.counts() == {"dead": len(errors), "done": 1}
    for job, (_, expected) in zip(map(app.get, failed), errors, strict=True):
        assert job.last_error.startswith(expected)
        assert len(job.last_error) + len(job.errors[0].traceback) < 20_000


def test_huge_traceback_keeps_both_ends(app):
    job = app.enqueue(app.jobs.task(max_attempts=1)(deep_failure), 50)
    app.work()
    traceback = app.get(job).errors[0].traceback
    assert "ZeroDivisionError" in traceback
    assert traceback.endswith("xxx\n")
    assert len(traceback) < 17_000


def test_result_that_is_not_json_does_not_undo_the_work(app):
    results = [object(), math.nan, "\x00", "\ud800", "x" * 2**21, Order()]

    @app.jobs.task
    def odd(ctx: Context, index: int, writes: bool):
        if writes:
            ctx.session.add(Effect(number=index))
        return results[index]

    calls = [{"index": n, "writes": w} for n in range(len(results)) for w in (False, True)]
    jobs = app.enqueue_many(odd, calls)
    app.work()
    assert app.counts() == {"done": len(calls)}
    assert all("result_not_kept" in app.get(job).result for job in jobs)
    assert app.effects() == list(range(len(results)))


def test_falsy_and_awkward_results_are_kept(app):
    results = [0, False, "", [], {"None": 'a"b\\c,{d}'}, None, "NULL"]
    jobs = app.enqueue_many(
        app.jobs.task(name="pick")(lambda index: results[index]),
        ({"index": n} for n in range(len(results))),
    )
    app.work()
    assert [app.get(job).result for job in jobs] == results


def test_job_that_cannot_be_decoded_fails_alone_with_the_reason(app):
    @app.jobs.task
    def send(order: Order, copies: int = 1):
        order.receipts += copies

    app.sql("INSERT INTO orders VALUES (1, '', 0)")
    payloads = ['{"order": 1}', '{"order": 1, "copies": "x"}', "[1]", '{"order": 2}']
    for payload in [*payloads, '{"order": 1, "newer": 1}']:
        app.sql("INSERT INTO jobs (task, payload) VALUES ('send', CAST(:p AS jsonb))", p=payload)
    app.work()
    jobs = [app.get(job) for job in range(1, 6)]
    assert [job.status for job in jobs] == ["done", "dead", "dead", "dead", "pending"]
    assert "Expected `int`, got `str` - at `$.copies`" in jobs[1].last_error
    assert "Order 2 no longer exists" in jobs[3].last_error
    assert "unknown field `newer`" in jobs[4].last_error


def test_coroutine_from_a_sync_wrapper_is_not_called_done(app):
    async def inner(): ...

    job = app.enqueue(app.jobs.task(name="wrapped", max_attempts=1)(lambda: inner()))
    app.work()
    assert "returned a coroutine" in app.get(job).last_error


def test_hook_cannot_swallow_a_failure(app):
    app.jobs.around(lambda _: contextlib.suppress(ValueError))

    @app.jobs.task(max_attempts=1)
    def broken():
        raise ValueError

    app.enqueue(broken)
    app.work()
    assert app.counts() == {"dead": 1}


def test_outcome_that_a_constraint_rejects_fails_alone(app):
    app.sql("ALTER TABLE jobs_history ADD CHECK (tenant_id <> 13)")
    task = app.jobs.task(name="quick", max_attempts=1)(lambda: None)
    app.enqueue_many(task, [{}] * 4)
    refused = app.enqueue(task.using(columns={"tenant_id": 13}))
    app.enqueue_many(task, [{}] * 15)
    app.work()
    assert app.counts() == {"done": 19, "dead": 1}
    assert "check constraint" in app.get(refused).last_error


def test_row_that_somebody_has_locked_holds_up_no_other(app):
    is_locked, started = threading.Event(), threading.Event()

    @app.emails.handler(backoff=3600)
    def deliver(email: Email):
        started.set()
        is_locked.wait()
        raise ValueError

    with app.Session.begin() as session:
        for _ in range(6):
            session.enqueue(Email())
    failed = "SELECT id FROM emails WHERE queue_last_error IS NOT NULL ORDER BY id"
    with app.emails.worker(concurrency=2, burst=True), app.Session() as session:
        started.wait()
        session.get(Email, 1, with_for_update=True)
        is_locked.set()
        wait_until(lambda: app.sql(failed) == [2, 3, 4, 5, 6])
    assert app.sql(failed) == [1, 2, 3, 4, 5, 6]


def test_row_that_was_locked_past_its_lease_is_not_run_twice(app):
    attempts, may_finish = [], threading.Event()

    @app.emails.handler
    def deliver(ctx: Context, email: Email):
        attempts.append(ctx.attempt)
        may_finish.wait()

    with app.Session.begin() as session:
        session.enqueue(Email())
    is_expired = "SELECT queue_lease_expires_at < now() FROM emails"
    with app.emails.worker(lease=3):
        wait_until(lambda: attempts)
        with app.Session.begin() as session:
            session.get(Email, 1, with_for_update=True)
            wait_until(lambda: app.sql(is_expired) == [True])
        wait_until(lambda: app.sql(is_expired) == [False])
        may_finish.set()
    assert app.sql("SELECT queue_attempts FROM emails") == attempts == [1]


def test_jobs_may_be_named_by_their_records(app):
    @app.jobs.task
    def idle(): ...

    first, *_ = app.enqueue_many(idle, [{}] * 3)
    with app.Session.begin() as session:
        assert app.jobs.cancel(session, app.jobs.get(session, first)) == 1
        assert app.jobs.cancel(session, app.jobs.find(session, status="pending")) == 2
    assert app.counts() == {"cancelled": 3}
