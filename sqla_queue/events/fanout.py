"""Writing published events: a job for each group, in the publisher's transaction.

No subscriber keeps a position in a log, so an event that commits late cannot be passed over.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import (
    CTE,
    Boolean,
    ColumnElement,
    Connection,
    SmallInteger,
    Text,
    and_,
    bindparam,
    case,
    cast,
    exists,
    func,
    insert,
    select,
    true,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import InstanceState, Session

from sqla_queue.codec.arguments import Snapshot
from sqla_queue.db.arrays import unnest
from sqla_queue.db.chains import Chain, FollowUp
from sqla_queue.db.expressions import AnySelect, constant, json_text, one_of
from sqla_queue.db.registry import Kind
from sqla_queue.events.groups import Group
from sqla_queue.jobs import history_period
from sqla_queue.jobs.buffer import Connect
from sqla_queue.jobs.multirow import chunks, shared_parameters, shared_value
from sqla_queue.jobs.notify import announcement_of
from sqla_queue.schema.columns import JobColumns, per_model


@dataclass(frozen=True)
class Route:
    """What consecutive events must have in common to be written in one statement."""

    columns: JobColumns
    topic: str
    declared: Sequence[Group]
    values: Mapping[str, Any]
    """Values for the job model's own columns."""


@dataclass(eq=False, slots=True)
class NewEvent:
    route: Route
    event: Snapshot
    key: str | None
    headers: dict[str, str] | None

    @property
    def writer(self) -> Any:
        return _write

    @property
    def ready_for(self) -> JobColumns | None:
        return self.route.columns if self.event.has_keys else None

    @property
    def rows(self) -> list[InstanceState[Any]]:
        return self.event.rows


def _write(session: Session, connect: Connect, events: Sequence[NewEvent]) -> None:
    for route, neighbours in groupby(events, attrgetter("route")):
        connection = connect(route.columns.mapper)
        history_period.record_now_and_then(connection, route.columns)
        if _deliver(connection, route, list(neighbours)):
            announcement_of(session, connection, route.columns).send()


def _deliver(connection: Connection, route: Route, events: list[NewEvent]) -> int:
    """Insert the jobs for events of one route, and return how many there were."""
    c = route.columns
    audience = {"topic": route.topic, "declared_json": _json(route.declared)}
    shared = audience | shared_parameters(route.values)

    def insert(part: list[NewEvent], **only: str) -> int:
        keys = [each.key for each in part]
        keyed = any(key is not None for key in keys)
        statement = _insert_jobs(c, tuple(route.values), keyed=keyed, one_group=bool(only))
        arrays = {
            "events_payload": [each.event.payload().decode() for each in part],
            "events_headers": [each.headers and _json(each.headers) for each in part],
            "events_key": keys,
        }
        count: int = statement.execute(connection, shared | arrays | only)[0][0]
        return count

    if not c.computes_defaults(beside=route.values):
        return sum(map(insert, chunks(events, lambda each: (1, len(each.event.encoded)))))
    # One statement would call a column's Python default once for all its jobs, so each job gets
    # a statement of its own.
    tasks = connection.scalars(_audience(c), audience).all()
    return sum(insert([each], only_task=task) for each in events for task in tasks)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@per_model
def _audience(c: JobColumns) -> AnySelect:
    """Select the consumer groups that get the events of the parameter `topic`.

    Those are the groups in the registry, and any in `declared_json` that no worker has registered
    and nobody has removed. A publisher never registers a group itself, because publishers would
    then wait for each other's lock on that row.
    """
    entry = c.registry.c
    registered = select(entry.data).where(
        entry.kind == constant(Kind.GROUP),
        _field(entry.data, "topic") == bindparam("topic", type_=Text),
    )
    declared = func.jsonb_array_elements(json_text("declared_json")).column_valued("declared")
    is_known = exists().where(
        one_of(entry.kind, [Kind.GROUP, Kind.REMOVED_GROUP]), entry.name == _field(declared, "task")
    )
    data = registered.union_all(select(declared).where(~is_known)).subquery("known").c.data
    return select(
        *(_field(data, name).label(name) for name in ("task", "queue", "lane_label")),
        cast(_field(data, "priority"), SmallInteger).label("priority"),
        cast(_field(data, "ordered"), Boolean).label("ordered"),
    )


@per_model
def _insert_jobs(c: JobColumns, shared: tuple[str, ...], *, keyed: bool, one_group: bool) -> Chain:
    """Insert a job for each event and group, and select how many there were.

    An ordered group gets events with a key one at a time, so those jobs start out waiting. A row in
    the signals table asks a worker to release the first job of each key.
    """
    wanted = _audience(c)
    if one_group:
        wanted = wanted.where(wanted.selected_columns.task == bindparam("only_task", type_=Text))
    groups, events = _materialized(wanted, "groups"), _events()
    values: dict[str, Any] = {
        name: groups.c[name] for name in ("task", "queue", "lane_label", "priority")
    }
    values |= {"payload": events.c.payload, "headers": events.c.headers}
    values |= {key: shared_value(c.table.c[key]) for key in shared}
    if keyed:
        waits = and_(groups.c.ordered, events.c.key.is_not(None))
        values |= {
            "serial_key": case((waits, func.concat(groups.c.task, constant(":"), events.c.key))),
            "status": case((waits, constant("waiting")), else_=constant("pending")),
            "watched": waits,
        }
    rows = select(*values.values()).join_from(events, groups, true()).order_by(events.c.position)
    jobs = (
        insert(c.table)
        .from_select(list(values), rows)
        .returning(c.id, c.serial_key)
        .cte("delivered")
    )
    count = select(func.count()).select_from(jobs)
    if not keyed:
        return Chain(count)
    key = jobs.c.serial_key
    firsts = select(func.min(jobs.c.id), key).where(key.is_not(None)).group_by(key)
    return Chain(count, FollowUp("signalled", insert(c.signals), ["job_id", "serial_key"], firsts))


def _events() -> CTE:
    given = unnest("events", {"payload": Text(), "headers": Text(), "key": Text()})
    parsed = (cast(given.c[name], JSONB).label(name) for name in ("payload", "headers"))
    return _materialized(select(*parsed, given.c.key, given.c.position), "parsed")


def _materialized(rows: AnySelect, name: str) -> CTE:
    """Without MATERIALIZED, PostgreSQL would inline the query and parse its JSON for every job.

    It is nested in the INSERT, or Citus would send its rows to every node.
    """
    return rows.cte(name, nesting=True).prefix_with("MATERIALIZED")


def _field(data: ColumnElement[Any], name: str) -> ColumnElement[str]:
    return data.op("->>", return_type=Text, precedence=8)(constant(name))
