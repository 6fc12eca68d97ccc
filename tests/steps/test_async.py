"""Steps in `async def` handlers, and under `asyncio.gather()`."""

import asyncio
from datetime import timedelta

import pytest

from sqla_queue import AsyncContext
from sqla_queue.testing import drain
from tests.support.app import Order
from tests.support.steps import let_pass, send, steps_of, write
from tests.support.waiting import PATIENCE


def checkout_on(jobs):
    @jobs.task
    async def double(number: int) -> int:
        return 2 * number

    @jobs.task
    async def checkout(ctx: AsyncContext, order: Order) -> list[object]:
        async def charge() -> Order:
            order.receipts += 1
            ctx.session.add(other := Order(receipts=order.receipts))
            return other

        async def decline() -> None:
            order.receipts += 100
            await ctx.session.flush()
            raise KeyError("card")

        other = await ctx.step("charge", charge)
        with pytest.raises(KeyError):
            await ctx.step("decline", decline)
        await ctx.step("write", write, ctx, order.receipts + other.receipts)
        if ctx.last_checkpoint is None:
            write(ctx, 5)
            await ctx.checkpoint("written")
        word = await ctx.wait_for("word", str, timeout=timedelta(days=1))
        await ctx.sleep("rest", 3600)
        one = await ctx.run("one", double, 1)
        order_id, many = order.id, await ctx.map("many", double, [{"number": 2}, {"number": 3}])
        order.receipts += 10
        return [word, one, many, order_id]

    return checkout


def test_every_kind_of_step_in_a_worker(app, work):
    with app.Session.begin() as session:
        session.add(order := Order())
        handle = session.enqueue(checkout_on(app.jobs), order)
    work()
    send(app, "word", "hello", to=handle)
    work()
    let_pass(app, 3600)
    work()
    assert app.get(handle).result == ["hello", 2, [4, 6], 1], app.get(handle).errors
    assert (app.effects(), app.sql("SELECT receipts FROM orders ORDER BY id")) == ([2, 5], [11, 1])


async def test_every_kind_of_step_on_an_async_session(async_app):
    jobs = async_app.jobs
    async with async_app.Session() as session:
        session.add(order := Order())
        handle = session.enqueue(checkout_on(jobs), order)
        assert await jobs.send(session, "word", "hello", to=handle) == 1
        ran = await drain(session, jobs, advance=3600)
        assert ran[-1].result == ["hello", 2, [4, 6], 1]


def test_steps_under_gather_take_turns_and_only_the_unfinished_run_again(app, work):
    calls = []

    @app.jobs.task(backoff=0)
    async def flow(ctx: AsyncContext) -> list[int]:
        async def step(number: int) -> int:
            write(ctx, number)
            await asyncio.sleep(0.001)
            if number == 2 and ctx.attempt == 1:
                raise RuntimeError
            calls.append(number)
            return number

        async def branch(number: int) -> int:
            return await ctx.step(f"branch {number}", step, number)

        alike = [ctx.step("same", step, number) for number in (1, 2, 3)]
        return await asyncio.gather(*alike, branch(4), branch(5))

    job = app.enqueue(flow)
    work()
    assert app.get(job).result == app.effects() == [1, 2, 3, 4, 5]
    assert calls.count(1) == 1


def test_a_step_that_the_handler_timed_out_stays_timed_out(app, work):
    calls = []

    async def slow() -> None:
        calls.append("slow")
        limit.reschedule(0)
        await asyncio.sleep(PATIENCE)

    @app.jobs.task(backoff=0)
    async def flow(ctx: AsyncContext) -> None:
        nonlocal limit
        try:
            async with asyncio.timeout(None) as limit:
                await ctx.step("slow", slow)
        except TimeoutError:
            await ctx.step("instead", write, ctx, 1)
        assert ctx.attempt > 1

    limit = None
    job = app.enqueue(flow)
    work()
    assert (calls, app.effects(), app.get(job).status) == (["slow"], [1], "done")


def test_the_tasks_timeout_ends_a_step_that_is_then_called_again(app):
    @app.jobs.task(timeout=0.5, backoff=0)
    async def flow(ctx: AsyncContext) -> None:
        await ctx.step("quick", write, ctx, 1)
        await ctx.step("slow", asyncio.sleep, PATIENCE if ctx.attempt == 1 else 0)

    job = app.enqueue(flow)
    app.work()
    assert app.get(job).errors[0].error.startswith("TimeoutError")
    assert (steps_of(app, job), app.effects()) == ([("quick", "done"), ("slow", "done")], [1])


async def same_name_in_two_tasks(ctx):
    async def branch():
        await ctx.step("same", list)

    await asyncio.gather(branch(), branch())


async def nested(ctx):
    await ctx.step("outer", lambda: asyncio.gather(ctx.step("inner", list)))


async def not_awaited(ctx):
    ctx.step("forgotten", list).close()


async def wait_not_awaited(ctx):
    ctx.wait_for("approved").close()
    await ctx.step("pay", list)


MISUSES = {
    "'pay' comes up before ctx.wait_for() has ended": wait_not_awaited,
    "comes up in two asyncio tasks": same_name_in_two_tasks,
    "not under gather()": lambda ctx: asyncio.gather(ctx.sleep("a", 1)),
    "while another step is running": nested,
    "before its step 'forgotten' had ended": not_awaited,
}


def test_what_would_depend_on_the_order_of_tasks_is_refused(app):
    @app.jobs.task(max_attempts=1)
    async def flow(ctx: AsyncContext, problem: str) -> None:
        await MISUSES[problem](ctx)

    ids = app.enqueue_many(flow, [{"problem": each} for each in MISUSES])
    app.work()
    for problem, job in zip(MISUSES, ids, strict=True):
        assert problem in app.get(job).last_error
