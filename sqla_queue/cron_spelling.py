"""The spellings of cron expressions that other schedulers take, in the one that cronsim does."""

import re
from functools import lru_cache, partial

ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

_DAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE"),
    *("JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
_CYCLES = (range(60), range(60), range(24), range(1, 32), range(1, 13), range(7))
_RANGE = re.compile(r"([0-9]+)-([0-9]+)(?:/([1-9][0-9]*))?")


@lru_cache(maxsize=1024)
def standard(expression: str) -> str:
    """What is not understood is left as it is, for cronsim to refuse."""
    fields = expression.upper().split()
    if len(fields) not in (5, 6):
        return expression
    for index in (-3, -1):
        fields[index] = "*" if fields[index] == "?" else fields[index]
    fields[-2] = re.sub("[A-Z]{3,}", partial(_number, _MONTHS, 1), fields[-2])
    fields[-1] = re.sub("[A-Z]{3,}", partial(_number, _DAYS, 0), fields[-1])
    return " ".join(
        ",".join(_unwrapped(term, cycle) for term in field.split(","))
        for field, cycle in zip(fields, _CYCLES[-len(fields) :], strict=True)
    )


def _number(names: tuple[str, ...], first: int, word: re.Match[str]) -> str:
    numbers = (str(n) for n, name in enumerate(names, first) if name.startswith(word[0]))
    return next(numbers, word[0])


def _unwrapped(term: str, cycle: range) -> str:
    """A range that runs over the end of its cycle, such as hours `22-2`, as a list."""
    if not (found := _RANGE.fullmatch(term)):
        return term
    start, end, step = (int(each or 1) for each in found.groups())
    is_second_sunday = start == len(cycle) == len(_DAYS)  # Sunday is both 0 and 7
    if start <= end or end not in cycle or not (start in cycle or is_second_sunday):
        return term
    return ",".join(map(str, [*range(start, cycle.stop), *range(cycle.start, end + 1)][::step]))
