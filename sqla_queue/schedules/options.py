"""What `using()` added to a stored schedule's task, as JSON and back.

The task's own options are not stored, so that ticks follow the code as it is deployed.
"""

from datetime import timedelta
from typing import Any

import msgspec
from sqlalchemy import Column

from sqla_queue.codec import jsonb
from sqla_queue.codec.references import python_type
from sqla_queue.errors import ArgumentError
from sqla_queue.schema.columns import JobColumns
from sqla_queue.task import Enqueueable

_FOR_ONE_JOB = ("delay", "run_at", "after")
_KEYS = {"unique": "unique_key", "serial": "serial_key"}


def stored_options(task: Enqueueable[...], plain: Enqueueable[...] | None) -> str | None:
    """`plain` is the task as it was declared, if this process has its code."""
    c, own = task._template.columns, dict(plain._options if plain else {})
    stored: dict[str, Any] = {}
    for name, value in dict[str, Any](task._options).items():
        if value == own.get(name) or value in ((), {}):
            continue
        if name in _FOR_ONE_JOB:
            raise ArgumentError(f"A schedule says when its jobs run: remove {name}= from using()")
        if name == "columns":
            value = {key: _stored_value(c, key, each) for key, each in value.items()}
        elif name in _KEYS and not isinstance(value, bool):
            value = task._template.values[_KEYS[name]]
        stored[name] = value.total_seconds() if isinstance(value, timedelta) else value
    return jsonb.encoder.encode(stored).decode() if stored else None


def with_options(task: Enqueueable[...], stored: str | None) -> Enqueueable[...]:
    if stored is None:
        return task
    c, options = task._template.columns, msgspec.json.decode(stored)
    columns = {key: _value(c, key, each) for key, each in options.pop("columns", {}).items()}
    return task.using(**options, columns=columns)


def _stored_value(c: JobColumns, key: str, value: object) -> object:
    try:
        stored = msgspec.json.decode(jsonb.encode(value))
        back = _value(c, key, stored)
        if back == value or (isinstance(value, str) and str(back) == value):
            return stored
    except (jsonb.Unstorable, msgspec.ValidationError, TypeError):
        pass
    raise ArgumentError(
        f"A schedule cannot store {value!r:.80} for column {key!r}. "
        "Give a value of the column's own Python type, or one that JSON holds as it is"
    )


def _value(c: JobColumns, key: str, stored: object) -> object:
    column = c.mapper.columns.get(key, c.table.columns.get(key))
    if stored is None or not isinstance(column, Column):  # `using()` refuses an unknown column
        return stored
    return msgspec.convert(stored, python_type(column))
