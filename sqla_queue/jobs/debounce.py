"""Debounce: each request gives the job that waits under its key new arguments, and puts it off.

A request is one INSERT ... ON CONFLICT DO UPDATE on the index of unique keys. Its row lock settles
every race. A claim skips the job until the request's transaction ends, and a job that was claimed
first has left the index, so the request becomes a new job. Requests for one key take turns, so the
arguments that stay are those of the last to commit.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    Double,
    Executable,
    Update,
    and_,
    bindparam,
    case,
    func,
    null,
    select,
    text,
)

from sqla_queue import options as check
from sqla_queue.db import registry
from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import is_citus
from sqla_queue.db.expressions import (
    Condition,
    constant,
    epoch,
    from_now,
    has_status,
    interval,
    update_queue,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.durations import LONGEST
from sqla_queue.errors import ArgumentError
from sqla_queue.internals.expressions import system_column
from sqla_queue.jobs import expiry
from sqla_queue.jobs.insert import DELAY, JobValues, Shape, execute, insert_jobs
from sqla_queue.jobs.unique import Found, Requests, insert_by_key
from sqla_queue.schema import JobMixin
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.schema.indexes import HOLDS_UNIQUE_KEY

DEBOUNCE_MAX = "debounce_max_seconds"
"""Among the values of every debounced job, how long after the first request it is due at most."""

_OVERDUE_AFTER = 2
_OPTIONS = ("payload", "headers", "queue", "max_attempts", "unique_until_finished")
"""The columns that the latest request decides, whether or not it gives them a value."""


def debounce_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check `debounce=` and `debounce_max=`, and return what they add to a job's values."""
    quiet, longest = options.get("debounce"), options.get("debounce_max")
    if quiet is None:
        if longest is not None:
            raise ArgumentError("debounce_max= goes with debounce=, the wait after each request")
        return {}
    quiet = check.seconds(quiet, "debounce")
    longest = LONGEST if longest is None else check.seconds(longest, "debounce_max")
    if longest < quiet:
        raise ArgumentError(
            f"debounce_max ({longest:g} s) must be at least debounce ({quiet:g} s), as it is the "
            "longest wait from the first request"
        )
    if options.get("unique", False) is False:
        raise ArgumentError(
            "debounce= needs unique= to tell which requests belong together: a key, a function "
            "such as lambda account: account, or True for equal arguments"
        )
    if options.get("unique_until") == "finished":
        raise ArgumentError(
            "debounce= cannot go with unique_until='finished', which would drop a request that "
            "comes while the job runs. To keep runs from overlapping, use serial= instead"
        )
    has_own_time = options.get("delay") is not None or options.get("run_at") is not None
    expires = expiry.checked(options.get("expires"))
    if expires is not None and expires <= quiet and not has_own_time:
        raise ArgumentError(
            f"expires ({expires:g} s) counts from the latest request, so the job would always "
            f"expire before it is due: make it longer than debounce ({quiet:g} s)"
        )
    return {DEBOUNCE_MAX: longest} if has_own_time else {DEBOUNCE_MAX: longest, DELAY: quiet}


def insert_or_put_off(connection: Connection, c: JobColumns, rows: list[JobValues]) -> None:
    """The `rows` name the same columns, and agree on `DEBOUNCE_MAX`."""
    insert_by_key(connection, c, rows, _latest, _write)


def _latest(requests: Sequence[dict[str, Any]]) -> dict[str, Any]:
    if len(requests) == 1:
        return requests[0]
    return requests[-1] | {"priority": max(each.get("priority", 0) for each in requests)}


def _write(connection: Connection, c: JobColumns, requests: Requests) -> Found:
    statement_for = partial(_insert_or_update, c, knows_time=not is_citus(connection))
    rows = execute(connection, c, list(requests.values()), statement_for)
    if overdue := [row.id for row in rows if row.may_be_overdue]:
        connection.execute(_free_keys(c), {"overdue_id": overdue})
    return {(task, key): (job_id, is_new) for task, key, job_id, is_new, _ in rows}


@per_model
def _insert_or_update(c: JobColumns, shape: Shape, *, knows_time: bool) -> Executable:
    """A job that cannot take its request returns no row.

    On Citus, RETURNING never `knows_time`, so any job that was there already may be overdue.
    """
    is_new = system_column(c.table, "xmax") == constant(0)
    statement = insert_jobs(c, shape)
    new = statement.excluded
    # SQLAlchemy inserts rows one by one if a parameter outside VALUES has no default.
    longest = bindparam(DEBOUNCE_MAX, LONGEST, Double)
    # Citus allows only immutable functions here, so sums are in UTC and the time is the new row's.
    utc, now = partial(func.timezone, constant("UTC")), new.enqueued_at
    deadline = utc(utc(c.enqueued_at) + interval(longest))
    # A job that is due and past its deadline keeps its place in line.
    due = func.least(new.run_at, func.greatest(deadline, func.least(c.run_at, now)))
    own = [name for name in shape.names if name in c.table.c and name not in vars(JobMixin)]
    values: dict[str, Any] = {name: new[name] for name in (*_OPTIONS, *own)} | {
        "run_at": due,
        "priority": func.greatest(c.priority, new.priority),
        # The latest request gets its whole time. In seconds, as a day may have 23 or 25 hours.
        "expires_after": new.expires_after + interval(epoch(now - c.enqueued_at)),
        "lane_label": case((c.run_at == due, c.lane_label), else_=new.lane_label),
    }
    return statement.on_conflict_do_update(
        index_elements=[c.task, c.unique_key],
        index_where=text(HOLDS_UNIQUE_KEY),
        set_={c.table.c[name]: value for name, value in values.items()},
        # A job that has started still has its key if it was enqueued with unique_until="finished".
        where=and_(c.started_at.is_(None), c.serial_key.is_not_distinct_from(new.serial_key)),
    ).returning(
        *(c.task, c.unique_key, c.id.label("id")),
        is_new,
        (_is_overdue(c) if knows_time else ~is_new).label("may_be_overdue"),
    )


def _is_overdue(c: JobColumns) -> Condition:
    return c.run_at < from_now(constant(-_OVERDUE_AFTER))


@per_model
def _free_keys(c: JobColumns) -> Update:
    """Let later requests start a new job, where requests are what keeps an overdue one waiting.

    If requests keep overlapping, the job is always locked, and claims would skip it for ever. That
    is taken to be so if it is first in its lane while a worker runs. A job that only waits behind
    others keeps its key, so that a backlog doesn't grow with every request.
    """
    first = select(c.id).where(has_status(c, "pending")).order_by(c.lane_id, c.run_at, c.id)
    overdue = unnest("overdue", {"id": BigInteger()})
    jobs = select(c.lane_id.label("lane_id")).where(looks_up(c.id, overdue.c.id)).subquery("_jobs")
    head = first.where(c.lane_id == jobs.c.lane_id).limit(constant(1)).correlate(jobs)
    heads = select(head.scalar_subquery().label("id")).select_from(jobs).subquery("_heads")
    # Without its key, the job would get its task's `expires`, counted from the first request.
    expires_after = func.coalesce(c.expires_after, interval(constant(LONGEST)))
    return update_queue(c, {c.unique_key: null(), c.expires_after: expires_after}).where(
        looks_up(c.id, heads.c.id),
        _is_overdue(c),
        heads.c.id.in_(select(overdue.c.id).correlate(None)),
        registry.entries(c, registry.Kind.WORKER).exists(),
    )
