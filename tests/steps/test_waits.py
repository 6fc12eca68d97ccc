"""`ctx.sleep()`, `ctx.wait_for()` and `jobs.send()`."""

import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest
from sqlalchemy import text

from sqla_queue import Abort, ArgumentError, Context, Limit
from sqla_queue.testing import drain
from tests.support.app import Job, Order
from tests.support.maintaining import findings, maintain
from tests.support.steps import let_pass, retry, send, steps_of, write
from tests.support.waiting import PATIENCE, wait_until

DAY = 86_400


@dataclass
class Approval:
    by: str


@pytest.fixture
def approve(app):
    @app.jobs.task
    def approve(ctx: Context) -> str:
        return ctx.wait_for("approved", Approval, timeout=DAY).by

    return approve


def test_a_sleep_frees_the_job_at_no_cost_and_cannot_be_caught(app, work):
    runs = []

    @app.jobs.task(max_attempts=1, timeout=60, expires=60)
    def flow(ctx: Context) -> None:
        runs.append(ctx.attempt)
        for number in (1, 2):
            ctx.step("write", write, ctx, number)
            try:
                ctx.sleep("rest", timedelta(days=1))
            except BaseException:
                write(ctx, 9)

    job = app.enqueue(flow)
    work()
    record = app.get(job)
    assert (record.status, record.attempts, record.errors) == ("pending", 0, [])
    assert (record.waits_for.name, record.waits_for.kind) == ("rest", "sleep")
    assert timedelta(0) <= record.run_at - record.waits_for.wake_at < timedelta(minutes=1)
    for _ in range(2):
        let_pass(app, DAY)
        work()
    assert (app.get(job).status, app.get(job).waits_for) == ("done", None)
    assert (runs, app.effects()) == ([1, 1, 1], [1, 2])


def test_a_job_that_is_woken_early_sleeps_on_to_the_same_time(app):
    flow = app.jobs.task(name="flow")(lambda ctx: ctx.sleep("rest", DAY))
    job = app.enqueue(flow)
    app.work()
    let_pass(app, DAY / 2)
    before = app.get(job)
    with app.Session.begin() as session:
        app.jobs.reschedule(session, job, delay=0)
    app.work()
    after = app.get(job)
    assert after.started_at > before.started_at
    assert after.waits_for.wake_at == before.waits_for.wake_at
    assert abs(after.run_at - before.run_at) < timedelta(minutes=1)


def test_a_message_wakes_its_job_and_commits_with_its_sender(app, work, approve):
    job = app.enqueue(approve)
    work()
    with app.Session() as session:
        assert app.jobs.send(session, "approved", Approval("nobody"), to=job) == 1
    send(app, "something else", to=job)
    started_at = app.get(job).started_at
    work()
    assert app.get(job).started_at == started_at
    send(app, "approved", Approval("ops"), to=job)
    work()
    assert app.get(job).result == "ops"
    assert app.get(job).steps[0].result == {"by": "ops"}
    assert send(app, "approved", Approval("late"), to=job) == 0


def test_early_messages_are_kept_and_each_is_taken_once_in_order(app, work):
    @app.jobs.task
    def flow(ctx: Context) -> list[int]:
        return [ctx.wait_for("number", int) for _ in range(4)]

    with app.Session.begin() as session:
        handle = session.enqueue(flow)
        for number in (3, 1):
            app.jobs.send(session, "number", number, to=handle)
    work()
    assert app.get(handle).waits_for.occurrence == 3
    assert app.get(handle).waits_for.wake_at is None
    for number in (1, 2, 7):
        send(app, "number", number, to=handle)
    work()
    assert app.get(handle).result == [3, 1, 1, 2]


def test_a_message_goes_to_several_jobs_or_by_a_condition(app, approve):
    ids = [app.enqueue(approve.using(columns={"tenant_id": tenant})) for tenant in (1, 1, 2, 3)]
    assert send(app, "approved", {"by": "one"}, to=Job.tenant_id == 1) == 2
    assert send(app, "approved", {"by": "rest"}, to=[*ids[2:], ids[2], 999]) == 2
    assert send(app, "approved", to=[]) == 0
    app.work()
    assert [app.get(job).result for job in ids] == ["one", "one", "rest", "rest"]
    for name, message, to in [("", 1, 1), ("a", object(), 1), ("a", "\0", 1), ("a", 1, None)]:
        with pytest.raises(ArgumentError):
            send(app, name, message, to=to)


def test_rows_are_current_after_a_wait_that_did_not_sleep(app):
    @app.jobs.task
    def flow(ctx: Context, order: Order) -> list[int]:
        def meanwhile() -> None:
            with app.Session.begin() as session:
                session.get(Order, order.id).receipts = 7
                session.add(other := Order(receipts=8))
                app.jobs.send(session, "paid", other, to=ctx.job_id)

        ctx.step("meanwhile", meanwhile)
        other = ctx.wait_for("paid", Order)
        return [order.receipts, other.receipts]

    with app.Session.begin() as session:
        session.add(order := Order())
        handle = session.enqueue(flow, order)
    app.work()
    assert app.get(handle).result == [7, 8]


@pytest.mark.parametrize(("sent_after", "result"), [(DAY - 60, [1, 2]), (DAY + 60, [None, 1])])
def test_a_message_counts_by_when_it_was_sent_however_late_the_worker(app, sent_after, result):
    @app.jobs.task
    def flow(ctx: Context) -> list[int | None]:
        try:
            first = ctx.wait_for("number", int, timeout=DAY)
        except TimeoutError:
            first = None
        ctx.sleep("replay", 60)
        return [first, ctx.wait_for("number", int)]

    job = app.enqueue(flow)
    app.work()
    let_pass(app, sent_after)
    for number in (1, 2):
        send(app, "number", number, to=job)
    for _ in range(2):
        let_pass(app, DAY)
        app.work()
    assert app.get(job).result == result


def test_a_message_that_commits_after_the_timeout_goes_to_the_next_wait(app):
    @app.jobs.task
    def flow(ctx: Context) -> str:
        try:
            return ctx.wait_for("word", str, timeout=DAY)
        except TimeoutError:
            return "then " + ctx.wait_for("word", str)

    job = app.enqueue(flow)
    app.work()
    with app.Session.begin() as session:
        app.jobs.send(session, "word", "hello", to=job)
        earlier = "UPDATE jobs_messages SET sent_at = (SELECT sent_at - interval '2 days')"
        session.execute(text(earlier))
        let_pass(app, DAY)
        app.work()
        assert steps_of(app, job) == [("word", "failed"), ("word", "waiting")]
    app.work()
    assert app.get(job).result == "then hello"


def test_an_uncaught_timeout_makes_the_job_dead_and_a_retry_waits_anew(app, work, approve):
    job = app.enqueue(approve)
    work()
    let_pass(app, DAY)
    work()
    record = app.get(job)
    assert (record.status, record.attempts) == ("dead", 1)
    assert record.last_error == "TimeoutError: No message 'approved' came in time"
    assert send(app, "approved", Approval("ops"), to=job) == 1
    retry(app, job)
    work()
    assert app.get(job).result == "ops"


def test_retrying_from_a_step_drops_its_message_and_keeps_later_ones(app):
    @app.jobs.task
    def flow(ctx: Context) -> list[int]:
        numbers = [ctx.wait_for("first", int), ctx.wait_for("second", int)]
        if numbers[0] < 0:
            raise Abort
        return numbers

    job = app.enqueue(flow)
    send(app, "second", 2, to=job)
    for wrong in ("one", -1):
        send(app, "first", wrong, to=job)
        app.work()
        assert ("step 'first' does not fit" in app.get(job).last_error) == (wrong == "one")
        assert retry(app, job, from_step="first") == 1
    send(app, "first", 1, to=job)
    app.work()
    assert app.get(job).result == [1, 2]


def test_a_message_that_commits_just_as_the_job_goes_to_sleep_wakes_it(app):
    is_falling_asleep, has_been_heard = threading.Event(), threading.Event()

    @app.jobs.task
    def flow(ctx: Context) -> str:
        try:
            return ctx.wait_for("word", str)
        finally:
            is_falling_asleep.set()
            has_been_heard.wait(PATIENCE)

    job = app.enqueue(flow)
    with app.jobs.worker():
        is_falling_asleep.wait(PATIENCE)
        send(app, "word", "hello", to=job)
        wait_until(lambda: not app.sql("SELECT id FROM jobs_signals"))
        has_been_heard.set()
        wait_until(lambda: app.get(job).result == "hello", timeout=20)


def test_a_senders_open_transaction_stops_nothing(app, approve):
    held, locked, free = (app.enqueue(approve) for _ in range(3))
    with app.jobs.worker(), app.Session() as sender:
        app.jobs.send(sender, "approved", Approval("slow"), to=[held, free])
        wait_until(lambda: all(app.get(job).waits_for for job in (held, locked, free)))
        sender.get(Job, locked, with_for_update=True)
        send(app, "approved", Approval("quick"), to=[locked, free])
        wait_until(lambda: app.get(free).result == "quick")
        assert app.get(held).status == app.get(locked).status == "pending"
        sender.commit()
        wait_until(lambda: [app.get(job).result for job in (held, locked)] == ["slow", "quick"])


def test_a_wait_that_a_deploy_has_removed_wakes_nobody(app):
    names, runs = ["old"], []

    @app.jobs.task
    def flow(ctx: Context) -> None:
        runs.append(names[0])
        ctx.wait_for(names[0])

    job = app.enqueue(flow)
    app.work()
    names[0] = "new"
    send(app, "old", to=job)
    app.work()
    assert (runs, app.get(job).waits_for.name) == (["old", "new"], "new")


def test_maintenance_wakes_a_job_whose_signal_was_dropped(app, approve):
    job = app.enqueue(approve)
    app.work()
    send(app, "approved", Approval("ops"), to=job)
    app.sql("DELETE FROM jobs_signals")
    maintain(app.jobs)
    app.work()
    assert app.get(job).result == "ops"


def test_a_sleeping_job_keeps_its_keys_and_leaves_its_place_under_a_limit(app, work):
    started = []

    @app.jobs.task(limit=Limit(running=1))
    def flow(ctx: Context, name: str) -> None:
        ctx.step("start", started.append, name)
        ctx.sleep("rest", DAY)

    in_line, only = flow.using(serial="key"), flow.using(unique=True, unique_until="finished")
    app.enqueue_many(in_line, [{"name": "first"}, {"name": "second"}])
    unique = app.enqueue(only, "unique")
    work()
    assert sorted(started) == ["first", "unique"]
    assert app.enqueue(only, "unique") == unique
    let_pass(app, DAY)
    work()
    assert started[2:] == ["second"]


def test_a_run_that_reaches_a_wait_clears_the_job_of_an_earlier_crash(app, approve):
    job = app.enqueue(approve)
    app.sql("UPDATE jobs SET lease_lapsed = true")
    app.work()
    assert app.get(job).lease_lapsed is False


def test_sleeping_jobs_do_not_look_stuck(app, approve):
    app.enqueue_many(approve.using(serial="key"), [{}, {}])
    with app.jobs.worker() as worker:
        wait_until(lambda: app.get(1).waits_for)
        app.sql("UPDATE jobs SET enqueued_at = (SELECT enqueued_at - interval '3 days')")
        found = findings(app, max_wait=0.001, max_stall=0.001)
        assert not {code for code, each in found.items() if "job" in each.summary.lower()}
        assert not worker.health().problems


def test_drain_runs_three_days_at_once(app):
    @app.jobs.task
    def flow(ctx: Context) -> str:
        ctx.sleep("one day", timedelta(days=1))
        try:
            return ctx.wait_for("approved", str, timeout=timedelta(days=2))
        except TimeoutError:
            return "gave up"

    with app.Session() as session:
        late, never = session.enqueue(flow), session.enqueue(flow)
        ran = drain(session, app.jobs, advance=timedelta(days=2, hours=23))
        assert [each.waits_for.name for each in ran] == ["one day"] * 2 + ["approved"] * 2
        app.jobs.send(session, "approved", "just in time", to=late)
        ran = drain(session, app.jobs, advance=timedelta(hours=1))
        assert {each.id: each.result for each in ran} == {
            late.id: "just in time",
            never.id: "gave up",
        }
        assert [step.status for step in ran[-1].steps] == ["done", "failed"]


def test_a_long_loop_of_short_waits_is_not_replayed_for_each(app):
    runs = []

    @app.jobs.task
    def flow(ctx: Context) -> None:
        runs.append(1)
        for _ in range(300):
            ctx.step("work", list)
        for _ in range(30):
            ctx.sleep("pause", 0.01)

    job = app.enqueue(flow)
    with app.jobs.worker():
        wait_until(lambda: app.counts() == {"done": 1})
    assert len(app.get(job).steps) == 330
    assert len(runs) < 15
