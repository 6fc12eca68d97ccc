"""A flow that has failed."""

from collections.abc import Callable
from typing import NamedTuple
from uuid import uuid4

from sqla_queue import Abort
from tests.support.waiting import wait_until


class FanIn(NamedTuple):
    parents: list[int]
    child: int
    last: int
    mend: Callable[[], None]
    """From then on, the dead parents would succeed."""


def fan_in(app, parents, dead):
    """A job that waits for so many parents, and one that waits for it. Both die of `dead` ones."""
    failing, suffix = set(dead), uuid4().hex[:4]

    @app.jobs.task(name=f"scan_page_{suffix}")
    def scan(number: int):
        if number in failing:
            raise Abort("The scanner is offline")

    merge = app.jobs.task(name=f"merge_{suffix}")(lambda: None)
    ids = app.enqueue_many(scan, [{"number": number} for number in range(parents)])
    child = app.enqueue(merge.using(after=ids))
    last = app.enqueue(merge.using(after=[child]))
    with app.jobs.worker(queues=["default"]):
        wait_until(lambda: app.get(last).status == "dead")
        wait_until(lambda: all(app.get(each).status.is_final for each in ids[-20:]))
    return FanIn(ids, child, last, failing.clear)
