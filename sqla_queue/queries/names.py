"""Finding the place where errors that are otherwise alike have a name, such as a customer's.

Nothing about a bare word says whether it is a name or a cause. It is taken for a name when one
wording has many different words in that place, and none of them accounts for most of its jobs.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

MOST_CAUSES = 10
"""A place with more values than this holds no cause."""

# Python and PostgreSQL must read these alike, in any locale. Whatever is not ASCII is a letter.
_OTHER = r"[^\u0001-\u007f]"
_SMALL = f"(?:[a-z]|{_OTHER})"
_PROPER = f"(?:[A-Z]|{_OTHER}){_SMALL}*(?:['-][A-Z]?{_SMALL}+)*"
PLACEHOLDERS = {
    "###": f"{_PROPER}(?: {_PROPER}){{0,4}}",
    "####": f"[a-z]{_SMALL}*(?:[.-]{_SMALL}+)*",
}
"""What stands for `Ann Smith`, and for `ann` or `acme-corp`, and what each of them matches."""

_NAMES = {
    mark: re.compile(rf"(?<=[ (=/])(?=({name})(?![\w\n]))") for mark, name in PLACEHOLDERS.items()
}
_WORDS = re.compile(r" \S*\w")
"""All but the first, which names the exception."""
_COMPARED, _MOST_TRIES, _FEWEST_WORDS = 300, 30, 2


class _Place(NamedTuple):
    before: str
    placeholder: str
    after: str

    def name_in(self, wording: str) -> str | None:
        if not (wording.startswith(self.before) and wording.endswith(self.after)):
            return None
        name = wording[len(self.before) : len(wording) - len(self.after)]
        return name if re.fullmatch(PLACEHOLDERS[self.placeholder], name) else None


def without_names(jobs: Mapping[str, int]) -> dict[str, str]:
    """Given the jobs of each wording, return those that hold a name, with a placeholder for it.

    A wording is an outline with a line break for each field.
    """
    replaced: dict[str, str] = {}
    tried: set[_Place] = set()
    for _ in range(_MOST_TRIES):
        left = [wording for wording in jobs if wording not in replaced]
        if not (place := _likeliest(left[:: len(left) // _COMPARED + 1], tried)):
            break
        tried.add(place)
        alike = {wording: count for wording, count in jobs.items() if place.name_in(wording)}
        # A wording that fits two places would be counted in one group, and retried with both.
        if replaced.keys().isdisjoint(alike) and 2 * max(alike.values()) <= sum(alike.values()):
            replaced |= dict.fromkeys(alike, "".join(place))
    return replaced


def _likeliest(wordings: list[str], tried: set[_Place]) -> _Place | None:
    tally = Counter(place for wording in wordings for place in _places_in(wording))
    likely = {place: n for place, n in tally.items() if n > MOST_CAUSES and place not in tried}
    # `Customer ### left` is chosen before `### left`, which would take in `Vendor Acme left` too.
    least = max(likely.values(), default=0) / 3
    common = (place for place, n in likely.items() if n >= least)
    return max(common, key=lambda place: (len(place.before + place.after), place), default=None)


def _places_in(wording: str) -> Iterator[_Place]:
    words = len(_WORDS.findall(wording))
    for placeholder, names in _NAMES.items():
        for name in names.finditer(wording):
            # Too little would be left of `Abort: Payment failed` to tell its cause.
            if words - len(name[1].split()) >= _FEWEST_WORDS:
                yield _Place(wording[: name.start()], placeholder, wording[name.end(1) :])
