"""The tour's workflow: a return, whose first worker is killed between two of its steps."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType

from rich.text import Text

from sqla_queue import JobRecord, QueueError, Status
from sqla_queue.demo.shop import PROJECT

_ORDER, _DAMAGE_CENTS = 1, 500
_QUEUE = "returns"
_TIMEOUT = 120
_REFRESH = 0.05


class Return:
    def __init__(self, shop: ModuleType, show: Callable[[Text | str], None]) -> None:
        self._shop = shop
        self._show = show
        self._shown_steps = 0

    def run(self) -> None:
        shop = self._shop
        with shop.Session.begin() as session:
            order = session.get_one(shop.Order, _ORDER)
            self._handle = session.enqueue(shop.returns.take_back, order)
        self._show(f"job {self._handle.id}, take_back, for an order of {self._cents()} cents")

        with _worker_whose_mail_hangs():
            job = self._follow(lambda job: bool(job.steps) and job.status != Status.PROCESSING)
            self._show(Text("it waits for the warehouse, and holds no slot or connection", "dim"))
            with shop.Session.begin() as session:
                inspection = shop.returns.Inspection(_DAMAGE_CENTS)
                shop.jobs.send(session, "inspected", inspection, to=job.id)
            job = self._follow(lambda job: any(step.name == "refund" for step in job.steps))
        self._show(Text(f"SIGKILL for worker {job.claimed_by}, in the middle of the job", "red"))

        with shop.jobs.worker(queues=[_QUEUE]):
            job = self._follow(lambda job: job.status.is_final)
        self._show(Text(f"{job.status} on attempt {job.attempts}, by {job.claimed_by}", "green"))
        self._show(f"one refund was taken off the order, which leaves {self._cents()} cents")

    def _follow(self, until: Callable[[JobRecord], bool]) -> JobRecord:
        """Show the job's steps as they finish."""
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            with self._shop.Session() as session:
                job: JobRecord = self._shop.jobs.get(session, self._handle.id)
            finished = [step for step in job.steps if step.finished_at]
            for step in finished[self._shown_steps :]:
                self._show(f"step {step.name:<15}{step.result or 'done'}")
            self._shown_steps = len(finished)
            if until(job):
                return job
            time.sleep(_REFRESH)
        raise QueueError(f"The demo's workflow did not go on within {_TIMEOUT} seconds")

    def _cents(self) -> int:
        with self._shop.Session() as session:
            return int(session.get_one(self._shop.Order, _ORDER).cents)


@contextmanager
def _worker_whose_mail_hangs() -> Iterator[None]:
    """A worker process, which is killed at the end of the block. Its lease is short."""
    arguments = ["worker", "shop:jobs", f"--queue={_QUEUE}", "--lease=2"]
    with subprocess.Popen(
        [sys.executable, "-m", "sqla_queue", *arguments],
        cwd=PROJECT / "examples",
        env=os.environ | {"SHOP_MAIL_SECONDS": str(_TIMEOUT)},
        stderr=subprocess.DEVNULL,
    ) as worker:
        try:
            yield
        finally:
            worker.kill()
