"""Reading the library's JSON columns, in which plain SQL may have stored anything.

JSONB holds numbers and nesting that Python cannot load or print. The driver would raise for a whole
page of rows, so the values are fetched as text, and one that is too much stays text.
"""

import json
from itertools import chain
from typing import Any

from sqlalchemy import Dialect, Table, Text, TypeDecorator, cast, select

from sqla_queue.codec.jsonb import MAX_DEPTH
from sqla_queue.db.expressions import AnySelect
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
    payload = [c.as_jobs.payload] if c.as_jobs else []
    ours = {each.key for each in (*payload, c.result, c.errors, c.progress, c.headers)}
    return select(
        *(cast(each, _JsonOrText).label(each.key) if each.key in ours else each for each in table.c)
    )
