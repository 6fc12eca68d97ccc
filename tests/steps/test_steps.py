"""`ctx.step()` and `ctx.checkpoint()`: what commits when, and what a later run is given."""

import uuid
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import event, select, text, update
from sqlalchemy.exc import IntegrityError

from sqla_queue import Abort, ArgumentError, Context, Locked, Snooze
from sqla_queue.handling import steps
from sqla_queue.jobs import steps as stored_steps
from tests.support.app import Effect, Email, Order
from tests.support.steps import retry, steps_of, write
from tests.support.waiting import wait_until


@dataclass
class Charge:
    amount: Decimal
    at: datetime


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.code, self.card = code, card


def fail_once(ctx):
    if ctx.attempt == 1:
        raise RuntimeError("not yet")


def new_order(app):
    with app.Session.begin() as session:
        session.add(order := Order())
        session.flush()
        session.expunge(order)
    return order


@pytest.mark.parametrize("runs_sql", [False, True])
def test_a_finished_step_commits_at_once_and_is_not_called_again(app, work, runs_sql):
    calls = []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> list[int]:
        def step(number: int) -> int:
            calls.append(number)
            write(ctx, number)
            if runs_sql:
                ctx.session.flush()
            if number == 3:
                fail_once(ctx)
            return number * 10

        results = [ctx.step("write", step, number) for number in (1, 2, 3)]
        write(ctx, 4)
        return results

    job = app.enqueue(flow)
    work()
    assert calls == [1, 2, 3, 3]
    assert app.effects() == [1, 2, 3, 4]
    record = app.get(job)
    assert record.result == [10, 20, 30]
    assert [(s.name, s.occurrence, s.kind, s.status, s.result) for s in record.steps] == [
        ("write", n, "step", "done", n * 10) for n in (1, 2, 3)
    ]
    assert all(record.enqueued_at < s.started_at < s.finished_at for s in record.steps)
    with app.Session() as session:
        assert app.jobs.find(session).jobs[0].steps == record.steps


def test_a_step_is_durable_before_the_next_begins_and_holds_no_connection(app):
    seen = []

    @app.jobs.task
    def flow(ctx: Context, order: Order) -> None:
        def look() -> None:
            seen.append((order.receipts, app.effects(), len(ctx._transaction.guards)))

        ctx.step("write", write, ctx, 1)
        ctx.step("look", look)

    app.enqueue(flow, new_order(app))
    app.work()
    assert seen == [(0, [1], 0)]


def test_a_first_run_reads_no_steps_and_jobs_share_their_commits(app, monkeypatch):
    monkeypatch.delattr(stored_steps, "read")

    @app.jobs.task
    async def flow(ctx, number: int) -> None:
        await ctx.step("nothing", lambda: None)
        await ctx.step("write", write, ctx, number)

    app.enqueue_many(flow, [{"number": n} for n in range(100)])
    app.work(concurrency=100)
    assert app.effects() == list(range(100))
    assert app.sql("SELECT count(DISTINCT xmin::text) FROM jobs_steps")[0] < 100
    same = "SELECT count(*) FROM effects WHERE xmin::text IN (SELECT xmin::text FROM jobs_steps)"
    assert app.sql(same) == [100]


def test_the_first_run_and_a_replay_see_the_same_values(app, work):
    at = datetime(2027, 3, 1, 12, tzinfo=ZoneInfo("Europe/Oslo"))
    seen = []

    def charge() -> Charge:
        return Charge(Decimal("1.10"), at)

    def ordered() -> dict[str, tuple[int, ...]]:
        return {"zebra": (1,), "a": ()}

    def loosely(value: int) -> "float | None":
        return value

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        functions = [charge, ordered, uuid.uuid4, partial(loosely, 1), lambda: (1, {2}), list]
        seen.append([ctx.step("value", each) for each in functions])
        fail_once(ctx)

    job = app.enqueue(flow)
    work()
    assert app.get(job).status == "done", app.get(job).last_error
    first, replayed = seen
    assert repr(first) == repr(replayed)
    assert first[0].at.tzinfo == at.tzinfo
    assert list(first[1]) == ["zebra", "a"]
    assert isinstance(first[2], uuid.UUID)
    assert first[4] == (1, {2})


def test_a_row_as_a_result_is_loaded_and_guarded_like_an_argument(app, work):
    seen = []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        def create() -> Order:
            ctx.session.add(order := Order(receipts=5))
            return order

        order = ctx.step("create", create)
        seen.append((type(order), order.id, order.receipts, order in ctx.session))
        fail_once(ctx)
        order.receipts += 1

    app.enqueue(flow)
    work()
    assert seen == [(Order, 1, 5, True)] * 2
    assert app.sql("SELECT receipts FROM orders") == [6]


@pytest.mark.parametrize("runs_sql", [False, True])
@pytest.mark.parametrize("kind", ["argument", "locked", "result"])
def test_steps_on_one_row_lose_no_update(app, kind, runs_sql):
    def add_up(ctx, order):
        def add() -> None:
            order.receipts += 1
            if runs_sql:
                ctx.session.flush()

        for _ in range(8):
            ctx.step("add", add)

    @app.jobs.task
    def argument(ctx: Context, order: Order) -> None:
        add_up(ctx, order)

    @app.jobs.task
    def locked(ctx: Context, order: Locked[Order]) -> None:
        add_up(ctx, order)

    @app.jobs.task
    def result(ctx: Context, order: Order) -> None:
        def find() -> Order:
            return ctx.session.get(Order, order.id + 1)

        add_up(ctx, ctx.step("find", find))

    order, _ = new_order(app), new_order(app)
    ids = app.enqueue_many(app.jobs.tasks[kind], [{"order": order}] * 6)
    app.work(concurrency=6)
    assert app.sql("SELECT sum(receipts) FROM orders") == [48]
    assert {app.get(job).attempts for job in ids} == {1}


def test_rows_that_steps_gave_are_let_go_with_the_handlers_last_reference(app):
    @app.jobs.task
    def flow(ctx: Context) -> int:
        def create() -> Order:
            ctx.session.add(order := Order())
            return order

        for _ in range(10):
            ctx.step("create", create)
        return len(ctx.session.identity_map)

    job = app.enqueue(flow)
    app.work()
    assert app.get(job).result <= 2


@pytest.mark.parametrize("writes", [False, True])
def test_a_step_whose_commit_got_no_answer_is_looked_up_and_not_repeated(app, monkeypatch, writes):
    calls, really_write = [], stored_steps.write

    def cut_off(connection, *arguments):
        monkeypatch.undo()
        written = really_write(connection, *arguments)
        connection.exec_driver_sql("COMMIT")
        connection.connection.driver_connection.close()
        return written if writes else connection.exec_driver_sql("SELECT 1")

    @app.jobs.task(max_attempts=1)
    def flow(ctx: Context) -> None:
        try:
            ctx.step("once", lambda: calls.append(write(ctx, 1) if writes else 1))
        except Exception:
            ctx.step("compensate", calls.append, 2)

    monkeypatch.setattr(stored_steps, "write", cut_off)
    job = app.enqueue(flow)
    with app.jobs.worker():
        wait_until(lambda: app.get(job).status.is_final)
    assert (app.get(job).status, calls, app.effects()) == ("done", [1], [1] * writes)
    assert "No answer came" in app.get(job).last_error


def test_a_deploy_may_add_remove_and_reorder_steps(app, work):
    names, calls = ["a", "b", "c"], []

    def step(name: str) -> str:
        calls.append(name)
        return name

    @app.jobs.task(max_attempts=1)
    def flow(ctx: Context) -> list[str]:
        results = [ctx.step(name, step, name) for name in names]
        assert "new" in names
        return results

    job = app.enqueue(flow)
    work()
    names[:] = ["new", "c", "a"]
    retry(app, job)
    work()
    assert calls == ["a", "b", "c", "new"]
    assert app.get(job).result == names


def test_a_stored_result_that_no_longer_fits_fails_with_its_name(app, work):
    def before() -> str:
        return "ten"

    def after() -> int:
        return 10

    versions = [before, after, after]

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> object:
        try:
            amount = ctx.step("price", versions.pop(0))
        except Exception:
            return "carried on"
        if amount == "ten":
            raise Snooze(0)
        return amount

    job = app.enqueue(flow)
    work()
    record = app.get(job)
    assert (record.status, record.attempts) == ("dead", 1)
    assert "step 'price' does not fit its type: Expected `int`, got `str`" in record.last_error
    retry(app, job, from_step="price")
    work()
    assert app.get(job).result == 10


def test_an_error_that_was_caught_is_raised_again_by_later_runs(app, work):
    calls, caught = [], []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context, order: Order) -> None:
        def charge() -> None:
            calls.append("charge")
            order.receipts += 1
            write(ctx, 1)
            if len(calls) == 1:
                raise Declined(51, card=Decimal(4))

        try:
            ctx.step("charge", charge)
        except Declined as error:
            caught.append((str(error), error.code, error.card, order.receipts))
            ctx.step("apologise", write, ctx, 2)
        fail_once(ctx)

    job = app.enqueue(flow, new_order(app))
    work()
    assert calls == ["charge"]
    assert caught == [("declined with 51", 51, Decimal(4), 0)] * 2
    assert app.effects() == [2]
    assert steps_of(app, job) == [("charge", "failed"), ("apologise", "done")]
    assert app.get(job).steps[0].error == "Declined: declined with 51"


def test_undoing_a_step_leaves_the_objects_of_earlier_steps(app):
    @app.jobs.task
    def flow(ctx: Context, number: int) -> None:
        def fail() -> None:
            write(ctx, -1)
            raise KeyError

        ctx.step("add", ctx.session.add, effect := Effect(number=number))
        with pytest.raises(KeyError):
            ctx.step("fail", fail)
        effect.number += 1000

    app.enqueue_many(flow, [{"number": n} for n in range(20)])
    app.work()
    assert app.effects() == list(range(1000, 1020))


def test_a_step_that_was_compensated_is_not_tried_again(app, work):
    calls = []

    def ship() -> None:
        calls.append("ship")
        raise OSError(5, "no van")

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        try:
            ctx.step("ship", ship)
        except OSError as error:
            calls.append(error.errno)
            ctx.step("refund", write, ctx, 1)
            raise

    job = app.enqueue(flow)
    work()
    assert calls == ["ship", 5, 5]
    assert (app.get(job).status, app.effects()) == ("dead", [1])


def test_a_write_that_the_database_refuses_is_the_steps_own_error(app, work):
    order = new_order(app)

    @app.jobs.task
    def flow(ctx: Context) -> str:
        try:
            ctx.step("duplicate", lambda: ctx.session.add(Order(id=order.id)))
        except IntegrityError:
            ctx.step("instead", write, ctx, 1)
            ctx.sleep("replay", 0.001)
            return "caught"
        return "missed"

    job = app.enqueue(flow)
    while app.get(job).status == "pending":
        work()
    assert (app.get(job).result, app.effects()) == ("caught", [1])


def test_a_dead_job_goes_on_from_its_failed_step_or_from_the_one_named(app, work):
    calls, dead = [], []

    def step(name: str) -> None:
        calls.append(name)
        if name == "c":
            raise Abort("broken")

    @app.jobs.task
    def flow(ctx: Context) -> None:
        for name in "abc":
            ctx.step(name, step, name)

    @flow.on_dead
    def note(ctx: Context) -> None:
        dead.append([step.status for step in ctx.dead_job.steps])

    job = app.enqueue(flow)
    work()
    assert steps_of(app, job) == [("a", "done"), ("b", "done"), ("c", "failed")]
    assert dead == [["done", "done", "failed"]]
    for options in ({}, {"from_step": "b"}):
        assert retry(app, job, **options) == 1
        work()
    assert "".join(calls) == "abc" + "c" + "bc"
    with pytest.raises(ArgumentError, match=r"has no step 'd'.*It has 'a', 'b', 'c'"):
        retry(app, job, from_step="d")


OUTSIDE = {
    "added a row of Effect": lambda ctx, order: write(ctx, 9),
    "changed a row of Order": lambda ctx, order: setattr(order, "receipts", 9),
    "deleted a row of Order": lambda ctx, order: ctx.session.delete(order),
    "wrote through": lambda ctx, order: ctx.session.execute(update(Order).values(receipts=9)),
    "wrote through ctx": lambda ctx, order: ctx.session.execute(
        text("/* why */ WITH new AS (INSERT INTO effects (number) VALUES (9)) SELECT 1")
    ),
    "enqueued or published": lambda ctx, order: ctx.session.publish("news"),
    "changed a setting": lambda ctx, order: ctx.session.execute(text("SET LOCAL app.tenant = 7")),
}


@pytest.mark.parametrize("what", OUTSIDE)
def test_a_write_outside_a_step_is_refused_if_a_step_follows(app, what):
    @app.jobs.task
    def flow(ctx: Context, order: Order) -> None:
        OUTSIDE[what](ctx, order)
        ctx.step("next", write, ctx, 1)

    job = app.enqueue(flow, new_order(app))
    app.work()
    record = app.get(job)
    assert record.status == "dead"
    assert what in record.last_error
    assert "before step 'next'" in record.last_error
    assert (app.effects(), app.sql("SELECT receipts FROM orders")) == ([], [0])


def test_reads_outside_a_step_and_the_applications_listeners_go_with_steps(app, work):
    commits = []

    @app.jobs.task
    def flow(ctx: Context, order: Order) -> None:
        event.listen(ctx.session, "after_commit", lambda _: commits.append(app.jobs))
        recent = select(Effect.number).cte("recent")
        ctx.session.execute(select(recent).with_for_update()).all()
        order.receipts = order.receipts
        ctx.step("one", write, ctx, 1)
        ctx.step("two", lambda: ctx.session.enqueue(follow_up) and None)

    @app.jobs.task
    def follow_up(ctx: Context) -> None:
        write(ctx, 2)

    app.enqueue(flow, new_order(app))
    work()
    assert (app.effects(), len(commits)) == ([1, 2], 2)


async def coroutine() -> None: ...


def in_savepoint(ctx):
    with ctx.session.begin_nested():
        ctx.step("a", list)


def across_a_checkpoint(ctx):
    for position in range(2):
        ctx.step("row", list)
        ctx.checkpoint(position)


def wrong_type() -> int:
    return "ten"


MISUSES = {
    "while another step is running": lambda ctx: ctx.step("a", ctx.step, "b", list),
    "Pass the function and its arguments": lambda ctx: ctx.step("a", 42),
    "A step's name must be": lambda ctx: ctx.step(list, list),
    "is async": lambda ctx: ctx.step("a", coroutine),
    "result of step 'a' does not fit its annotation": lambda ctx: ctx.step("a", wrong_type),
    "result of step 'a' cannot be written as JSON": lambda ctx: ctx.step("a", lambda: object()),
    "bytes as JSON, over the": lambda ctx: ctx.step("a", lambda: "x" * 2**21),
    "The checkpoint cannot be written": lambda ctx: ctx.checkpoint(object()),
    "Leave begin_nested()": in_savepoint,
    "position in the name": across_a_checkpoint,
    "cannot commit ctx.session": lambda ctx: ctx.step("a", ctx.session.commit),
    "must be a timedelta": lambda ctx: ctx.sleep("a", "1h"),
    "use ctx.step() for a plain function": lambda ctx: ctx.run("a", list),
    "limit of 5 steps": lambda ctx: [ctx.step("a", list) for _ in range(6)],
    "limit of 1 MiB": lambda ctx: [ctx.step("a", lambda: "x" * 2**19) for _ in range(2)],
}


def test_misuse_makes_the_job_dead_at_once_and_says_why(app, monkeypatch):
    monkeypatch.setattr(steps, "MOST_STEPS", 5)
    monkeypatch.setattr(steps, "MOST_BYTES", 2**20)

    @app.jobs.task
    def flow(ctx: Context, problem: str) -> None:
        try:
            MISUSES[problem](ctx)
        except Exception:
            write(ctx, 1)

    ids = app.enqueue_many(flow, [{"problem": each} for each in MISUSES])
    app.work()
    for problem, record in zip(MISUSES, map(app.get, ids), strict=True):
        assert (record.status, record.attempts) == ("dead", 1), problem
        assert problem in record.last_error
    assert app.effects() == []


def test_batches_and_rows_have_no_steps(app):
    @app.jobs.batch_task
    def many(ctx: Context, numbers: list[int]) -> None:
        ctx.step("a", list)

    @app.emails.handler
    def one(ctx: Context, email: Email) -> None:
        ctx.sleep("a", 1)

    ids = app.enqueue_many(many, [{"item": 1}, {"item": 2}])
    with app.Session.begin() as session:
        session.enqueue(Email())
    app.work()
    app.emails.worker(burst=True).run()
    assert app.counts() == {"dead": 2}
    assert "cannot have steps, as it is the handler of a batch" in app.get(ids[0]).last_error
    assert "handler of a RowQueue" in app.sql("SELECT queue_last_error FROM emails")[0]


def test_a_loop_goes_on_from_its_checkpoint(app, work):
    starts = []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        ctx.step("prepare", write, ctx, 100)
        starts.append(ctx.last_checkpoint)
        for position in range((ctx.last_checkpoint or (0,))[0], 4):
            write(ctx, position)
            if position == 2:
                fail_once(ctx)
            ctx.checkpoint((position + 1, Decimal(1)))
            assert ctx.last_checkpoint == (position + 1, Decimal(1))

    job = app.enqueue(flow)
    work()
    assert starts == [None, (2, Decimal(1))]
    assert app.effects() == [0, 1, 2, 3, 100]
    assert [(s.kind, s.result) for s in app.get(job).steps] == [
        ("step", 100),
        ("checkpoint", [4, "1"]),
    ]


@pytest.mark.parametrize("runs_sql", [False, True])
@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("claim_token = 1, lease_expires_at = now() + interval '1 day'", "processing"),
        ("cancel_requested = true", "cancelled"),
    ],
)
def test_a_step_is_fenced_by_its_claim(app, runs_sql, change, status):
    went_on = []

    @app.jobs.task
    def flow(ctx: Context) -> None:
        def step() -> None:
            write(ctx, 1)
            if runs_sql:
                ctx.session.flush()
            app.sql(f"UPDATE jobs SET {change}")

        try:
            ctx.step("late", step)
        except Exception:
            ctx.step("next", went_on.append, True)

    job = app.enqueue(flow)
    app.work()
    record = app.get(job)
    assert (record.status, record.steps, app.effects(), went_on) == (status, [], [], [])
