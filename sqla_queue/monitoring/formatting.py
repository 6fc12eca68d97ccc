"""Numbers, times and errors as text that is fit for a terminal, a page or a log."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy.exc import DBAPIError, OperationalError, StatementError

from sqla_queue.db.sqlstate import reason_of, sqlstate
from sqla_queue.errors import QueueError
from sqla_queue.passwords import without_passwords

# Control characters, line separators, marks that reverse the text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MISSING_TABLE_OR_COLUMN = ("42P01", "42703")


def format_duration(duration: timedelta | float) -> str:
    """At most two units, as in `250ms`, `4.2s`, `5m 3s` or `2d 4h`."""
    seconds = abs(duration.total_seconds() if isinstance(duration, timedelta) else duration)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 10:
        return f"{seconds:.2g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = next(index for index, (amount, _) in enumerate(parts) if amount)
    return " ".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount)


def relative(moment: datetime, now: datetime) -> str:
    """As in `5m 3s ago` or `in 2h`."""
    seconds = (moment - now).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    length = format_duration(round(seconds))
    return f"in {length}" if seconds > 0 else f"{length} ago"


def format_count(number: int, is_estimate: bool = False) -> str:
    return f"~{compact(number)}" if is_estimate else f"{number:,}"


def compact(number: float) -> str:
    """Three digits or so, as in `950`, `12.3k` or `4.5M`."""
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def counted(number: int, noun: str, is_estimate: bool = False) -> str:
    return f"{format_count(number, is_estimate)} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[object], most: int = 10, *, total: int = 0) -> str:
    """As in `a, b and 3 more`. `total` is for names that are only a sample."""
    more = max(total, len(names)) - len(shown := names[:most])
    return ", ".join(map(str, shown)) + (f" and {more:,} more" if more else "")


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GB"


def printable(value: object, *, multiline: bool = False) -> str:
    """`value` as text, with control characters spelled out."""
    lines = str(value).expandtabs(4).split("\n") if multiline else [str(value)]
    return "\n".join(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], line) for line in lines)


def first_line(error: str) -> str:
    """The first line of a job's error, without passwords."""
    return without_passwords(error.partition("\n")[0])


def describe_error(error: BaseException) -> str:
    """The error on one line, with neither passwords nor a statement's parameters."""
    return without_passwords(" ".join(_words(error).split()))


def _words(error: BaseException) -> str:
    if isinstance(error, DBAPIError):
        reason = reason_of(error)
        if sqlstate(error) in _MISSING_TABLE_OR_COLUMN:
            return f"{reason}. Run the application's migrations, or create_all(), on this database"
        if isinstance(error, OperationalError) and error.statement is None:
            return f"Cannot connect to the database: {reason}"
        return f"The database answered: {reason}"
    if isinstance(error, StatementError) and error.orig:
        return _words(error.orig)
    if isinstance(error, QueueError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
