"""Consumer groups in the database: registering, listing and removing them."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from sqlalchemy import Connection, select, true
from sqlalchemy.orm import Session

from sqla_queue.connections.service_connection import STATEMENT_TIMEOUT, ServiceConnection
from sqla_queue.db import registry
from sqla_queue.db.catalog import limit_waits
from sqla_queue.db.expressions import AnySelect, constant, has_status
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.registry import Kind
from sqla_queue.db.sessions import connection_for
from sqla_queue.db.settings import CLAIM_PLANS, steered
from sqla_queue.db.sqlstate import is_about_locks
from sqla_queue.durations import LONGEST
from sqla_queue.errors import ArgumentError
from sqla_queue.events.backlogs import backlogs
from sqla_queue.jobs import cancel, discard, lanes
from sqla_queue.loggers import get_logger
from sqla_queue.queries.selection import autoflush
from sqla_queue.schema.columns import JobColumns, per_model

logger = get_logger("sqla_queue.events")

_LOCKED_RETRY = 1.0

_TIDY_EVERY = 10.0
_TIDY_AGAIN = 0.2
_TIDY_AT_ONCE = 1_000


class Group(msgspec.Struct, frozen=True):
    """What a publisher needs to know to make a group's jobs, without its code."""

    topic: str
    group: str
    task: str
    queue: str
    priority: int
    lane_label: str
    ordered: bool


@dataclass(frozen=True)
class GroupRecord:
    """A consumer group, and how far behind it is."""

    topic: str
    group: str
    task: str
    """The task of its jobs, by which they can be found and retried."""
    queue: str
    is_registered: bool
    """False until a worker with its subscriber starts. Only code that declares it reaches it."""
    is_removed: bool
    """A removed group is listed only while it has jobs, as a late commit may give it."""
    backlog: int
    """How many events the group has yet to finish."""
    dead: int
    lag: float
    """The age in seconds of the oldest event in its backlog."""
    is_estimate: bool
    """The live table is too large to read whole, so the three figures are approximate."""


def task_name(topic: str, group: str) -> str:
    return f"{topic}:{group}"


def register(c: JobColumns, groups: Sequence[Group], database: ServiceConnection) -> float:
    """Record the worker's groups, so that publishers without their code deliver to them too.

    Registering again would bring back a group that was removed meanwhile. So this runs only when
    the worker starts, and again only while an open transaction keeps a group from being written.
    """
    by_task = {each.task: each for each in groups}
    revived: list[str] = []

    def write(tasks: list[str]) -> None:
        entries = [{"name": task, "data": msgspec.to_builtins(by_task[task])} for task in tasks]
        with database.transaction() as connection:
            limit_waits(connection, STATEMENT_TIMEOUT)
            connection.execute(registry.put(c, Kind.GROUP), entries)
            forgotten = _forget(connection, c, Kind.REMOVED_GROUP, tasks)
        revived.extend(forgotten)

    with database.statement() as connection:
        registered = _entries(connection, c, Kind.GROUP)
    changed = sorted(task for task, group in by_task.items() if registered.get(task) != group)
    locked = narrow(changed, write, is_about_locks)
    for task in revived:
        logger.warning(
            "Group %r of topic %r was removed, but this worker has its subscriber, "
            "so it gets events again from now on",
            by_task[task].group,
            by_task[task].topic,
        )
    return _LOCKED_RETRY if locked else LONGEST


def group_records(session: Session, c: JobColumns, declared: Sequence[Group]) -> list[GroupRecord]:
    autoflush(session)
    connection = connection_for(session, c)
    registered = _entries(connection, c, Kind.GROUP)
    removed = _entries(connection, c, Kind.REMOVED_GROUP)
    groups = {each.task: each for each in declared} | removed | registered
    listed = [
        GroupRecord(
            topic=groups[task].topic,
            group=groups[task].group,
            task=task,
            queue=groups[task].queue,
            is_registered=task in registered,
            is_removed=task in removed,
            backlog=backlog.unfinished,
            dead=backlog.dead,
            lag=backlog.lag,
            is_estimate=backlog.is_estimate,
        )
        for task, backlog in backlogs(connection, c, list(groups)).items()
        if task not in removed or backlog.unfinished or backlog.dead
    ]
    return sorted(listed, key=lambda each: (each.topic, each.group))


def remove_group(
    session: Session, c: JobColumns, declared: Sequence[Group], topic: str, group: str
) -> int:
    session.flush()
    connection, task = connection_for(session, c), task_name(topic, group)
    known = {each.task: each for each in declared} | _entries(connection, c, Kind.GROUP)
    found = known.get(task) or _entries(connection, c, Kind.REMOVED_GROUP).get(task)
    if found is None:
        others = sorted(each.group for each in known.values() if each.topic == topic)
        raise ArgumentError(
            f"Topic {topic!r} has no group {group!r}. It has {', '.join(others) or 'none'}"
        )
    # The marker keeps publishers that still declare the subscriber from delivering to it.
    marker = {"name": task, "data": msgspec.to_builtins(found)}
    _forget(connection, c, Kind.GROUP, [task])
    connection.execute(registry.put(c, Kind.REMOVED_GROUP), marker)
    ours = [c.task == task]
    return cancel.cancel(session, c, ours) + discard.discard(session, c, ours)


def tidy_removed(c: JobColumns, database: ServiceConnection) -> float:
    """Cancel the jobs of removed groups, and return the seconds until the next look.

    `remove_group()` can neither see nor wait for the jobs of a transaction that is still open.
    """
    with database.statement() as connection:
        if connection.execute(registry.entries(c, Kind.REMOVED_GROUP).limit(1)).first() is None:
            return _TIDY_EVERY
    with database.transaction() as connection, steered(connection, CLAIM_PLANS):
        if not (ids := connection.scalars(_leftovers(c)).all()):
            return _TIDY_EVERY
        with Session(connection) as session:
            cancel.cancel(session, c, [c.id.in_(ids)])
    logger.info("Cancelled jobs of removed groups: %d", len(ids))
    return _TIDY_AGAIN  # the next job of each key is about to be released


@per_model
def _leftovers(c: JobColumns) -> AnySelect:
    """Lock pending jobs of removed groups. No worker takes them, so they come to head their lanes.

    The group's marker is locked too, so that no worker brings the group back in the meantime.
    """
    heads, entry = lanes.lane_heads(c, c.task), c.registry.c
    theirs = (
        select(heads)
        .join_from(heads, c.registry, entry.name == heads.c.task)
        .where(entry.kind == constant(Kind.REMOVED_GROUP))
        .with_for_update(of=c.registry, skip_locked=True)
        .cte("lanes")
    )
    front = (
        select(c.id)
        .where(has_status(c, "pending"), lanes.same_lane(c, theirs), c.task == theirs.c.task)
        .limit(constant(_TIDY_AT_ONCE))
        .with_for_update(of=c.table, skip_locked=True)
        .correlate(theirs)
        .lateral("front")
    )
    return select(front).select_from(theirs.join(front, true())).limit(constant(_TIDY_AT_ONCE))


def _entries(connection: Connection, c: JobColumns, kind: Kind) -> dict[str, Group]:
    entries = connection.execute(registry.entries(c, kind))
    return {entry.name: msgspec.convert(entry.data, Group) for entry in entries}


def _forget(connection: Connection, c: JobColumns, kind: Kind, tasks: list[str]) -> Sequence[str]:
    name = c.registry.c.name
    return connection.scalars(registry.remove(c, kind, name.in_(tasks)).returning(name)).all()
