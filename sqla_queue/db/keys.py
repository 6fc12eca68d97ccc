"""Finding rows by any primary key. In statements, its columns are `key0`, `key1` and so on."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, and_, any_, select, tuple_
from sqlalchemy.dialects import postgresql
from sqlalchemy.sql.selectable import FromClause
from sqlalchemy.types import TypeEngine

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import Condition
from sqla_queue.schema.columns import Key, QueueColumns


def id_of(key: Sequence[Any]) -> Any:
    """A key as users see it: its one value, or a tuple if it has several."""
    return key[0] if len(key) == 1 else tuple(key)


def key_types(c: QueueColumns) -> dict[str, TypeEngine[Any]]:
    return {f"key{index}": column.type for index, column in enumerate(c.keys)}


def labelled_keys(c: QueueColumns) -> list[ColumnElement[Any]]:
    return [column.label(name) for name, column in zip(key_types(c), c.keys, strict=True)]


def keys_in(c: QueueColumns, source: FromClause) -> list[ColumnElement[Any]]:
    return [source.c[name] for name in key_types(c)]


def looks_up(indexed: ColumnElement[Any], value: ColumnElement[Any]) -> Condition:
    """`indexed = value` as a join, in a form that leaves an index lookup as the only plan.

    A queue's statistics often say that it is empty. Given a plain `=`, the planner then reads
    the whole index for each row on the other side.
    """
    return indexed == any_(postgresql.array([value]))


def same_row(c: QueueColumns, source: FromClause) -> Condition:
    return and_(*map(looks_up, c.keys, keys_in(c, source)))


def is_not_among(c: QueueColumns, name: str) -> Condition:
    """Leaves out the rows whose keys are given as `key_parameters(name, ...)`."""
    return tuple_(*c.keys).not_in(select(*keys_in(c, unnest(name, key_types(c)))))


def key_parameters(name: str, c: QueueColumns, keys: Sequence[Key]) -> dict[str, Any]:
    """The parameters that put these keys in `unnest(name, key_types(c))`."""
    return {f"{name}_key{index}": [key[index] for key in keys] for index in range(len(c.keys))}
