"""The jobs that a worker with a free slot should start at once, and what may keep it from that.

A job that stays among them is stuck, whatever the cause. The doctor and each worker's health both
rest on this. It looks only at the front of the queue, and shares no state with the claims that it
checks. Call it within a transaction.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Label,
    Text,
    cast,
    exists,
    false,
    func,
    or_,
    select,
    text,
    true,
    union,
)

from sqla_queue.db import registry
from sqla_queue.db.catalog import locate
from sqla_queue.db.explain import plan_nodes
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    TableOid,
    constant,
    epoch,
    from_now,
    has_status,
    still_has_status,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.settings import CLAIM_PLANS, configure
from sqla_queue.internals.expressions import system_column
from sqla_queue.jobs.labels import is_limited
from sqla_queue.jobs.lanes import in_lane, is_open, lane_heads
from sqla_queue.jobs.presence import RefusalReport
from sqla_queue.queries.filters import own_rows
from sqla_queue.schema.columns import JobColumns, QueueColumns, per_model

SEE_ALL_ROWS = "Give the workers' role BYPASSRLS, or a policy that lets it read and write all jobs"

_MOST_LANES = 2_000
_MOST_ROWS = 10_000
_ROWS_PER_LANE = 1_000
_MOST_WAITING = 200

_LOCKER = text("""
SELECT pid FROM pg_locks
WHERE locktype = 'transactionid' AND granted AND transactionid::text = :locker""")
_HAS_ROW_SECURITY = text("SELECT relrowsecurity FROM pg_class WHERE oid = :table")


class Startable(NamedTuple):
    job: str
    task: str
    queue: str
    status: str
    """Pending, or else waiting although its turn has come."""
    due_for: float
    stored_for: float
    """The seconds for which it has been both due and in the table."""
    locker: str
    """The transaction that last locked its row, which may have ended."""
    mark: object
    """Stays the same from one look to the next unless the job has had a chance to move."""

    def __str__(self) -> str:
        state = "is due" if self.status == "pending" else "has had its turn come"
        return f"job {self.job} ({self.task}) in queue {self.queue} {state}"

    def may_be_among(self, refusals: Iterable[RefusalReport]) -> bool:
        """Jobs that a worker passes over as refused are reported as that, and not as stuck."""
        return any(self.job in x.examples or x.count > len(x.examples) for x in refusals)


class Cause(NamedTuple):
    summary: str
    remedy: str
    is_lock: bool = False


def startable(
    connection: Connection, c: QueueColumns, names: Mapping[str, str], due_for: float = 0
) -> list[Startable]:
    """The first job of each lane and task that has been due for so long, the oldest first.

    Paused queues are left out, and so are the tasks whose limit is in use. `names` gives a task's
    present name for each former one, as they share a limit.
    """
    configure(connection, CLAIM_PLANS.settings, local=True)
    is_late = c.run_at <= from_now(-due_for)
    rows = list(connection.execute(_first_in_lanes(c, is_late)))
    if jobs := c.as_jobs:
        rows += connection.execute(_whose_turn_has_come(jobs).where(is_late))
        in_use = {names.get(task, task) for task in connection.scalars(_limits_in_use(jobs))}
        rows = [row for row in rows if names.get(row.task, row.task) not in in_use]
    # The lanes of one limit share its room, so none of them is stuck while another moves.
    groups = defaultdict(list)
    for row in rows:
        groups[names.get(row.task, row.task) if row.is_limited else (row.job,)].append(row)
    found = []
    for group in groups.values():
        state = frozenset((row.job, row.status, row.times) for row in group)
        found += [Startable._make((*row[:-2], (row.job, state))) for row in group]
    return sorted(found, key=lambda each: -each.due_for)


def lock_on(connection: Connection, job: Startable) -> Cause | None:
    if job.locker == "0" or not (
        found := connection.execute(_LOCKER, {"locker": job.locker}).first()
    ):
        return None
    if found.pid is None:
        remedy = "Find it in pg_prepared_xacts, and commit it or roll it back"
        return Cause("a prepared transaction has its row locked", remedy, is_lock=True)
    remedy = f"Let it finish, or end it with SELECT pg_terminate_backend({found.pid})"
    summary = f"an open transaction of backend {found.pid} has its row locked"
    return Cause(summary, remedy, is_lock=True)


def cause_of(connection: Connection, c: QueueColumns, job: Startable) -> Cause:
    if cause := lock_on(connection, job):
        return cause
    if connection.scalar(_HAS_ROW_SECURITY, {"table": locate(connection, c.table).oid}):
        return Cause("row-level security may keep workers from it", SEE_ALL_ROWS)
    # A lock that is shared, or was taken in a savepoint, doesn't lead to its backend.
    if job.locker != "0":
        remedy = "Look for a long transaction in pg_stat_activity, and at the workers' logs"
        return Cause("its row may be locked, or refused by a trigger or a constraint", remedy)
    if job.status != "pending":
        return Cause("nothing has released it", "See the workers' logs, or cancel the job")
    return Cause("claims pass it over", "See the workers' logs")


def hidden_by_row_security(connection: Connection, c: QueueColumns) -> float:
    """How many due jobs this role cannot see, or infinity if it could see none whatever.

    No query returns them, but a plan says how many rows its filter has removed.
    """
    if not connection.scalar(select(func.row_security_active(TableOid(c.table)))):
        return 0
    configure(connection, CLAIM_PLANS.settings, local=True)
    due = select(func.count()).where(has_status(c, "pending"), c.run_at <= NOW)
    nodes = plan_nodes(connection, due, analyze=True)
    if not (scans := [each for each in nodes if "Relation Name" in each and each["Actual Loops"]]):
        return math.inf
    exact = (each for each in scans if c.run_at.name in each.get("Index Cond", ""))
    return float(sum(each.get("Rows Removed by Filter", 0) for each in exact))


def _described(c: QueueColumns) -> list[Label[Any]]:
    """The fields of a `Startable` up to its mark, then what the mark is made of."""
    return [
        func.concat_ws(constant(", "), *c.keys).label("job"),
        c.task_in(c.table).label("task"),
        c.queue_in(c.table).label("queue"),
        c.status.label("status"),
        (epoch(NOW) - epoch(c.run_at)).label("due_for"),
        (epoch(NOW) - epoch(func.greatest(c.run_at, c.enqueued_at))).label("stored_for"),
        cast(system_column(c.table, "xmax"), Text).label("locker"),
        func.concat(c.run_at, c.started_at).label("times"),
        (is_limited(c.as_jobs) if c.as_jobs else false()).label("is_limited"),
    ]


def _first_in_lanes(c: QueueColumns, is_late: ColumnElement[bool]) -> AnySelect:
    heads = select(lane_heads(c)).limit(constant(_MOST_LANES)).cte("first_heads")
    share = select(func.greatest(constant(_MOST_ROWS) // func.count(), 1)).select_from(heads)
    limit = func.least(share.correlate(None).scalar_subquery(), constant(_ROWS_PER_LANE))
    front = in_lane(c, heads, [is_late]).add_columns(*_described(c)).limit(limit).lateral("front")
    place = func.row_number().over(
        partition_by=(heads.c.lane_id, front.c.task), order_by=(front.c.due_for.desc(), front.c.job)
    )
    ranked = select(front, place.label("place")).join_from(heads, front, true())
    rows = ranked.where(is_open(c, heads)).subquery("ranked")
    return select(*(rows.c[each.name] for each in _described(c))).where(rows.c.place == constant(1))


@per_model
def _whose_turn_has_come(c: JobColumns) -> AnySelect:
    """Select waiting jobs that have neither a job of their key nor an unfinished parent ahead."""
    others = c.table.alias("other")
    edge, other = c.dependencies.c, others.c
    first = (
        select(other.serial_key, other.id)
        .where(other.serial_key.is_not(None), other.status != constant("dead"))
        .order_by(other.serial_key, other.status, other.id)
        .limit(constant(1))
    )
    lines = select(first.subquery("first_line")).cte("lines", recursive=True)
    following = first.where(other.serial_key > lines.c.serial_key).correlate(lines).lateral()
    lines = lines.union_all(select(following).join_from(lines, following, true()))
    # No index has all waiting jobs. One that is stuck ends up among the oldest, though.
    sources = (
        select(lines.c.id),
        select(edge.child_id).order_by(edge.child_id),
        select(other.id).order_by(other.id),
    )
    ids = union(*(each.limit(constant(_MOST_WAITING)) for each in sources)).cte("candidates")
    # Behind an old snapshot a line is dear to search, so each is searched once for all its jobs.
    keyed = select(other.serial_key).join_from(ids, others, looks_up(other.id, ids.c.id))
    keys = keyed.distinct().subquery("keys")
    first_of_key = first.with_only_columns(other.id).where(other.serial_key == keys.c.serial_key)
    firsts = select(first_of_key.correlate(keys).scalar_subquery()).select_from(keys)
    has_parent = exists().where(
        looks_up(edge.child_id, c.id),
        edge.state != constant("done"),
        exists().where(looks_up(other.id, edge.parent_id), other.status != constant("dead")),
    )
    return (
        select(*_described(c))
        .join_from(ids, c.table, looks_up(c.id, ids.c.id))
        .where(still_has_status(c, "waiting"), is_open(c, c.table), *own_rows(c, c.table))
        .where(or_(c.serial_key.is_(None), c.id.in_(firsts)))
        .where(has_parent.is_(false()))
    )


@per_model
def _limits_in_use(c: JobColumns) -> Any:
    """Select the limited tasks that are running, or have started within their rate's period."""
    entry = c.registry.c
    # A window's name is its task's, and then perhaps a control character and more.
    started = select(func.substring(entry.name, constant("^[^[:cntrl:]]*"))).where(
        entry.kind == constant(registry.Kind.RATE),
        cast(entry.data["expires"].astext, Double) > epoch(NOW),
    )
    return union(started, select(c.task).where(has_status(c, "processing"), is_limited(c)))
