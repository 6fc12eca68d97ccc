"""Handlers that take the items of many jobs at once."""

from dataclasses import dataclass

import pytest

from sqla_queue import ArgumentError, AsyncContext, Context, DefinitionError, Snooze
from tests.support.app import Effect, Order
from tests.support.waiting import wait_until


@dataclass
class Reading:
    sensor: str
    value: float


def test_batches_fill_up_and_other_tasks_stay_out(app):
    batches = []

    @app.jobs.batch_task(size=50)
    def store(numbers: list[int]):
        batches.append(numbers)

    @app.jobs.task
    def plain(): ...

    with app.Session.begin() as session:
        for number in range(120):
            session.enqueue(store, number)
            session.enqueue(plain)
    app.work(concurrency=1)
    assert batches == [list(range(50)), list(range(50, 100)), list(range(100, 120))]
    assert app.counts() == {"done": 240}


def test_item_is_given_whole_or_by_its_fields(app):
    seen = []

    @app.jobs.batch_task(size=10)
    async def store(readings: list[Reading]):
        seen.extend(readings)

    app.enqueue(store, Reading("a", 1))
    app.enqueue(store, sensor="b", value=2)
    app.enqueue_many(store, [{"sensor": "c", "value": 3}, {"item": Reading("d", 4)}])
    with pytest.raises(ArgumentError, match="value"):
        app.enqueue(store, sensor="e")
    app.work()
    assert seen == [Reading(sensor, n) for n, sensor in enumerate("abcd", 1)]


@pytest.mark.parametrize(
    "shape",
    [tuple, lambda outcomes: dict(enumerate(outcomes)), lambda outcomes: [*outcomes, None]],
    ids=["tuple", "dict", "too long"],
)
def test_an_exception_in_a_result_of_the_wrong_shape_is_not_called_done(app, shape):
    @app.jobs.batch_task(max_attempts=1)
    def store(ctx: Context, numbers: list[int]):
        ctx.session.add_all(Effect(number=number) for number in numbers)
        return shape([ValueError("odd") if number % 2 else None for number in numbers])

    ids = app.enqueue_many(store, ({"item": n} for n in range(4)))
    app.work()
    assert [app.get(each).status for each in ids] == ["done", "dead"] * 2
    assert "one result or exception for each" in app.get(ids[1]).last_error
    assert "ValueError: odd" in app.get(ids[1]).errors[0].traceback
    assert app.effects() == [0, 2]


def test_work_that_was_left_to_a_generator_is_not_called_done(app):
    def wrapped():
        yield

    lazy = app.jobs.batch_task(name="lazy", max_attempts=1)(lambda items: map(print, items))
    plain = app.jobs.task(name="plain", max_attempts=1)(lambda: wrapped())
    ids = [app.enqueue(lazy, 1), app.enqueue(plain)]
    app.work()
    assert "returned a map" in app.get(ids[0]).last_error
    assert "returned a generator" in app.get(ids[1]).last_error


def test_one_bad_item_fails_alone_and_writes_happen_once(app):
    @app.jobs.batch_task(size=64, max_attempts=1)
    def store(ctx: Context, numbers: list[int]):
        ctx.session.add_all(Effect(number=number) for number in numbers)
        ctx.session.flush()
        assert 13 not in numbers

    ids = app.enqueue_many(store, ({"item": n} for n in range(64)))
    (garbled,) = app.sql(
        """INSERT INTO jobs (task, payload) VALUES ('store', '{"item": "x"}') RETURNING id"""
    )
    app.work()
    assert app.effects() == [number for number in range(64) if number != 13]
    assert app.sql("SELECT id FROM jobs WHERE status = 'dead' ORDER BY id") == [ids[13], garbled]


def test_handler_may_answer_for_each_item(app):
    calls = []

    @app.jobs.batch_task(size=10, max_attempts=1)
    async def store(ctx: AsyncContext, numbers: list[int]):
        calls.append(ctx.job_ids)
        ctx.session.add(Effect(number=0))
        return [10, ValueError("no"), Snooze(3600), None]

    ids = app.enqueue_many(store, ({"item": n} for n in range(4)))
    app.work()
    assert calls == [ids]
    assert [(app.get(job).status, app.get(job).result) for job in ids] == [
        ("done", 10),
        ("dead", None),
        ("pending", None),
        ("done", None),
    ]
    assert app.effects() == [0]


def test_items_may_be_rows_and_a_deleted_one_fails_alone(app):
    @app.jobs.batch_task(size=10)
    def send(orders: list[Order]):
        for order in orders:
            order.receipts += 1

    with app.Session.begin() as session:
        session.add_all(orders := [Order(), Order(), Order()])
        for order in orders:
            session.enqueue(send, order)
    app.sql("DELETE FROM orders WHERE id = 2")
    app.work()
    assert app.sql("SELECT receipts FROM orders") == [1, 1]
    assert app.counts() == {"done": 2, "dead": 1}


def test_writes_for_a_job_that_was_cancelled_midway_are_undone(app):
    calls = []

    @app.jobs.batch_task(size=10)
    def store(ctx: Context, numbers: list[int]):
        ctx.session.add_all(Effect(number=number) for number in numbers)
        calls.append(numbers)
        if len(calls) == 1:
            with app.Session.begin() as session:
                app.jobs.cancel(session, ctx.job_ids[1])
            wait_until(lambda: ctx._jobs[1].cancelled)

    app.enqueue_many(store, ({"item": n} for n in range(3)))
    app.work()
    assert (app.effects(), app.counts()) == ([0, 2], {"done": 2, "cancelled": 1})


def test_handler_must_take_one_list(app):
    with pytest.raises(DefinitionError, match="one list of items"):
        app.jobs.batch_task(name="x")(lambda a, b: None)
