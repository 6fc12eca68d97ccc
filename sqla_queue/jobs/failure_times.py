"""When attempts failed. A job's `errors` say so, and for discarded jobs the registry keeps a tally.

The tally has a task, a queue, times and counts, and nothing of the jobs' arguments or errors. The
older a failure is, the more of its neighbours it is merged with, so a tally stays small.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from uuid import uuid4

from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    FromClause,
    Integer,
    Text,
    case,
    cast,
    func,
    literal_column,
    select,
    true,
)

from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW, constant, epoch
from sqla_queue.schema.columns import QueueColumns

_KEPT = 366 * 86_400
_PRECISION = 256
"""A time is kept to about this part of its age, which is finer than the bars of a chart."""
_MOST_ENTRIES = 20
_ISO_TIME = (
    "^2[0-9]{3}-(0[1-9]|1[0-2])-[0-3][0-9]T([01][0-9]|2[0-3])(:[0-5][0-9]){2}([.][0-9]{1,6})?"
    "[+-](0[0-9]|1[0-5]):[0-5][0-9]$"
)


class Failures(NamedTuple):
    task: str
    queue: str
    at: int
    """In seconds since the epoch."""
    attempts: int


def unpacked(rows: FromClause) -> tuple[FromClause, ColumnElement[Any]]:
    """`rows` once for each entry of their `errors`, or else once, and the time of that entry."""
    errors = case((func.jsonb_typeof(rows.c.errors) == constant("array"), rows.c.errors))
    entry = func.jsonb_array_elements(errors).table_valued("value").lateral("entry")
    at = entry.c.value.op("->>", return_type=Text)(constant("at"))
    return rows.outerjoin(entry, true()), _time_or_null(at)


def _time_or_null(text: ColumnElement[str]) -> ColumnElement[Any]:
    """A cast that cannot fail, whatever plain SQL has put in an error's entry.

    No pattern knows the length of each month, so the days are added to the month's first.
    """
    first = func.left(text, constant(8)).concat(constant("01"))
    month = cast(first.concat(func.substr(text, constant(11))), DateTime(timezone=True))
    days = cast(func.substr(text, constant(9), constant(2)), Integer) - constant(1)
    time = month + literal_column("interval '24 hours'").op("*", precedence=8)(days)
    return case((text.regexp_match(constant(_ISO_TIME)), time))


def remember(connection: Connection, c: QueueColumns, failures: list[Failures]) -> None:
    """Add an entry. Its name is random, so that two discards never wait for each other."""
    entries = (
        registry.entries(c, registry.Kind.DISCARDED_FAILURES)
        .with_only_columns(func.count())
        .order_by(None)
    )
    now, count = connection.execute(select(epoch(NOW), entries.scalar_subquery())).one()
    if count >= _MOST_ENTRIES:
        earlier = registry.remove_unlocked(c, registry.Kind.DISCARDED_FAILURES).returning(
            c.registry.c.data
        )
        failures = [*failures, *_read(connection.scalars(earlier))]
    tally: Counter[tuple[str, str, int]] = Counter()
    for task, queue, at, attempts in failures:
        width = 1 << int(math.log2(max((now - at) / _PRECISION, 1)))
        if now - at < _KEPT:
            tally[task, queue, at - at % width + width // 2] += attempts
    data = [[*when, attempts] for when, attempts in tally.items()]
    connection.execute(
        registry.put(c, registry.Kind.DISCARDED_FAILURES), {"name": uuid4().hex, "data": data}
    )


def remembered(connection: Connection, c: QueueColumns) -> Iterator[Failures]:
    return _read(
        entry.data
        for entry in connection.execute(registry.entries(c, registry.Kind.DISCARDED_FAILURES)).all()
    )


def _read(entries: Iterable[Any]) -> Iterator[Failures]:
    return (Failures(*each) for data in entries for each in data)
