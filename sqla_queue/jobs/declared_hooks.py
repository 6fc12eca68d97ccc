"""Which dead hooks exist, recorded in the registry for the processes that lack their code.

A process records its hooks when it first enqueues or works, and again every few hours. A hook that
nobody has recorded for a day is taken to have been removed from the code.

This may run in the application's transaction, so entries are added under random names and never
updated: they wait for no other transaction. Of the entries for one hook, the latest holds.
"""

from collections.abc import Sequence
from datetime import datetime
from uuid import uuid4

import msgspec
from sqlalchemy import Connection, insert, select

from sqla_queue.db import recording, registry
from sqla_queue.db.expressions import NOW, AnySelect, constant, from_now
from sqla_queue.schema.columns import JobColumns, per_model

_KIND = registry.Kind.DEAD_HOOK
_RECORD_EVERY = 6 * 3600.0
_FORGOTTEN_AFTER = 24 * 3600.0


class DeadHook(msgspec.Struct, frozen=True):
    """What it takes to enqueue a hook's job, without its code."""

    name: str
    """The task of the hook's jobs."""
    tasks: tuple[str, ...] | None
    """The tasks whose deaths it hears of, or `None` for all."""
    queue: str | None = None
    """If this or the priority is `None`, the dead job's holds."""
    priority: int | None = None

    def hears_of(self, task: str) -> bool:
        return self.tasks is None or task in self.tasks


class _Entry(msgspec.Struct):
    hook: DeadHook
    since: datetime
    """When a hook of this name was first recorded. It hears of no earlier death."""


def recorded(connection: Connection, c: JobColumns) -> dict[DeadHook, datetime]:
    """The hooks that exist, each with the time from which it hears of deaths."""
    entries = _read(connection, c)
    latest = {each.hook.name: each for each, age, _ in entries if age < _FORGOTTEN_AFTER}
    return {each.hook: each.since for each in latest.values()}


class DeclaredHooks:
    """The dead hooks that this process has the code of, for one `JobQueue`."""

    def __init__(self, c: JobColumns) -> None:
        self.columns = c
        self.hooks: list[DeadHook] = []
        self._checks = recording.Checks(c)

    def add(self, hook: DeadHook) -> None:
        self.hooks.append(hook)
        self._checks = recording.Checks(self.columns)

    def record_now_and_then(self, connection: Connection) -> None:
        """`record()` for producers, whose role may have no right to the registry."""
        if self.hooks and self._checks.is_due(connection):
            may_record = all(connection.execute(recording.rights(self.columns)).one())
            if not may_record or self.record(connection):
                self._checks.passed(connection)

    def record(self, connection: Connection) -> bool:
        """Add the entries that are missing. Return false if a rollback could still take any."""
        c, entries = self.columns, _read(connection, self.columns)
        fresh = {each.hook: is_safe for each, age, is_safe in entries if age < _RECORD_EVERY}
        for hook in (hook for hook in self.hooks if hook not in fresh):
            earlier = [each.since for each, _, _ in entries if each.hook.name == hook.name]
            since = min(earlier) if earlier else connection.execute(select(NOW)).scalar_one()
            data = msgspec.to_builtins(_Entry(hook, since))
            data["transaction"] = connection.scalar(select(recording.THIS_TRANSACTION))
            entry = {"kind": constant(_KIND), "name": str(uuid4()), "updated_at": NOW}
            connection.execute(insert(c.registry).values(**entry, data=data))
        return all(fresh.get(hook) for hook in self.hooks)

    def forget_old_entries(self, connection: Connection) -> None:
        """Call this after `record()`, which carries their `since` forward."""
        entry = self.columns.registry.c
        is_ours = entry.data["hook"]["name"].astext.in_([hook.name for hook in self.hooks])
        is_old = entry.updated_at < from_now(-_FORGOTTEN_AFTER)
        connection.execute(registry.remove_unlocked(self.columns, _KIND, is_ours, is_old))


def _read(connection: Connection, c: JobColumns) -> Sequence[tuple[_Entry, float, bool]]:
    """Each entry, oldest first, with its age in seconds and whether it is committed."""
    return [
        (msgspec.convert(data, _Entry), age.total_seconds(), is_committed)
        for data, age, is_committed in connection.execute(_entries(c))
    ]


@per_model
def _entries(c: JobColumns) -> AnySelect:
    entry = c.registry.c
    described = select(entry.data, NOW - entry.updated_at, recording.is_committed(c))
    return described.where(entry.kind == constant(_KIND)).order_by(entry.updated_at)
