"""What a step returns, and what a later run is given for it."""

import uuid
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from sqla_queue import Context, Locked, Snooze
from tests.support.app import Order
from tests.support.steps import fail_once, new_order, retry


@dataclass
class Charge:
    amount: Decimal
    at: datetime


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
