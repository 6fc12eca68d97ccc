"""The check that keeps a job from overwriting a change that it hasn't seen.

A handler's rows are loaded without a lock. Before one is written it is locked, and each column
that the handler both read and changed is compared with what the handler read.
"""

import pickle
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from operator import eq
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, Executable, select
from sqlalchemy.orm import NO_VALUE, InstanceState
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.types import TypeEngine

from sqla_queue.db.citus import hold_in_place, is_citus
from sqla_queue.handling.guard import GuardedConnection
from sqla_queue.handling.models import Model, model_of
from sqla_queue.schema.columns import Key

_IMMUTABLE = (int, str, type(None), Decimal, date, float, UUID, bytes, Enum, time, timedelta)


class RowChanged(BaseException):
    """Ends a run so that the job can start again. `except Exception` doesn't catch it."""


class Reads(dict[str, Any]):
    """Takes the place of an instance's `__dict__`, and notes the values that are read from it.

    The ORM gets an attribute with `[]` and sets one without, so an overwrite is not a read.
    """

    __slots__ = ("_changed", "_originals", "model", "seen")

    def __init__(self, instance: object) -> None:
        super().__init__(vars(instance))
        state = instance_state(instance)
        self.model = model_of(state.mapper)
        self.seen: dict[str, Any] = {}
        """The stored value of each column that was read, safe from changes in place."""
        self._originals = vars(instance)
        self._changed = state.committed_state
        for composite in state.mapper.composites:  # built again from its columns when it is read
            self.pop(composite.key, None)
        object.__setattr__(instance, "__dict__", self)
        if self.model.is_pydantic:  # whose model_dump() reads the dict in compiled code
            self.read_all()

    def __getitem__(self, key: str) -> Any:
        for name in self.model.stands_for.get(key, ()):
            value = self.get(name, NO_VALUE)
            is_original = value is self._originals.get(name, NO_VALUE)
            if value is NO_VALUE or (is_original and name in self.seen):
                continue
            # flag_modified() marks a value as changed before the handler has read it.
            if name not in self._changed or (is_original and self._changed[name] is NO_VALUE):
                self.note(name, value)
        return super().__getitem__(key)

    def note(self, name: str, stored: Any) -> None:
        """Take `stored` for what the database holds behind the attribute's present value."""
        self._originals[name] = self.get(name)
        if not isinstance(stored, _IMMUTABLE):
            with suppress(Exception):  # an object that cannot be copied is compared as it is
                stored = deepcopy(stored)
        self.seen[name] = stored

    def go_back(self, name: str, seen: Any) -> None:
        """A rollback has undone the column's write. `seen` is what was read before that."""
        self._originals.pop(name, None)
        self.seen.pop(name, None)
        if seen is not NO_VALUE:
            self.seen[name] = seen

    def read_all(self) -> None:
        for name in self.model.columns.keys() & self.keys():
            self[name]

    def items(self) -> Any:
        self.read_all()
        return super().items()

    def values(self) -> Any:
        self.read_all()
        return super().values()

    def __iter__(self) -> Iterator[str]:
        """Being overridden, it makes `dict()`, `**` and `copy()` go through `[]`."""
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def changed_columns(state: InstanceState[Any], model: Model) -> list[str]:
    """The columns that a flush would now update."""
    values, changed = state.dict, list[str]()
    for key, before in state.committed_state.items():
        column = model.columns.get(key)
        if column is None:
            changed += model.stands_for.get(key, ())
        elif column.type.compare_values(values.get(key), before) is not True:
            changed.append(key)
    return changed


def differs(model: Model, seen: dict[str, Any], stored: dict[str, Any] | None) -> bool:
    """Is the row gone, or does it hold something else than was seen?"""
    if stored is None:
        return True
    stored = model.converted({key: stored[key] for key in seen})
    return not all(_is_same(model.columns[key].type, seen[key], stored[key]) for key in seen)


def _is_same(type_: TypeEngine[Any], one: object, other: object) -> bool:
    if type_.compare_values(one, other) is True:
        return True
    # NaN, an array or an object without __eq__ is not equal even to its own copy.
    with suppress(Exception):
        return pickle.dumps(deepcopy(one)) == pickle.dumps(deepcopy(other))
    return False


def lock(
    connection: Connection, model: Model, keys: Sequence[Key], columns: Collection[str] = ()
) -> dict[Key, dict[str, Any]]:
    """Lock rows as an UPDATE would. Returns what each holds in `columns`, yet to be converted."""
    names, width = tuple(sorted(columns)), len(model.key)
    return {
        row[:width]: dict(zip(names, row[width:], strict=True))
        for parameters in _in_parts(connection, model, keys)
        for row in connection.execute(_lock(model, names), parameters)
    }


def _in_parts(
    connection: Connection, model: Model, keys: Sequence[Key]
) -> Iterator[dict[str, Any]]:
    """Citus locks rows of only one shard in a statement, so there each key goes by itself."""
    if not is_citus(connection):
        yield from model.key_lists(keys)
        return
    parts = model.mapper.primary_key
    for key in sorted(keys, key=repr):
        if isinstance(connection, GuardedConnection):
            connection.guard.hold_in_place(parts[0].table, *map(eq, parts, key))
        else:
            hold_in_place(connection, parts[0].table, *map(eq, parts, key))
        yield from model.key_lists([key])


@lru_cache(maxsize=1024)
def _lock(model: Model, names: tuple[str, ...]) -> Executable:
    key = model.mapper.primary_key
    return (
        select(*key, *map(model.selected, names))
        .select_from(model.mapper.persist_selectable)
        .where(model.has_key())
        .order_by(*key)  # so that jobs which want the same rows cannot deadlock
        .with_for_update(key_share=True)
    )
