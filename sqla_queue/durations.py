"""Durations, which callers give as a timedelta or as seconds."""

from datetime import timedelta

Duration = timedelta | float

# Far beyond real use, and far from where timestamps and timers overflow.
LONGEST = timedelta(days=36_500).total_seconds()


def to_seconds(duration: Duration, name: str, *, positive: bool = False) -> float:
    """Check the option called `name` and return it as seconds."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    else:
        raise TypeError(f"{name} must be a timedelta or a number of seconds, not {duration!r}")
    if not 0 <= seconds <= LONGEST or (positive and seconds == 0):
        least = "more than zero" if positive else "zero or more"
        raise ValueError(f"{name} must be {least}, and at most 100 years; got {duration!r}")
    return float(seconds)
