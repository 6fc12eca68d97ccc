"""`expires=`: a job that has not started in time is cancelled instead.

Claims pass over late jobs, so none runs late however seldom they are looked for and cancelled. A
job's time is its own `expires_after`. A job that has none, as when its producer lacked the task's
code, gets its task's from the workers that have that.
"""

import math
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Interval, and_, case, func, select, true, tuple_

from sqla_queue import options as check
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    epoch,
    has_status,
    one_of,
    update_queue,
)
from sqla_queue.db.keys import key_parameters, key_types, labelled_keys, same_row
from sqla_queue.durations import Duration
from sqla_queue.jobs.failure_log import logger
from sqla_queue.jobs.fencing import HeldClaim
from sqla_queue.jobs.finish import finish_cancelled
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.refusals import Refusals, bury, nested
from sqla_queue.schema.columns import JobColumns, QueueColumns, per_model
from sqla_queue.schema.indexes import expiry_time

BATCH = 5_000

ByTask = Mapping[str, float]
"""The seconds of `expires=`, for the tasks that have it. A queue of rows has one task at most."""


def checked(expires: Duration | None) -> float | None:
    return None if expires is None else check.seconds(expires, "expires", positive=True)


def expiry_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """The column values of a new job that has these options."""
    seconds = checked(options.get("expires"))
    return {} if seconds is None else {"expires_after": timedelta(seconds=seconds)}


def may_expire(values: Mapping[str, Any]) -> bool:
    return "expires_after" in values


def in_time(c: QueueColumns, by_task: ByTask) -> list[Condition]:
    """The conditions under which a claim may take a job."""
    return [is_late(c, by_task).is_not(true())] if c.as_jobs or by_task else []


def is_late(c: QueueColumns, by_task: ByTask) -> Condition:
    """NULL for a job that cannot expire."""
    return and_(_is_unstarted(c), c.enqueued_at + _allowed(c, by_task) <= NOW)


def _is_unstarted(c: QueueColumns) -> Condition:
    # A unique job may get a `started_at` before any claim, and a row that is enqueued again keeps
    # its `claimed_by`.
    return (c.claimed_by if c.as_jobs else c.started_at).is_(None)


def _allowed(c: QueueColumns, by_task: ByTask) -> ColumnElement[Any]:
    spans = {name: constant(f"{each:f} seconds").cast(Interval) for name, each in by_task.items()}
    if not (jobs := c.as_jobs):
        return next(iter(spans.values()))
    if not spans:
        return jobs.expires_after
    choices = ((jobs.task == constant(name), span) for name, span in spans.items())
    return func.coalesce(jobs.expires_after, case(*choices))


def cancel_late(connection: Connection, c: QueueColumns, by_task: ByTask) -> int:
    """Cancel a batch of late jobs, and count them. With `by_task`, this may read every job."""
    if by_task:
        return _cancel(connection, c, by_task, _late(c, by_task).limit(constant(BATCH)))
    return cancel_some(connection, c.as_jobs) if c.as_jobs else 0


def cancel_some(connection: Connection, c: JobColumns) -> int:
    """Cancel a batch of the jobs that have outlasted their own `expires_after`, and count them."""
    return _cancel(connection, c, {}, overdue(c))


@per_model
def overdue(c: JobColumns) -> AnySelect:
    """Select the jobs for `cancel_some()`, through the index on their expiry time."""
    time = expiry_time(c)
    has_passed = (c.expires_after.is_not(None), time <= func.timezone(constant("UTC"), NOW))
    unfinished = select(*labelled_keys(c)).where(_is_unstarted(c), c.status != constant("dead"))
    return unfinished.where(*has_passed).order_by(time).limit(constant(BATCH))


@per_model
def has_overdue(c: JobColumns) -> AnySelect:
    return overdue(c).with_only_columns(true()).limit(constant(1))


class Round:
    """Goes round the jobs a batch at a time, for those whose time only their task knows."""

    def __init__(self, c: QueueColumns) -> None:
        self._columns = c
        self._after: tuple[Any, ...] | None = None

    def step(self, connection: Connection, by_task: ByTask) -> int:
        """Cancel the late jobs of the next batch, and count them."""
        c = self._columns
        # Most of an application's rows are not queued, so those are read from the claim index.
        order = c.keys if c.as_jobs else (c.lane_id, c.run_at, *c.keys)
        where = [] if c.as_jobs else [has_status(c, "pending")]
        if self._after is not None:
            where.append(tuple_(*order) > self._after)
        rest = select(*order).where(*where).order_by(*order)
        last = connection.execute(rest.offset(constant(BATCH - 1)).limit(constant(1))).first()
        if last is not None:
            where.append(tuple_(*order) <= tuple(last))
        self._after = None if last is None else tuple(last)
        return _cancel(connection, c, by_task, _late(c, by_task).where(*where))


def _late(c: QueueColumns, by_task: ByTask) -> AnySelect:
    unfinished = one_of(c.status, ["pending", "waiting"] if c.as_jobs else ["pending"])
    return select(*labelled_keys(c)).select_from(c.mapper).where(unfinished, is_late(c, by_task))


def _cancel(connection: Connection, c: QueueColumns, by_task: ByTask, late: AnySelect) -> int:
    """Return how many of the `late` jobs have ended. Those that somebody has locked are left."""
    locked = late.add_columns(c.claim_token, c.status).with_for_update(of=c.table, skip_locked=True)
    rows = connection.execute(locked)
    if not (statuses := {HeldClaim(tuple(key), token): status for *key, token, status in rows}):
        return 0
    reason = func.concat(
        constant("Expired: it had not started "),
        epoch(_allowed(c, by_task)),
        constant(" seconds after it was enqueued"),
    )
    given = same_row(c, unnest("rows", key_types(c)))
    explained = update_queue(c, {c.last_error: reason}).where(given)
    block = partial(nested, connection)

    def cancel(jobs: list[HeldClaim]) -> int:
        keys = [job.key for job in jobs]
        with block():
            connection.execute(explained, key_parameters("rows", c, keys))
            finish_cancelled(connection, c, keys)
        return len(keys)

    # A job that the database won't have cancelled can never run either, so it is made dead.
    refusals = Refusals[HeldClaim](c, "its cancellation on expiring", credit=math.inf)
    refusals.attempt(
        list(statuses), cancel, lambda each: bury(block, c, statuses[each.claim], each)
    )
    ended = len(statuses) - len(refusals)
    if ended:
        announce_on(connection, c)  # for the jobs that waited for these
        logger.warning("Jobs in %s that expired before they started: %d", c.table.name, ended)
    return ended
