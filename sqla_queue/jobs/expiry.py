"""`expires=`: a job that has not started in time is cancelled instead.

Claims pass over late jobs, so none runs late however seldom they are looked for and cancelled. A
job's time is its own `expires_after`. A job that has none, as when its producer lacked the task's
code, gets its task's from the workers that have that.

If such a job has a unique key, it may stand for requests that came long after it was enqueued, as
their producers could not tell that it was late. So its time starts only when a worker finds it due.
The worker writes that to `expires_after`, where duplicates see it and debounced requests clear it.
"""

import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, case, func, select, true, tuple_

from sqla_queue import options as check
from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import as_subquery, hold_in_place
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    Values,
    constant,
    epoch,
    has_status,
    interval,
    one_of,
    update_queue,
)
from sqla_queue.db.keys import key_parameters, key_types, labelled_keys, same_row
from sqla_queue.db.savepoints import savepoint
from sqla_queue.durations import Duration
from sqla_queue.jobs.failure_log import logger
from sqla_queue.jobs.fencing import HeldClaim
from sqla_queue.jobs.finish import finish_cancelled
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.refusals import Refusals, bury
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns, per_model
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
    if not (jobs := c.as_jobs):
        return interval(constant(next(iter(by_task.values()))))
    if not by_task:
        return jobs.expires_after
    unless_unique = case((jobs.unique_key.is_(None), _of_task(jobs, by_task)))
    return func.coalesce(jobs.expires_after, unless_unique)


def _of_task(c: JobColumns, by_task: ByTask) -> ColumnElement[Any]:
    seconds = ((c.task == constant(name), constant(each)) for name, each in by_task.items())
    return interval(case(*seconds))


def cancel_late(connection: Connection, c: QueueColumns, by_task: ByTask) -> int:
    """Cancel a batch of late jobs, and count them. With `by_task`, this may read every job."""
    if by_task:
        _start_clocks(connection, c, by_task, [])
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


class Search:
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
        _start_clocks(connection, c, by_task, where)
        return _cancel(connection, c, by_task, _late(c, by_task).where(*where))


def _start_clocks(
    connection: Connection, c: QueueColumns, by_task: ByTask, where: list[Condition]
) -> None:
    """Give the unique jobs that are due, and have no time of their own, their task's from now."""
    if not (jobs := c.as_jobs):
        return
    untimed = _unfinished(c).where(
        *(jobs.unique_key.is_not(None), jobs.expires_after.is_(None), _is_unstarted(c)),
        *(c.run_at <= NOW, one_of(jobs.task, by_task), *where),
    )
    # In seconds, as a day may have 23 or 25 hours.
    age = interval(epoch(NOW) - epoch(c.enqueued_at))
    values: Values = {jobs.expires_after: _of_task(jobs, by_task) + age}
    _update(connection, c, untimed.limit(constant(BATCH)), values, "its expiry time")


def _late(c: QueueColumns, by_task: ByTask) -> AnySelect:
    return _unfinished(c).where(is_late(c, by_task))


def _unfinished(c: QueueColumns) -> AnySelect:
    unfinished = one_of(c.status, ["pending", "waiting"] if c.as_jobs else ["pending"])
    return select(*labelled_keys(c)).select_from(c.mapper).where(unfinished)


def _cancel(connection: Connection, c: QueueColumns, by_task: ByTask, late: AnySelect) -> int:
    """Return how many of the `late` jobs have ended."""
    reason = func.concat(
        constant("Expired: it had not started "),
        epoch(_allowed(c, by_task)),
        constant(" seconds after it was enqueued"),
    )
    finish = partial(finish_cancelled, connection, c)
    ended = _update(
        connection, c, late, {c.last_error: reason}, "its cancellation on expiring", finish
    )
    if ended:
        announce_on(connection, c)  # for the jobs that waited for these
        logger.warning("Jobs in %s that expired before they started: %d", c.table.name, ended)
    return ended


def _update(
    connection: Connection,
    c: QueueColumns,
    chosen: AnySelect,
    values: Values,
    stage: str,
    then: Callable[[list[Key]], object] | None = None,
) -> int:
    """Return how many jobs were updated or made dead. Those that somebody has locked are left."""
    locked = chosen.add_columns(c.claim_token, c.status).with_for_update(
        of=c.table, skip_locked=True
    )
    hold_in_place(connection, c.table)
    rows = connection.execute(locked)
    if not (statuses := {HeldClaim(tuple(key), token): status for *key, token, status in rows}):
        return 0
    values = {column: as_subquery(value) for column, value in values.items()}
    update = update_queue(c, values).where(same_row(c, unnest("rows", key_types(c))))
    block = partial(savepoint, connection)

    def write(jobs: list[HeldClaim]) -> int:
        keys = [job.key for job in jobs]
        with block():
            connection.execute(update, key_parameters("rows", c, keys))
            if then:
                then(keys)
        return len(keys)

    # A job that the database won't let expire must not run late either, so it is made dead.
    refusals = Refusals[HeldClaim](c, stage, credit=math.inf)
    refusals.attempt(list(statuses), write, lambda each: bury(block, c, statuses[each.claim], each))
    return len(statuses) - len(refusals)
