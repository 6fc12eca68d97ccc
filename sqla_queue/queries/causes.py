"""Telling an error's cause from its particulars, in two steps.

In SQL, `outline_of()` puts # in place of what is never a cause, such as ids, times and addresses.
That leaves *fields* that could be either: 404 may be a status or an order, and 'email' a missing
key or somebody's input. `patterns()` decides those by comparing the outlines with each other.

In place of a field that was not kept, a pattern has #, or ## if names stood there too. Names that
look like any other word are left to `names.py`. The patterns of one call never overlap, so
`has_pattern()` finds exactly the jobs that were counted under one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from sqlalchemy import ColumnElement, Text, case, false, func
from sqlalchemy.dialects.postgresql import ARRAY

from sqla_queue import passwords
from sqla_queue.db.expressions import Condition, constant
from sqla_queue.queries.masking import without_passwords
from sqla_queue.queries.names import MOST_CAUSES, PLACEHOLDERS, without_names

_ID, _ID_OR_NAME = "#", "##"
_LONGEST, _MOST_WORDS = 700, 40
_MOST_STATUSES, _MOST_CODES = 16, 40
"""A field with more numbers than this is no cause."""

_CODE_WORDS = "code|errno|error|http|status|sqlstate"
_LONG_CODE = rf"\m((?:{_CODE_WORDS})(?:\W{{1,3}}[0-9]{{2}}|_?))([0-9]{{2,3}})\M"
_WITH_DIGIT, _GOES_ON = r"\w*[0-9]\w*", r"(?:-\w+|[.,:+/][0-9]\w*)"
_IDS = [
    rf"(?:\w+-)+{_WITH_DIGIT}|{_WITH_DIGIT}{_GOES_ON}",  # a UUID, a time, an amount
    r"\w*(?:[0-9][[:alpha:]_]|[[:alpha:]_][0-9])\w*",  # letters and digits
    "[0-9]{4,}",  # shorter numbers are fields
]
# A group that captures would make this five times as slow.
_PARTICULAR = "|".join(
    [
        r"""\m\w+://[^\s'"]+""",  # a URL
        r"""(?<!\w)(?:/[\w.%~+-]+){2,}/?(?:\?[^\s'"]*)?""",  # a path
        r"[\w.+-]+@[\w.-]*\w",  # a mail address
        r"(?<=\[)[0-9]+(?:, [0-9]+)*(?=\])",  # a list of numbers
        r"#[0-9]+\M",
        "##+",  # which would pass for a placeholder
        # The first word is spared, since it names the exception.
        rf"(?<=\W)(?:{'|'.join(_IDS)}){_GOES_ON}*",
    ]
)

# Python and PostgreSQL must read these two alike.
_WORD = r"[A-Za-z0-9_#]*(?:[0-9_#]|[A-Za-z][A-Z])[A-Za-z0-9_#]*"
_QUOTED = r"""[^'"#0-9 ](?:[^'"#0-9]*[^'"#0-9 ])?"""
_FIELD = re.compile(rf"""((?<=['"]){_QUOTED}(?=['"])|(?<![A-Za-z0-9_#]){_WORD})""")

_ANNOUNCES_CODE = re.compile(rf"\b({_CODE_WORDS}|signal|exit\w*( with)?)\W*$", re.IGNORECASE)
_STATUSES = {
    str(code) for code in (*HTTPStatus, 450, 452, 499, *range(520, 555)) if int(code) >= 400
}
"""Those of HTTP, its proxies and SMTP that report an error."""


class _Outline(NamedTuple):
    text: str
    wording: str
    fields: list[str]
    jobs: int


def first_line_of(error: ColumnElement[str]) -> ColumnElement[str]:
    length = constant(_LONGEST)
    start = func.left(func.coalesce(error, constant("")), length)
    return func.split_part(start, constant("\n"), constant(1), type_=Text)


def outline_of(line: ColumnElement[str]) -> ColumnElement[str]:
    """A pattern is printed and travels in the dashboard's URLs, so passwords are masked too."""
    # A cut by length would fall elsewhere in each error, since their ids differ in length.
    words = func.string_to_array(without_passwords(line), constant(" "), type_=ARRAY(Text))
    start = func.array_to_string(words[constant(1) : constant(_MOST_WORDS)], constant(" "))
    # A code that looks like an id is broken in two for the next step, which therefore spares it.
    broken = func.regexp_replace(start, *map(constant, (_LONG_CODE, "\\1\n\\2", "gi")))
    outline = func.regexp_replace(broken, *map(constant, (_PARTICULAR, _ID, "g")))
    return func.replace(outline, constant("\n"), constant(""), type_=Text)


def has_pattern(error: ColumnElement[str], pattern: str) -> Condition:
    line = first_line_of(error)
    # Making an outline is slow, so only the errors that have the pattern's words get one.
    has_words = line.like("%".join(["", *re.findall("[A-Za-z]+", pattern), ""]))
    matches = outline_of(line).regexp_match(f"^{_regex_of(pattern)}$")
    return case((has_words, matches), else_=false())


def _regex_of(pattern: str) -> str:
    parts = _FIELD.split(pattern)
    pieces = [re.escape(part) for part in parts]
    for index in range(1, len(parts), 2):
        if parts[index] == _ID:
            pieces[index] = "(?:#|[0-9]+)"
        elif parts[index] == _ID_OR_NAME:
            is_quoted = parts[index - 1].endswith(("'", '"')) and parts[index + 1][:1] in ("'", '"')
            pieces[index] = f"(?:{_WORD}|{_QUOTED})" if is_quoted else _WORD
        elif parts[index] in PLACEHOLDERS:
            pieces[index] = PLACEHOLDERS[parts[index]]
    return "".join(pieces)


def patterns(jobs: Mapping[str, int]) -> Iterator[tuple[str, list[str]]]:
    """Given the number of jobs with each outline, yield each cause's pattern and outlines."""
    outlines, totals = [], Counter[str]()
    for text, count in jobs.items():
        parts = _FIELD.split(text)
        outlines.append(outline := _Outline(text, "\n".join(parts[::2]), parts[1::2], count))
        totals[outline.wording] += count
    nameless = without_names(totals)
    by_wording: defaultdict[str, list[_Outline]] = defaultdict(list)
    for each in outlines:
        by_wording[nameless.get(each.wording, each.wording)].append(each)
    for whole, alike in by_wording.items():
        start, *wording = whole.split("\n")
        groups = {start: alike}
        for index, after in enumerate(wording):
            groups = {
                before + value + after: members
                for before, group in groups.items()
                for value, members in _divided(group, index, before).items()
            }
        yield from ((pattern, [each.text for each in group]) for pattern, group in groups.items())


def _divided(alike: list[_Outline], index: int, before: str) -> dict[str, list[_Outline]]:
    """Divide outlines by one field, as far as its values are causes."""
    jobs: Counter[str] = Counter()
    for each in alike:
        jobs[each.fields[index]] += each.jobs
    numbers = {value for value in jobs if value.isascii() and value.isdigit()}
    kept = jobs.keys() - numbers - {_ID}
    if kept and not _names_are_causes(kept, jobs, before):
        return {_ID_OR_NAME: alike}
    if _ID not in jobs and _numbers_are_causes(numbers, before):
        kept |= numbers
    groups = defaultdict(list)
    for each in alike:
        groups[each.fields[index] if each.fields[index] in kept else _ID].append(each)
    return groups


def _names_are_causes(names: set[str], jobs: Counter[str], before: str) -> bool:
    if not {_ID_OR_NAME, *PLACEHOLDERS}.isdisjoint(names):  # ids that stand side by side
        return False
    if not before and all(name[0].isupper() for name in names):  # those of exceptions
        return True
    # Among ids, a name that never repeats is an id that happens to have no digit.
    return len(names) <= MOST_CAUSES and (_ID not in jobs or any(jobs[name] > 1 for name in names))


def _numbers_are_causes(numbers: set[str], before: str) -> bool:
    if _ANNOUNCES_CODE.search(before):
        return len(numbers) <= _MOST_CODES
    return len(numbers) <= _MOST_STATUSES and 2 * len(numbers & _STATUSES) > len(numbers)


def fixed_parts(pattern: str) -> list[str]:
    return re.split("#+", pattern)


def particulars(pattern: str, lines: Iterable[str]) -> list[list[str]]:
    """For each # of `pattern` at which these lines differ, what they have there."""
    fixed = fixed_parts(pattern)
    shown = (passwords.masked_start(line, _LONGEST - passwords.SPARE_LENGTH) for line in lines)
    columns = zip(*(_between(fixed, line) for line in shown), strict=False)
    return [values for each in columns if len(values := list(dict.fromkeys(each))) > 1]


def _between(fixed: Sequence[str], line: str) -> Iterator[str]:
    """The text of `line` between the `fixed` parts. A regular expression could take very long."""
    start = len(fixed[0])
    for part in fixed[1:]:
        # The start of a part is enough, and a line that was cut may have no more.
        end = line.find(part[:20], start + 1) if part else len(line)
        if end <= start:
            return
        yield line[start:end]
        start = end + len(part)
