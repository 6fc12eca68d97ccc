"""Steps that raise: what is undone, what a later run meets, and `retry()`."""

from decimal import Decimal

import pytest
from sqlalchemy.exc import IntegrityError

from sqla_queue import Abort, ArgumentError, Context
from tests.support.app import Effect, Order
from tests.support.steps import fail_once, new_order, retry, steps_of, write


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.code, self.card = code, card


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
