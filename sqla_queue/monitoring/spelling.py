"""Durations as people type them and like to read them."""

import re
from datetime import timedelta

from sqla_queue.durations import LONGEST
from sqla_queue.errors import ArgumentError

_SPELLINGS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w wk wks week weeks",
}
_UNITS = {name: seconds for seconds, names in _SPELLINGS.items() for name in names.split()}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s*(?:and\s+)?)")


def parse_duration(typed: str) -> float:
    """Seconds, from `30`, `30s`, `5m`, `1.5h`, `1h30m` or `7 days`."""
    text = typed.strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ArgumentError(f"{typed!r:.80} is not a duration such as 30s, 5m, 1.5h or '7 days'")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if seconds > LONGEST:
        raise ArgumentError(f"{typed!r:.80} is more than 100 years")
    return seconds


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
