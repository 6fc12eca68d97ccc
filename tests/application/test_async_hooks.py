"""`around` hooks that are async, or plain generators."""

import asyncio
from contextvars import ContextVar

import pytest
from sqlalchemy import text

from sqla_queue import AsyncContext, Context, DefinitionError
from sqla_queue.testing import drain
from tests.support.app import Effect

tenant = ContextVar("tenant", default=None)


@pytest.mark.parametrize("way", ["worker", "drain", "async drain"])
async def test_either_kind_of_hook_encloses_either_kind_of_handler(app, async_app, way):
    jobs, seen = (async_app if way == "async drain" else app).jobs, []

    @jobs.around
    def outer(ctx):
        try:
            yield
        except KeyError:
            seen.append(f"outer saw the error as {tenant.get()}")

    @jobs.around
    async def inner(ctx):
        token, task = tenant.set(ctx.task), asyncio.current_task()
        await asyncio.sleep(0)
        try:
            yield
        except KeyError:  # which must not make the job done
            seen.append("inner saw the error")
        tenant.reset(token)
        assert asyncio.current_task() is task

    def work(ctx, fails):
        seen.append(tenant.get())
        ctx.session.add(Effect(number=1))
        if fails:
            raise KeyError

    @jobs.task(max_attempts=1)
    def plain(ctx: Context, fails: bool):
        work(ctx, fails)

    @jobs.task(max_attempts=1)
    async def awaited(ctx: AsyncContext, fails: bool):
        work(ctx, fails)

    ids = [app.enqueue(task, fails) for task in (plain, awaited) for fails in (False, True)]
    if way == "worker":
        app.work(concurrency=1)
    elif way == "drain":
        with app.Session.begin() as session:
            drain(session, jobs, raise_errors=False)
    else:
        async with async_app.Session.begin() as session:
            await drain(session, jobs, raise_errors=False)
    failure = ["inner saw the error", "outer saw the error as None"]
    assert seen == ["plain", "plain", *failure, "awaited", "awaited", *failure]
    assert [app.get(each).status for each in ids] == ["done", "dead"] * 2
    assert app.effects() == [1, 1]


def test_an_async_hook_has_the_session_of_an_async_handler_only(app):
    @app.jobs.around
    async def as_tenant(ctx):
        await ctx.session.execute(text("SET LOCAL app.tenant = 'acme'"))
        yield

    @app.jobs.task
    async def awaited(ctx: AsyncContext):
        return await ctx.session.scalar(text("SHOW app.tenant"))

    ids = app.enqueue(awaited), app.enqueue(app.jobs.task(name="t", max_attempts=1)(lambda: None))
    app.work()
    assert app.get(ids[0]).result == "acme"
    assert "Declare that handler with `async def`" in app.get(ids[1]).last_error


def test_a_hook_that_cannot_enclose_a_job_is_refused(app):
    async def before(ctx): ...

    for wrong, words in [(before, "never yields"), (lambda: None, "must take the job's context")]:
        with pytest.raises(DefinitionError, match=rf"{words}. Write `def around\(ctx\)`"):
            app.jobs.around(wrong)
