"""Schedules as data: `schedule()` and `unschedule()`, in the application's transaction."""

from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from sqlalchemy import (
    Connection,
    Insert,
    Text,
    and_,
    bindparam,
    case,
    cast,
    delete,
    exists,
    literal,
    select,
    update,
)
from sqlalchemy.dialects.postgresql import JSONB, insert
from sqlalchemy.orm import Session

from sqla_queue import options as check
from sqla_queue.codec import jsonb
from sqla_queue.db.expressions import NOW, AnySelect, json_text
from sqla_queue.db.sessions import connection_for
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.unserved import refuse_unserved
from sqla_queue.schedules import runs
from sqla_queue.schedules.options import stored_options, with_options
from sqla_queue.schedules.ticks import Tick, enqueue_ticks
from sqla_queue.schedules.timing import Crontab, Interval, Timing
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.task import Enqueueable

SHORTEST_INTERVAL = 0.01

_TIMING = ("cron", "timezone", "every")
_JOB = ("task", "payload", "options", "headers")


class ScheduleOptions(TypedDict, total=False):
    cron: str | None
    every: Duration | None
    """The time between ticks, and until the first."""
    timezone: str | ZoneInfo | None
    """The cron expression's. UTC by default."""
    arguments: Mapping[str, Any] | None
    """The task's arguments, by name."""


def schedule(
    session: Session,
    name: str,
    task: Enqueueable[...],
    options: ScheduleOptions,
    *,
    plain: Enqueueable[...] | None,
    trace_headers: Collection[str],
) -> None:
    check.known(options, ScheduleOptions, "schedule")
    c, timing = task._template.columns, _timing_columns(options)
    call, task = _call(task, options.get("arguments")), task._resolved()
    task._template.check_columns()
    headers = {k: v for k, v in (task._headers() or {}).items() if k not in trace_headers}
    payload = _payload(session, task, call)
    if task._key_of:  # the function may read the rows, which a tick doesn't load
        task = task.using(unique=task._key_of(call))
    values = {
        "name": name,
        "task": task.name,
        "options": stored_options(task, plain),
        "headers": jsonb.encoder.encode(headers).decode() if headers else None,
        "payload": payload,
    }
    parameters = {f"new_{key}": value for key, value in (values | timing).items()}
    connection = connection_for(session, c)
    refuse_unserved(connection, c)
    # Even an upsert that changes nothing locks the row, which would hold up its tick, and make
    # the processes of an application that start together wait for each other.
    now, is_unchanged = connection.execute(_compare(c), parameters).one()
    if not is_unchanged:
        first = timing_of(*timing.values(), anchor=now).next_after(now)
        connection.execute(_upsert(c), parameters | {"first_tick": first})


def unschedule(connection: Connection, c: JobColumns, name: str) -> bool:
    named = c.schedules.c.name == name
    return bool(connection.execute(delete(c.schedules).where(named)).rowcount)


def run_now(
    connection: Connection, c: JobColumns, name: str, find: Callable[[str], Enqueueable[...]]
) -> JobHandle:
    """Enqueue an extra tick. `find` gives the task of a name, whose code may be elsewhere."""
    row = c.schedules.c
    texts = (cast(each, Text) for each in (row.options, row.payload, row.headers))
    named = row.name == name
    if not (found := connection.execute(select(NOW, row.task, *texts).where(named)).first()):
        raise ArgumentError(f"No schedule is named {name!r}. `sqla-queue schedules` lists them")
    now, task, options, payload, headers = found
    tick = Tick(
        with_options(find(task)._resolved(), options), now.astimezone(UTC), payload, headers
    )
    [job] = enqueue_ticks(connection, c, [tick])
    job_ids = runs.with_earlier(c, literal([job.id], row.job_ids.type))
    connection.execute(update(c.schedules).where(named).values(job_ids=job_ids))
    return job


def timing_of(
    cron: str | None, timezone: str | None, every: float | None, *, anchor: datetime
) -> Timing:
    if every is None:
        return Crontab.parse(cron or "", timezone or "UTC")
    return Interval(timedelta(seconds=every), anchor)


def _timing_columns(options: ScheduleOptions) -> dict[str, Any]:
    cron, every, timezone = options.get("cron"), options.get("every"), options.get("timezone")
    if (cron is None) == (every is None):
        raise ArgumentError(
            "Give a schedule either cron='0 3 * * *' or every=timedelta(minutes=5)"
            + ("" if cron is None else ", not both")
        )
    if every is None:
        try:
            crontab = Crontab.parse(cron, "UTC" if timezone is None else timezone)  # type: ignore[arg-type]
        except DefinitionError as error:
            raise ArgumentError(str(error)) from None
        return {"cron": crontab.expression, "timezone": crontab.zone.key, "every": None}
    if timezone is not None:
        raise ArgumentError(
            "timezone= goes with cron=, as an interval is the same in every zone. "
            "For a time of day, use cron='0 3 * * *'"
        )
    if not isinstance(every, timedelta | int | float):
        raise ArgumentError(
            f"every= takes a timedelta or a number of seconds, not {every!r:.80}. "
            "For times of day, use cron='0 3 * * *'"
        )
    if (seconds := check.seconds(every, "every", positive=True)) < SHORTEST_INTERVAL:
        raise ArgumentError(f"every must be {SHORTEST_INTERVAL} seconds or more; got {every!r}")
    return {"cron": None, "timezone": None, "every": seconds}


def _call(task: Enqueueable[...], given: Mapping[str, Any] | None) -> Mapping[str, object]:
    if not isinstance(given, Mapping | None):
        raise ArgumentError(
            f"arguments= takes the task's arguments by name, as in {{'order': order}}, "
            f"not {type(given).__name__}"
        )
    return task._bind((), given or {})


def _payload(session: Session, task: Enqueueable[...], call: Mapping[str, object]) -> str:
    arguments = task._handler.codec.snapshot(call)
    arguments.check_session(session)
    if not arguments.has_keys:
        session.flush()
    return arguments.payload().decode()


def _given(c: JobColumns) -> dict[str, Any]:
    columns = [c.schedules.c[key] for key in ("name", *_TIMING, *_JOB)]
    return {
        each.key: json_text(f"new_{each.key}")
        if isinstance(each.type, JSONB)
        else bindparam(f"new_{each.key}", type_=each.type)
        for each in columns
    }


@per_model
def _compare(c: JobColumns) -> AnySelect:
    row, given = c.schedules.c, _given(c)
    named = row.name == given.pop("name")
    # As JSONB, 1 would be equal to 1.0.
    same = (
        cast(row[key], Text).is_not_distinct_from(cast(value, Text))
        if isinstance(row[key].type, JSONB)
        else row[key].is_not_distinct_from(value)
        for key, value in given.items()
    )
    return select(NOW, exists().where(named, *same))


@per_model
def _upsert(c: JobColumns) -> Insert:
    """The next tick moves only if the timing has changed."""
    row = c.schedules.c
    first = bindparam("first_tick", type_=row.next_tick.type)
    statement = insert(c.schedules).values(**_given(c), timed_at=NOW, next_tick=first, due_at=first)
    new = statement.excluded
    is_same_timing = and_(*(row[key].is_not_distinct_from(new[key]) for key in _TIMING))
    changes: dict[str, Any] = {key: new[key] for key in (*_TIMING, *_JOB, "last_error")}
    for key in ("timed_at", "next_tick"):
        changes[key] = case((is_same_timing, row[key]), else_=new[key])
    changes["due_at"] = changes["next_tick"]
    return statement.on_conflict_do_update(index_elements=["name"], set_=changes)
