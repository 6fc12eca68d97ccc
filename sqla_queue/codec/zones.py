"""Time zones by name. JSON has only a time's offset, which says nothing of daylight saving."""

from datetime import datetime, time, tzinfo
from typing import Any
from zoneinfo import ZoneInfo


def name_of(zone: tzinfo | None) -> str | None:
    """The IANA name of a zone of zoneinfo, pytz or dateutil."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2] or None


def is_nameless(zone: tzinfo | None) -> bool:
    """Whether a zone has rules, but no name by which a worker could look them up."""
    return zone is not None and not name_of(zone) and zone.utcoffset(None) is None


def note_for(moment: datetime | time) -> dict[str, Any]:
    """What `restore()` needs to know beside the wall clock and the offset."""
    note: dict[str, Any] = {"fold": 1} if moment.fold else {}
    if name := name_of(moment.tzinfo):
        note["zone"] = name
    return note


def restore(moment: datetime | time, note: dict[str, Any]) -> datetime | time:
    zone = ZoneInfo(note["zone"]) if "zone" in note else moment.tzinfo
    restored = moment.replace(tzinfo=zone, fold=note.get("fold", 0))
    if (
        isinstance(moment, datetime)
        and moment.tzinfo
        and restored.utcoffset() != moment.utcoffset()
    ):
        # The zone's rules have changed since the call, or pytz gave no fold. The instant counts.
        return moment.astimezone(zone)
    return restored
