"""Turning ticks into jobs, for both kinds of schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, DateTime, Insert, Text, bindparam, cast, func, insert, select
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec import jsonb
from sqla_queue.codec.arguments import Snapshot
from sqla_queue.codec.failures import Failure
from sqla_queue.db.expressions import constant, json_text
from sqla_queue.db.narrowing import check_constraints_at_once
from sqla_queue.db.settings import configure
from sqla_queue.db.sqlstate import is_about_locks, is_refusal
from sqla_queue.jobs import enqueue
from sqla_queue.jobs.expiry import may_expire
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.headers import TICK_HEADER
from sqla_queue.jobs.multirow import chunks, shared_parameters, shared_value
from sqla_queue.jobs.notify import Announcement
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.task import Enqueueable

NO_TIME = timedelta(0)
_LINES = ("tick_times", "tick_payloads", "tick_headers")
_FEWEST_TOGETHER = 10


class Tick(NamedTuple):
    task: Enqueueable[...]
    at: datetime
    payload: str = "{}"
    headers: str | None = None
    """The headers as JSON. A tick without any gets those of the `on_enqueue` hooks."""


def enqueue_ticks(
    connection: Connection, c: JobColumns, ticks: Sequence[Tick], ahead: timedelta = NO_TIME
) -> list[JobHandle]:
    """Insert a job for each tick, and return their handles in the same order.

    `ahead` is how far `drain()` has moved the schedules' clock past the database's.
    """
    handles = [JobHandle(tick.task.name) for tick in ticks]
    by_task: dict[Enqueueable[...], list[tuple[Tick, JobHandle]]] = {}
    for tick, handle in zip(ticks, handles, strict=True):
        by_task.setdefault(tick.task, []).append((tick, handle))
    announcement, jobs = Announcement(connection, c), list[enqueue.NewJob]()
    for task, alike in by_task.items():
        task._template.check_columns()
        hooked = {} if all(tick.headers for tick, _ in alike) else _hooks_headers(task)
        if len(alike) >= _FEWEST_TOGETHER and not ahead and _can_share_values(task):
            ids = _insert_together(connection, task, [tick for tick, _ in alike], hooked)
            for (_, handle), job_id in zip(alike, ids, strict=False):
                handle.id = job_id
        else:
            jobs += (_new_job(tick, handle, hooked, ahead) for tick, handle in alike)
    if ticks:
        enqueue.insert(connection, c, jobs, announcement)
    return handles


def by_any_name(tasks: Mapping[str, Enqueueable[...]]) -> dict[str, Enqueueable[...]]:
    """A schedule may have been stored under what is now an alias of its task."""
    return {name: task for task in tasks.values() for name in (task.name, *task._template.aliases)}


def fail_early(connection: Connection) -> None:
    """Have a refused or blocked tick fail at its own INSERT, so that the others can commit."""
    configure(connection, {"lock_timeout": "25ms"}, local=True)
    check_constraints_at_once(connection)


def is_own_fault(error: Exception) -> bool:
    """Is the error about this tick, as from a hook or a constraint, so that others may succeed?"""
    return not isinstance(error, DBAPIError) or is_refusal(error) or is_about_locks(error)


def _hooks_headers(task: Enqueueable[...]) -> dict[str, str]:
    try:
        return task._headers() or {}
    except BaseException as error:  # even a hook's `sys.exit()` must hold up only its own ticks
        raise RuntimeError(f"An on_enqueue hook raised {Failure.of(error).message}") from error


def _new_job(
    tick: Tick, handle: JobHandle, hooked: Mapping[str, str], ahead: timedelta
) -> enqueue.NewJob:
    task, codec = tick.task, tick.task._handler.codec
    # `schedule()` stores the key that a `unique=` function makes. If the function came with a later
    # deploy and may need rows, the arguments themselves are the key.
    key = (
        task._key_of(codec.decode(tick.payload)) if task._key_of and not codec.references else None
    )
    headers = msgspec.json.decode(tick.headers) if tick.headers else hooked
    template = task.using(run_at=tick.at - ahead)._template
    if may_expire(template.values):  # so that a tick that was missed long ago doesn't run late
        template = replace(template, values={**template.values, "enqueued_at": tick.at - ahead})
    return enqueue.NewJob(
        template,
        Snapshot(codec, tick.payload.encode(), {}),
        handle,
        {**headers, TICK_HEADER: tick.at.isoformat()},
        key,
    )


def _can_share_values(task: Enqueueable[...]) -> bool:
    template = task._template
    c, values = template.columns, template.values
    is_plain = not template.is_unique and "status" not in values and not may_expire(values)
    are_columns = all(key in c.table.c for key in values)
    return is_plain and are_columns and not c.computes_defaults(beside=values)


def _insert_together(
    connection: Connection, task: Enqueueable[...], ticks: list[Tick], hooked: Mapping[str, str]
) -> list[int]:
    """Several times faster than a row of parameters for each job. Ids rise in the ticks' order."""
    template = task._template
    statement = _insert_ticks(template.columns, tuple(template.values))
    shared = shared_parameters(template.values) | {"hooked": jsonb.encoder.encode(hooked).decode()}
    texts = {at: at.isoformat() for at in {tick.at for tick in ticks}}
    ids: list[int] = []
    for chunk in chunks(ticks, lambda tick: (1, len(tick.payload))):
        _, times, payloads, headers = zip(*chunk, strict=True)
        lines = map(texts.__getitem__, times), payloads, (each or "" for each in headers)
        own = dict(zip(_LINES, map("\n".join, lines), strict=True))
        ids += sorted(connection.scalars(statement, shared | own))
    return ids


@per_model
def _insert_ticks(c: JobColumns, shared: tuple[str, ...]) -> Insert:
    """Each of `_LINES` is text with a line for each tick. An empty line stands for NULL."""
    arrays = (
        func.string_to_array(bindparam(name, type_=Text), constant("\n"), constant(""))
        for name in _LINES
    )
    tick = func.unnest(*arrays).table_valued("at", "payload", "headers").render_derived("_ticks").c
    headers = func.coalesce(cast(tick.headers, JSONB), json_text("hooked"))
    values: dict[str, Any] = {key: shared_value(c.table.c[key]) for key in shared}
    values["payload"] = cast(tick.payload, JSONB)
    values["run_at"] = cast(tick.at, DateTime(timezone=True))
    values["headers"] = headers.op("||")(func.jsonb_build_object(constant(TICK_HEADER), tick.at))
    return insert(c.table).from_select(list(values), select(*values.values())).returning(c.id)
