"""The message that a page shows after a change.

Anybody can craft a URL, so the URL carries only a verb and a count, never the message's text.
"""

from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.states import JOB_CHANGES

_QUEUE_CHANGES = {"pause": "Paused. Jobs that are running carry on.", "resume": "Resumed."}
_JOB_CHANGES = {each.verb: each for each in JOB_CHANGES}


@dataclass(frozen=True)
class Notice:
    tone: str
    text: str


def query(change: str, count: int) -> str:
    return urlencode({"did": change, "count": count})


def read(query: QueryParams) -> Notice | None:
    verb, count = query.get("did", ""), query.get("count", "")[:20]
    if verb in _QUEUE_CHANGES:
        return Notice("green", _QUEUE_CHANGES[verb])
    if verb not in _JOB_CHANGES or not count.isdecimal():
        return None
    change = _JOB_CHANGES[verb]
    if int(count) == 0:
        return Notice("amber", f"Nothing was {change.past}. Only {change.applies_to} can be.")
    return Notice("green", f"{change.past.capitalize()} {counted(int(count), 'job')}.")
