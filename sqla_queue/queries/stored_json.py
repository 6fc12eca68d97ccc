"""Reading the library's JSON columns, in which plain SQL may have stored anything.

JSONB holds numbers and nesting that Python cannot load or print. The driver would raise for a whole
page of rows, so the values are fetched as text, and one that is too much stays text.
"""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

from sqlalchemy import ColumnElement, Dialect, Table, Text, TypeDecorator, cast, select

from sqla_queue.codec.jsonb import MAX_DEPTH
from sqla_queue.db.expressions import AnySelect
from sqla_queue.jobs.large_arguments import whole_payload
from sqla_queue.schema.columns import QueueColumns


class _JsonOrText(TypeDecorator[Any]):
    impl = Text
    cache_ok = True

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        try:
            loaded = None if value is None else json.loads(value)
        except (ValueError, RecursionError):
            return value
        return value if _is_too_deep(loaded) else loaded


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(2 * MAX_DEPTH):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = [*chain(*(x.values() if isinstance(x, dict) else x for x in containers))]
    return True


def whole_rows(c: QueueColumns, table: Table) -> AnySelect:
    """Select all columns of the queue's table or of its history, as `record_of()` takes them."""
    ours = {each.key: table.c[each.key] for each in (c.result, c.errors, c.progress, c.headers)}
    if jobs := c.as_jobs:
        return _select(table, ours | {jobs.payload.key: whole_payload(jobs, table)})
    return _select(table, ours)


def _select(table: Table, as_text: Mapping[str, ColumnElement[Any]]) -> AnySelect:
    texts = {key: cast(value, _JsonOrText).label(key) for key, value in as_text.items()}
    return select(*(texts.get(each.key, each) for each in table.c))
