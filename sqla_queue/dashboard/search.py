"""A search as it stands in a URL. The same text lists jobs and names them for a bulk change."""

from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from sqla_queue.dashboard.job_details import has_password
from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring.job_changes import offered_changes
from sqla_queue.passwords import is_secret
from sqla_queue.queries import filters
from sqla_queue.queries.filters import TEXT_FIELDS, JobFilter, Search
from sqla_queue.queries.mentions import is_json
from sqla_queue.schema.columns import QueueColumns


class UrlSearch(Search):
    @classmethod
    def exact(cls, query: QueryParams) -> Self:
        """Read a search that one of our pages wrote.

        Ignoring a field would apply a bulk change to more jobs than were meant, so anything unknown
        is an error.
        """
        names, values = query.getlist("column"), query.getlist("value")
        if unknown := set(query) - {*TEXT_FIELDS, "column", "value"}:
            raise ArgumentError(f"A search has no field {min(unknown)!r:.80}")
        if len(names) != len(values):
            raise ArgumentError("Each column of a search needs one value")
        given = {name: query[name] for name in TEXT_FIELDS if name in query}
        if "status" in given:
            given["status"] = filters.state_of(given["status"])
        return cls(**given, columns=tuple(zip(names, values, strict=True)))

    @classmethod
    def typed(cls, query: QueryParams) -> Self:
        """Read a search from the form. Blank fields and surrounding spaces do not count."""
        given = {name: text for name in TEXT_FIELDS if (text := query.get(name, "").strip())}
        if "error_pattern" in query:
            given["error_pattern"] = query["error_pattern"]
        pairs = zip(query.getlist("column"), query.getlist("value"), strict=False)
        columns = tuple((name, value.strip()) for name, value in pairs if value.strip())
        return replace(cls.exact(QueryParams(given)), columns=columns)

    def parameters(self, **changed: Any) -> dict[str, Any]:
        """The search as keyword arguments for `Visit.url()`, with `changed` in place of its own."""
        named = {name: getattr(self, name) for name in TEXT_FIELDS}
        named["column"] = [name for name, _ in self.columns]
        named["value"] = [value for _, value in self.columns]
        return {name: value for name, value in (named | changed).items() if value not in (None, [])}

    @property
    def query(self) -> str:
        return urlencode(self.parameters(), doseq=True)

    @property
    def changes(self) -> list[str]:
        """The verbs of the changes that can apply to jobs of this status."""
        return offered_changes(self.status)

    def filter(self, c: QueueColumns) -> JobFilter:
        wanted = super().filter(c)
        # A search for what the pages hide would let a visitor test guesses at it.
        for name, value in (wanted["columns"] or {}).items():
            if _may_hold_secrets(c, name):
                raise ArgumentError(f"{name} may hold secrets, so it cannot be searched")
            if value and has_password(value):
                raise ArgumentError("Passwords are hidden, so they cannot be searched for")
        return wanted


def column_names(c: QueueColumns) -> list[str]:
    """The columns to offer: the application's own, then the most telling of the queue's."""
    ours = [c.claimed_by, c.priority, c.attempts]
    ours += [c.table.c[key] for key in ("serial_key", "unique_key") if key in c.table.c]
    names = dict.fromkeys([*filters.own_columns(c), *(column.name for column in ours)])
    return [name for name in names if not _may_hold_secrets(c, name)]


def _may_hold_secrets(c: QueueColumns, name: str) -> bool:
    return is_secret(name) or is_json(filters.column_named(c, name).type)
