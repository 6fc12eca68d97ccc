"""What people write without thinking of replay, and what a step's commit must not spoil."""

import asyncio
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import TypeVar

import pytest
from sqlalchemy import func, select

from sqla_queue import AsyncContext, Context, JobHandle, Locked
from sqla_queue.codec import raised
from sqla_queue.handling.row_arguments import RowArgument
from tests.support.app import Order
from tests.support.steps import let_pass, write
from tests.support.waiting import PATIENCE

T = TypeVar("T")


@pytest.fixture
def order(app):
    with app.Session(expire_on_commit=False) as session:
        session.add(order := Order())
        session.commit()
    return order


def test_a_wait_until_a_time_goes_on_once_that_has_passed(app, work):
    deadline = datetime.now(UTC) + timedelta(hours=1)

    @app.jobs.task
    def flow(ctx: Context) -> str:
        ctx.sleep("until", deadline - datetime.now(UTC))
        try:
            return ctx.wait_for("word", str, timeout=deadline - datetime.now(UTC))
        except TimeoutError:
            return "too late"

    job = app.enqueue(flow)
    work()
    deadline -= timedelta(hours=2)
    let_pass(app, 7200)
    work()
    assert app.get(job).result == "too late"


def test_a_step_that_enqueues_gives_the_ids_of_its_jobs(app, work):
    other, seen = app.jobs.task(name="other")(lambda: None), []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        def several() -> list[JobHandle]:
            return [ctx.session.enqueue(other)]

        handles = [
            ctx.step("method", ctx.session.enqueue, other),
            ctx.step("lambda", lambda: ctx.session.enqueue(other)),
            *ctx.step("list", several),
        ]
        batch = ctx.step("many", ctx.session.enqueue_many, other, [{}, {}])
        seen.append([*(each.id for each in handles), *batch, type(batch).__name__])
        assert ctx.attempt > 1

    app.enqueue(flow)
    work()
    assert seen == [[2, 3, 4, 5, 6, "JobBatch"]] * 2
    assert app.counts() == {"done": 6}


def test_a_result_without_a_type_of_its_own_may_have_gaps(app):
    day, seen = date(2027, 3, 1), []
    values = [
        [None, day],
        [{"paid": None, "id": 1}, {"id": 2, "paid": day, "fee": Decimal(1)}],
        [(1, None), (2, [day]), (3, [])],
        [1, "a", [{"b": None}]],
    ]

    def generic(value: T) -> T:
        return value

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        seen.append([ctx.step("value", generic, each) for each in values])
        assert ctx.attempt > 1

    job = app.enqueue(flow)
    app.work()
    assert repr(seen) == repr([values] * 2), app.get(job).last_error


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("how", ["select", "get"])
def test_a_row_that_a_later_step_locks_is_read_afresh(app, order, how, is_async):
    kept = []

    def add_one(session) -> None:
        if how == "get":
            kept.append(session.get(Order, order.id, with_for_update=True))
        else:
            kept.append(session.scalars(select(Order).with_for_update()).one())
        kept[-1].receipts += 1

    def meanwhile():
        app.sql("UPDATE orders SET receipts = receipts + 10")

    @app.jobs.task
    def flow(ctx: Context) -> None:
        ctx.step("add", add_one, ctx.session)
        meanwhile()
        ctx.step("add", lambda: add_one(ctx.session) or add_one(ctx.session))

    @app.jobs.task
    async def async_flow(ctx: AsyncContext) -> None:
        await ctx.step("add", ctx.session.run_sync, add_one)
        meanwhile()
        await ctx.step("add", ctx.session.run_sync, lambda each: add_one(each) or add_one(each))

    app.enqueue(async_flow if is_async else flow)
    app.work()
    assert app.sql("SELECT receipts FROM orders") == [13]


def through_the_driver(session):
    session.connection().connection.cursor().execute("INSERT INTO effects (number) VALUES (9)")


@pytest.mark.parametrize(
    "outside", [lambda session: session.scalar(select(func.note())), through_the_driver]
)
def test_a_write_outside_a_step_is_refused_however_it_is_spelled(app, order, outside):
    app.sql(
        "CREATE OR REPLACE FUNCTION note() RETURNS int LANGUAGE sql "
        "AS 'INSERT INTO effects (number) VALUES (9) RETURNING 1'"
    )

    @app.jobs.task(backoff=0)
    def flow(ctx: Context, order: Locked[Order]) -> None:
        ctx.session.scalar(select(func.nextval("effects_id_seq")))
        ctx.step("first", write, ctx, 1)
        outside(ctx.session)
        ctx.step(f"attempt {ctx.attempt}", list)
        assert ctx.attempt > 1

    job = app.enqueue(flow, order)
    app.work()
    assert app.effects() == [1]
    assert "outside a step and before step 'attempt 1'" in app.get(job).last_error


def test_an_error_is_final_if_a_task_that_starts_later_may_act_on_it(app, work):
    calls = []

    def book() -> None:
        calls.append("book")
        raise OSError

    @app.jobs.task(backoff=0)
    async def flow(ctx: AsyncContext) -> None:
        async def branch(name, function, *args):
            await ctx.step(name, function, *args)

        [error] = await asyncio.gather(branch("book", book), return_exceptions=True)
        if error:
            await asyncio.gather(branch("refund", write, ctx, 1))
        assert ctx.attempt > 1

    app.enqueue(flow)
    work()
    assert (calls, app.effects()) == (["book"], [1])


def test_jobs_that_have_met_on_a_steps_row_take_turns_from_then_on(app, order):
    both, calls = threading.Barrier(2, timeout=PATIENCE), []

    @app.jobs.task
    def flow(ctx: Context) -> None:
        def find() -> Order:
            return ctx.session.get(Order, order.id)

        def add() -> None:
            calls.append(found.receipts)
            if len(calls) <= 2:
                both.wait()
            found.receipts += 1

        found = ctx.step("find", find)
        ctx.step("add", add)

    app.enqueue_many(flow, [{}] * 20)
    app.work(concurrency=2)
    assert app.sql("SELECT receipts FROM orders") == [20]
    assert len(calls) <= 23


def test_the_rows_that_earlier_steps_gave_cost_a_later_step_nothing(app, monkeypatch):
    looks = []
    monkeypatch.setattr(
        RowArgument,
        "__getattribute__",
        lambda self, name: looks.append(None) or object.__getattribute__(self, name),
    )

    @app.jobs.task
    def flow(ctx: Context) -> list[int]:
        def create() -> Order:
            ctx.session.add(order := Order())
            return order

        kept, costs = [], []
        for _ in range(30):
            looks.clear()
            kept.append(ctx.step("create", create))
            costs.append(len(looks))
        return costs

    job = app.enqueue(flow)
    app.work()
    assert app.get(job).result[-1] == app.get(job).result[2]


def test_a_stored_error_is_rebuilt_without_a_search_through_all_classes(monkeypatch):
    monkeypatch.delattr(raised, "_subclasses")
    assert repr(raised.rebuild(raised.encode(TimeoutError("late")))) == "TimeoutError('late')"


def test_a_stored_group_of_errors_is_caught_as_the_first_was():
    group = ExceptionGroup("both", [KeyError("a"), ExceptionGroup("inner", [OSError("b")])])
    assert repr(raised.rebuild(raised.encode(group))) == repr(group)
