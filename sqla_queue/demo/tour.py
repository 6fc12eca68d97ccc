"""The guided tour. Every figure that it prints is read from the database."""

import time
from collections import Counter
from types import ModuleType

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text
from sqlalchemy import func, inspect, select, text, union_all
from sqlalchemy.orm import Session

from sqla_queue import JobQueue, JobRecord, QueueError, Status
from sqla_queue.demo.killed_worker import Return
from sqla_queue.demo.shop import basket
from sqla_queue.schema import JobColumns, columns_of

ORDERS = 150
_SLOW_BANK, _BAD_ADDRESS = 7, 12  # the two customers for whom something goes wrong
_TIMEOUT = 120
_REFRESH = 0.1


class Tour:
    def __init__(self, shop: ModuleType, console: Console) -> None:
        self._shop = shop
        self._jobs: JobQueue = shop.jobs
        self._console = console
        self._steps = 0
        c = columns_of(self._jobs.model)
        assert isinstance(c, JobColumns)
        names = ("id", "task", "queue", "status", "attempts")
        self._all_jobs = union_all(
            *(select(*table.c[names]) for table in (c.table, c.history))
        ).subquery()

    def run(self) -> None:
        self._show_tables()
        self._place_orders()
        self._roll_back()
        self._work()
        self._show_retry()
        self._show_dead_letter()
        self._show_workflow()
        self._summarize()

    def _show_tables(self) -> None:
        self._heading("The shop's Alembic revisions made its tables, the queue's among them")
        with self._shop.Session() as session:
            version = session.scalar(text("SHOW server_version")).split()[0]
            revision = session.scalar(text("SELECT version_num FROM alembic_version"))
            tables = set(inspect(session.connection()).get_table_names()) - {"alembic_version"}
        self._show(f"PostgreSQL {version}, revision {revision}")
        self._show(Text(", ".join(sorted(tables)), "dim"))

    def _place_orders(self) -> None:
        self._heading("Each order commits with its jobs, in one transaction")
        with self._progress() as progress:
            for number in progress.track(range(1, ORDERS + 1), description="ordering"):
                wishes = basket(
                    self._shop,
                    number,
                    slow_bank=number == _SLOW_BANK,
                    bad_address=number == _BAD_ADDRESS,
                )
                with self._shop.Session.begin() as session:
                    self._shop.place_order(session, **wishes)
        with self._shop.Session() as session:
            self._show(f"committed:               {self._totals(session)}")

    def _roll_back(self) -> None:
        self._heading("An order that rolls back leaves no job")
        with self._shop.Session() as session:
            try:
                self._shop.place_order(session, **basket(self._shop, 0) | {"quantity": 5000})
            except self._shop.OutOfStock as error:
                session.flush()
                self._show(f"inside the transaction:  {self._totals(session)}")
                self._show(Text(f"OutOfStock: {error}", "yellow"))
                session.rollback()
            self._show(f"after the rollback:      {self._totals(session)}")

    def _work(self) -> None:
        self._heading("A worker charges each card, then sends the receipt and ships")
        deadline = time.monotonic() + _TIMEOUT
        with self._progress() as progress, self._jobs.worker():
            bars = {name: progress.add_task(name) for name in ("payments", "mail", "warehouse")}
            while True:
                totals, finished = self._tally()
                for queue, bar in bars.items():
                    progress.update(bar, total=totals[queue], completed=finished[queue])
                if finished == totals:
                    return
                if time.monotonic() > deadline:
                    raise QueueError(f"The demo's jobs did not finish within {_TIMEOUT} seconds")
                time.sleep(_REFRESH)

    def _show_retry(self) -> None:
        self._heading("A job that fails is tried again")
        for job in self._troubled(Status.DONE):
            self._show_attempts(job)
            self._show(Text(f"attempt {job.attempts}  done, with the result {job.result}", "green"))

    def _show_dead_letter(self) -> None:
        self._heading("A job that keeps failing becomes a dead letter")
        for job in self._troubled(Status.DEAD):
            self._show_attempts(job)
            self._show(Text(f"{job.status}, and kept until someone retries or discards it", "red"))

    def _show_workflow(self) -> None:
        self._heading("A workflow goes on from its last step when its worker is killed")
        Return(self._shop, self._show).run()

    def _summarize(self) -> None:
        self._heading("What the database says now")
        job, order, count = self._all_jobs.c, self._shop.Order, func.count()
        by_task = (
            select(job.task, job.queue)
            .add_columns(count.filter(job.status == "done"), count.filter(job.status == "dead"))
            .add_columns(func.sum(job.attempts))
            .group_by(job.task, job.queue)
            .order_by(job.task)
        )
        flags = (order.paid, order.shipped, order.receipt_sent)
        figures = (Column(name, justify="right") for name in ("done", "dead", "attempts"))
        table = Table("task", "queue", *figures, box=None, pad_edge=False, header_style="dim")
        with self._shop.Session() as session:
            for row in session.execute(by_task):
                table.add_row(*map(str, row))
            orders = session.execute(select(count, *map(count.filter, flags))).one()
        self._show(table)
        self._console.print()
        self._show(Text("{} orders: {} paid, {} shipped, {} receipts sent".format(*orders), "bold"))

    def _totals(self, session: Session) -> str:
        orders, jobs = (
            session.scalar(select(func.count()).select_from(rows))
            for rows in (self._shop.Order, self._all_jobs)
        )
        return f"{orders} orders, {jobs} jobs"

    def _tally(self) -> tuple[Counter[str], Counter[str]]:
        """By queue, how many jobs there are, and how many of those have finished."""
        with self._shop.Session() as session:
            rows = session.execute(select(*self._all_jobs.c["queue", "status"])).all()
        finished = Counter(queue for queue, status in rows if Status(status).is_final)
        return Counter(queue for queue, _ in rows), finished

    def _troubled(self, status: Status) -> list[JobRecord]:
        job = self._all_jobs.c
        session: Session
        with self._shop.Session() as session:
            ids = session.scalars(select(job.id).where(job.status == status, job.attempts > 1))
            return [record for each in ids.all() if (record := self._jobs.get(session, each))]

    def _show_attempts(self, job: JobRecord) -> None:
        self._show(f"job {job.id}, {job.task}")
        for failure in job.errors:
            self._show(Text(f"attempt {failure.attempt}  {failure.error}", "yellow"))

    def _progress(self) -> Progress:
        label = TextColumn("   {task.description:<9}")
        columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        return Progress(*columns, console=self._console)

    def _heading(self, title: str) -> None:
        self._steps += 1
        self._console.print(Text(f"\n{self._steps}. {title}", "bold cyan"))

    def _show(self, content: RenderableType) -> None:
        self._console.print(Padding.indent(content, 3))
