"""Undoing what a handler has set on its connection, before its transaction commits.

Otherwise a `SET` would reach the next job, and a `SET LOCAL search_path` would hide the job's own
table from its completion. It happens inside the transaction, so it also works behind a pooler.

`RESET ALL` is sure to catch everything. But it would also drop what the application's connect
listeners have set, and PostgreSQL cannot list custom settings so that they could be put back. On
such connections, and behind a pooler, the settings that the handler's statements name are restored.
"""

import re
from collections.abc import Mapping
from typing import Any

from sqlalchemy.pool import PoolProxiedConnection

from sqla_queue.connections import tracking
from sqla_queue.db import backends
from sqla_queue.db.expressions import constant

_RESET = "sqla_queue.reset"

_SET = re.compile(
    r"""(?:^|;|\bBEGIN\b) (?:\s|--.*\n|/\*.*?\*/)*+
        (?:RE)?SET\s+ (?P<local>LOCAL\s+)? (?:SESSION\s+)? "?(?P<name>[\w.]+)
    |\bset_config\s*\(\s* (?:'(?P<called>[\w.]+)')? (?P<for_now>[^()]*,\s*true\s*\))?""",
    re.IGNORECASE | re.VERBOSE,
)
_SPELLED_OTHERWISE = {
    "time": ["timezone"],
    "schema": ["search_path"],
    "names": ["client_encoding"],
    "authorization": ["session_authorization"],
    "characteristics": [
        f"default_transaction_{n}" for n in ("isolation", "read_only", "deferrable")
    ],
    **{
        word: []
        for word in ("transaction", "constraints", "transaction_read_only", "transaction_isolation")
    },
}
_NEEDED_TO_COMPLETE = ("session_authorization", "role", "search_path")
_SETTING_NAME = re.compile(r"[A-Za-z_][\w.]{0,126}", re.ASCII)
_OUTLASTS_A_RESET = re.compile(
    r"\bpg_(?:try_)?advisory_lock|^\s*(?:LISTEN|PREPARE|CREATE\s+TEMP(?!.*\bON\s+COMMIT\s+DROP))",
    re.IGNORECASE | re.DOTALL,
)


def prepare(raw: PoolProxiedConnection, *, is_set_up_by_application: bool) -> None:
    """Once for each connection of a handlers' pool, before its first transaction."""
    if _RESET in raw.info:
        return
    reset = None
    if not tracking.is_pooled(raw):
        # These let the server and other workers end its transaction if this process is cut off.
        ours = {**tracking.KEEPALIVES, "application_name": tracking.application_name()}
        rows = ", ".join(f"('{name}', '{value}')" for name, value in ours.items())
        _query(
            raw,
            f"SELECT set_config(name, value, false) FROM (VALUES {rows}) AS ours (name, value) "
            "JOIN pg_catalog.pg_settings USING (name) WHERE source = 'default'",
        )
        _query(raw, backends.naming(tracking.application_name()))
        if not is_set_up_by_application:
            query = "SELECT name, setting FROM pg_catalog.pg_settings WHERE source = 'session'"
            made = dict(_query(raw, query))
            kept = {name: made[name] for name in made if not name.startswith("transaction_")}
            reset = "; ".join(["RESET ALL", "RESET ROLE", _setting(kept)])
        raw.commit()
    raw.info[_RESET] = reset


class ConnectionState:
    """Follows one transaction. `is_borrowed` if it is a savepoint in that of a test."""

    def __init__(self, raw: PoolProxiedConnection, *, is_borrowed: bool) -> None:
        self._raw = raw
        self._is_borrowed = is_borrowed
        self._reset: str | None = None if is_borrowed else raw.info.get(_RESET)
        self._before: dict[str, str | None] = {}
        self.has_settings = False
        self.is_spoiled = False
        """The connection must be closed, as it may hold what no RESET undoes, such as a lock."""

    def note(self, statement: str, parameters: Any) -> None:
        """Call it before each statement."""
        self.is_spoiled |= _OUTLASTS_A_RESET.search(statement) is not None
        names: list[str] = []
        for found in _SET.finditer(statement):
            name = (found["name"] or found["called"] or "").lower()
            named = _SPELLED_OTHERWISE.get(name, [name]) if name else _names_in(parameters)
            self.has_settings |= bool(named)
            if "synchronous_commit" in named:  # the COMMIT itself has to see this one
                self._reset = None
            is_lasting = self._is_borrowed or not (found["local"] or found["for_now"])
            names += [each for each in named if is_lasting or each in _NEEDED_TO_COMPLETE]
        if names := [name for name in names if name not in self._before]:
            reads = ", ".join(f"current_setting('{name}', true)" for name in names)
            for name, value in zip(names, _query(self._raw, f"SELECT {reads}")[0], strict=True):
                # NULL means no such setting, but a custom one (with a dot) exists once it is set.
                if value is not None or "." in name:
                    self._before[name] = value

    def note_raw_use(self) -> None:
        """Statements on the driver's own connection are not seen."""
        self.is_spoiled |= self._reset is None

    def keep_queue_in_sight(self) -> None:
        """Let a handler that has changed its search path still enqueue."""
        if path := self._before.get("search_path"):
            both = f"concat_ws(', ', nullif(current_setting('search_path'), ''), {constant(path)})"
            _query(self._raw, f"SELECT set_config('search_path', {both}, true)")

    def undoing(self, plans: str) -> list[str]:
        """The statements that restore the connection, and make the `plans` of the completion."""
        # The original user comes first, since it may be the only one allowed to set the others.
        order = sorted(
            self._before, key=lambda name: (name != "session_authorization", name != "role")
        )
        undo = [_restoring(name, self._before[name]) for name in order]
        if self._is_borrowed:
            return undo
        undo += [self._reset] if self._reset else []
        # Deferred triggers fire first, while they still see the handler's settings.
        return ["SET CONSTRAINTS ALL IMMEDIATE", *undo, plans] if undo else [plans]


def _names_in(parameters: Any) -> list[str]:
    values = parameters.values() if isinstance(parameters, Mapping) else parameters or ()
    return [v.lower() for v in values if isinstance(v, str) and _SETTING_NAME.fullmatch(v)]


def _setting(values: Mapping[str, str]) -> str:
    calls = (f"set_config('{name}', {constant(value)}, false)" for name, value in values.items())
    return f"SELECT WHERE concat({', '.join(['NULL', *calls])}) IS NULL"


def _restoring(name: str, value: str | None) -> str:
    """SQL that puts a setting back if it has changed.

    Text that merely looked like a SET may name a setting that nobody is allowed to set.
    """
    before = constant(value or "")
    has_changed = f"current_setting('{name}', true) <> {before}"
    return f"SELECT set_config('{name}', {before}, false) WHERE {has_changed}"


def _query(raw: PoolProxiedConnection, query: str) -> Any:
    cursor = raw.cursor()
    cursor.execute(query)
    rows = cursor.fetchall()
    cursor.close()
    return rows
