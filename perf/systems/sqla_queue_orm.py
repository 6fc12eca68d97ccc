"""This library with handlers that use the ORM, through its public API and default settings."""

from collections.abc import Callable
from typing import Any, Literal

from sqlalchemy import URL, select
from sqlalchemy.orm import Mapped, mapped_column

from perf import database
from perf.receipts import Base, Receipt
from perf.systems import sqla_queue
from perf.workload import Handler, Workload
from sqla_queue import AsyncContext, Context, QueueMixin, RowQueue

Work = Literal["adds", "changes", "is the row", "queries", "batch"]


class QueuedReceipt(QueueMixin, Base):
    __tablename__ = "queued_receipts"

    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]
    text: Mapped[str]
    copies: Mapped[int]


def by_number(n: int) -> Any:
    return select(Receipt).where(Receipt.id == n)


class Adapter(sqla_queue.Adapter):
    def __init__(self, url: URL, load: Workload, work: Work, **options: Any) -> None:
        super().__init__(url, load, **options)
        self.kind = work

        def add(ctx: Context, n: int, text: str) -> None:
            self.handler.run(n, text)
            ctx.session.add(Receipt(n=n, text=text))

        async def add_async(ctx: AsyncContext, n: int, text: str) -> None:
            await self.handler.run_async(n, text)
            ctx.session.add(Receipt(n=n, text=text))

        def add_all(ctx: Context, items: list[dict[str, Any]]) -> None:
            for item in items:
                add(ctx, **item)

        def change(receipt: Receipt) -> None:
            self.handler.run(receipt.n, receipt.text)
            receipt.copies += 1

        async def change_async(receipt: Receipt) -> None:
            await self.handler.run_async(receipt.n, receipt.text)
            receipt.copies += 1

        def query(ctx: Context, n: int, text: str) -> None:
            change(ctx.session.scalars(by_number(n)).one())

        async def query_async(ctx: AsyncContext, n: int, text: str) -> None:
            await change_async((await ctx.session.scalars(by_number(n))).one())

        functions: dict[Work, list[Callable[..., Any]]] = {
            "adds": [add, add_async],
            "changes": [change, change_async],
            "is the row": [change, change_async],
            "queries": [query, query_async],
            "batch": [add_all],
        }
        function = functions[work][self.asynchronous]
        if work == "is the row":
            rows = RowQueue(QueuedReceipt, self.engine)
            rows.handler(function)
            self.queue, self.receipts = rows, QueuedReceipt.__tablename__
            self.count_finished = (
                f"SELECT count(*) FROM {self.receipts} WHERE queue_status = 'done'"
            )
        elif work == "batch":
            self.concurrency = 1
            self.routes = [self.jobs.batch_task(name="batch", size=load.slots)(function)]
        else:
            self.routes = [self.jobs.task(name="orm")(function)]

    def work(self, handler: Handler) -> None:
        """In the foreground, as `sqla-queue worker` runs both kinds of handler."""
        self.handler = handler
        self.queue.worker(concurrency=self.concurrency).run()

    def enqueue(self, numbers: range) -> None:
        """Fills the queue, which is not timed, by plain SQL where the jobs need rows."""
        series = f"FROM generate_series({numbers[0]}, {numbers[-1]}) AS n"
        row, columns = f"n, n, '{self.load.text}', 0", "id, n, text, copies"
        if self.kind == "is the row":
            columns += ", queue_status, queue_enqueued_at, queue_run_at"
            row += ", 'pending', now(), now()"
        if self.kind not in ("adds", "batch"):
            database.execute(
                self.url, f"INSERT INTO {self.receipts} ({columns}) SELECT {row} {series}"
            )
        if self.kind == "changes":
            jobs = f"SELECT 'orm', jsonb_build_object('receipt', n) {series}"
            database.execute(self.url, f"INSERT INTO jobs (task, payload) {jobs}")
        elif self.kind != "is the row":
            super().enqueue(numbers)
