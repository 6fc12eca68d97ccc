"""Storing a job's steps: one row for each, known by its name and by how often that has come up.

A row with `finished_at` is what every later run of the handler gets. One without it is a wait that
is not over, or a step that has raised and will be called again. `handling/steps.py` runs steps.
"""

import time
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Connection,
    Double,
    Integer,
    Text,
    bindparam,
    case,
    cast,
    select,
)
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.types import TypeEngine

from sqla_queue.db.chains import Chain, FollowUp
from sqla_queue.db.citus import hold_in_place
from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, from_now, one_of
from sqla_queue.jobs.fencing import Claim, claim_parameters, fenced, held_claims
from sqla_queue.schema.columns import JobColumns, per_model

Kind = Literal["step", "sleep", "wait_for", "run", "map", "checkpoint"]

CHECKPOINT = ("checkpoint", 0)
"""The name and occurrence of a job's one checkpoint. Those of steps count from 1."""


class Step(msgspec.Struct, eq=False, gc=False):
    """A row of the steps table, with its JSON as text."""

    name: str
    occurrence: int
    kind: Kind
    number: int = 0
    """Orders the steps of a job."""
    is_finished: bool = False
    result: str | None = None
    error: str | None = None
    children: str | None = None
    """The ids of the jobs that it has started."""
    wakes_in: float | None = None
    """The seconds from its read or its write to the end of its sleep, or to its timeout."""
    is_stored: bool = False
    counted_from: float | None = None
    """The monotonic time of that read or write."""
    started_ago: float = 0.0
    finished_ago: float = 0.0
    message_id: int | None = None


Entry = tuple[Claim, Step]

_Types = dict[str, TypeEngine[Any]]
_ALWAYS: _Types = {"name": Text(), "occurrence": Integer(), "kind": Text(), "number": BigInteger()}
_TIMES: _Types = {"started_ago": Double(), "finished_ago": Double()}
_SOMETIMES: _Types = {
    **dict.fromkeys(("result", "error", "children"), Text()),
    "wakes_in": Double(),
    "message_id": BigInteger(),
}


def read(connection: Connection, c: JobColumns, job_id: Any) -> list[Step]:
    rows, now = connection.execute(_read(c), {"job_id": job_id}).all(), time.monotonic()
    found = [Step(*row) for row in rows]
    for step in found:
        step.is_stored, step.counted_from = True, now
    return found


@per_model
def _read(c: JobColumns) -> AnySelect:
    step = c.steps.c
    return select(
        *(step.name, step.occurrence, step.kind, step.number, step.finished_at.is_not(None)),
        *(cast(each, Text) for each in (step.result, step.error, step.children)),
        epoch(step.wake_at) - epoch(NOW),
    ).where(step.job_id == bindparam("job_id"))


def write(connection: Connection, c: JobColumns, entries: Sequence[Entry]) -> list[int]:
    """Write one step for each of several jobs, and return the indexes of those that were written.

    A job is left out if its claim is gone, or if it has been asked to cancel.
    """
    steps = [step for _, step in entries]
    values = {name: [getattr(step, name) for step in steps] for name in (*_ALWAYS, "started_ago")}
    values["finished_ago"] = [step.finished_ago if step.is_finished else None for step in steps]
    for name in _SOMETIMES:
        column = [getattr(step, name) for step in steps]
        values[name] = column if column.count(None) < len(column) else []
    parameters = claim_parameters(c, [claim for claim, _ in entries], **values)
    statement = _write(c, replaces=any(step.is_stored for step in steps))
    hold_in_place(connection, c.table)
    return [row[0] - 1 for row in statement.fetch(connection, parameters)]


@per_model
def _write(c: JobColumns, *, replaces: bool) -> Chain:
    held, step = held_claims(c, **_ALWAYS, **_TIMES, **_SOMETIMES), c.steps.c
    # The lock keeps the job from being reclaimed until this commits, and lets a renewal through.
    locked = (
        select(held, c.started_at.label("claimed_at"))
        .where(fenced(c, held), ~c.cancel_requested)
        .with_for_update(of=c.table, read=True, key_share=True)
        .subquery("_locked")
    )
    ours = select(locked).cte("_ours")  # Citus cannot read back a CTE that itself locks a join
    values: dict[str, Any] = {
        "job_id": ours.c.key0,
        **{name: ours.c[name] for name in (*_ALWAYS, "claimed_at", "message_id")},
        **{name: cast(ours.c[name], JSON) for name in ("result", "error", "children")},
        "started_at": from_now(-ours.c.started_ago),
        "finished_at": from_now(-ours.c.finished_ago),
        "wake_at": from_now(ours.c.wakes_in),
    }
    statement = insert(c.steps)
    if replaces:
        new, key = statement.excluded, c.steps.primary_key.columns.keys()
        changed: dict[str, Any] = {name: new[name] for name in values if name not in key}
        # A wait keeps the times that it began with.
        starts_anew = one_of(step.kind, ["step", "checkpoint"])
        for name in ("started_at", "wake_at"):
            changed[name] = case((starts_anew, new[name]), else_=step[name])
        statement = statement.on_conflict_do_update(
            index_elements=key,
            set_=changed,
            where=step.finished_at.is_(None) | (step.kind == constant("checkpoint")),
        )
    written = FollowUp("_written", statement, list(values), select(*values.values()))
    return Chain(select(ours.c.position), written)


def checkpoint_of(c: JobColumns, job_id: Any) -> ColumnElement[str]:
    """A job's latest checkpoint, as JSON text."""
    step, name, occurrence = c.steps.c, constant(CHECKPOINT[0]), constant(CHECKPOINT[1])
    is_it = (step.job_id == job_id, step.name == name, step.occurrence == occurrence)
    return select(cast(step.result, Text)).where(*is_it).scalar_subquery()
