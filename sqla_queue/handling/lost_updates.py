"""The check that keeps a job from overwriting a change that it hasn't seen.

A handler's rows are loaded without a lock. Before one is written it is locked, and each column
that the handler both read and changed is compared with what the handler read.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

from sqlalchemy import Connection, Executable
from sqlalchemy.orm import InstanceState
from sqlalchemy.orm.attributes import instance_state

from sqla_queue.db import precompiled
from sqla_queue.handling.models import Model, key_arrays, model_of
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
        self._originals: dict[str, Any] = {}
        self._changed = state.committed_state
        for composite in state.mapper.composites:  # built again from its columns when it is read
            self.pop(composite.key, None)
        object.__setattr__(instance, "__dict__", self)

    def __getitem__(self, key: str) -> Any:
        for name in self.model.stands_for.get(key, ()):
            if name in self and name not in self._changed:
                value = self.get(name)
                if name not in self.seen or self._originals[name] is not value:
                    self.note(name, value)
        return super().__getitem__(key)

    def note(self, name: str, stored: Any) -> None:
        """Take `stored` for what the database holds behind the attribute's present value."""
        self._originals[name] = self.get(name)
        if not isinstance(stored, _IMMUTABLE):
            with suppress(Exception):  # an object that cannot be copied is compared as it is
                stored = deepcopy(stored)
        self.seen[name] = stored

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
    return any(
        model.columns[key].type.compare_values(value, stored[key]) is not True
        for key, value in seen.items()
    )


def lock(
    connection: Connection,
    model: Model,
    keys: Sequence[Key],
    columns: Collection[str] = (),
    *,
    skip_locked: bool = False,
) -> list[dict[str, Any] | None]:
    """Lock rows as an UPDATE would. Returns what each holds in `columns`, yet to be converted."""
    names = tuple(sorted(columns))
    found: list[dict[str, Any] | None] = [None] * len(keys)
    for row in precompiled.fetch(connection, _lock(model, names, skip_locked), key_arrays(keys)):
        found[row[0] - 1] = dict(zip(names, row[1:], strict=True))
    return found


@lru_cache(maxsize=1024)
def _lock(model: Model, names: tuple[str, ...], skip_locked: bool) -> Executable:
    statement = model.select_wanted(names)
    if not skip_locked:  # in one order, so that jobs which want the same rows cannot deadlock
        statement = statement.order_by(*model.mapper.primary_key)
    tables: Any = model.mapper.tables
    return statement.with_for_update(of=tables, key_share=True, skip_locked=skip_locked)
