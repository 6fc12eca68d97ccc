"""This library with workflows of steps, through its public API and default settings."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import URL

from perf.receipts import Receipt
from perf.systems import sqla_queue
from perf.workload import Handler, Workload
from sqla_queue import AsyncContext, Context


class Adapter(sqla_queue.Adapter):
    def __init__(self, url: URL, load: Workload, **options: Any) -> None:
        super().__init__(url, load, **options)

        def step(ctx: Context, n: int, text: str) -> None:
            self.handler.run(n, text)
            if load.writes_row:
                ctx.session.add(Receipt(n=n, text=text))

        def workflow(ctx: Context, n: int, text: str) -> None:
            for index, call in enumerate(load.calls_of(n)):
                ctx.step(f"step {index}", step, ctx, call, text)

        async def step_async(ctx: AsyncContext, n: int, text: str) -> None:
            await self.handler.run_async(n, text)
            if load.writes_row:
                ctx.session.add(Receipt(n=n, text=text))

        async def workflow_async(ctx: AsyncContext, n: int, text: str) -> None:
            for index, call in enumerate(load.calls_of(n)):
                await ctx.step(f"step {index}", step_async, ctx, call, text)

        functions: list[Callable[..., Any]] = [workflow, workflow_async]
        self.routes = [self.jobs.task(name="workflow")(functions[self.asynchronous])]

    def work(self, handler: Handler) -> None:
        """In the foreground, as `sqla-queue worker` runs both kinds of handler."""
        self.handler = handler
        self.queue.worker(concurrency=self.concurrency).run()
