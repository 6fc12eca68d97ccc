"""Guarding a connection of `ctx.session`, so that nothing commits it but the job's own end."""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any, NoReturn, Protocol

from sqlalchemy import (
    Connection,
    Engine,
    Table,
    case,
    column,
    event,
    exists,
    func,
    select,
    table,
    text,
)
from sqlalchemy.pool import PoolProxiedConnection

from sqla_queue.connections import drivers, tracking
from sqla_queue.db.citus import hold_in_place, is_citus
from sqla_queue.db.expressions import AnySelect, Condition, TableOid
from sqla_queue.db.settings import KEPT_PLANS, setting_locally
from sqla_queue.db.transactions import has_snapshot, is_autocommit
from sqla_queue.handling.connection_state import ConnectionState

REFUSAL = "A handler cannot commit the connection of ctx.session"
"""Begins the server's error for a COMMIT on the driver's own connection."""

_NOT_SQL = re.compile(r"--.*|/\*(?s:.*?)\*/|'[^']*'|\"[^\"]*\"|(\$\w*\$)(?s:.*?)\1")
_COMMIT = re.compile(r"(?:^|;)\s*(?:COMMIT|END|PREPARE\s+TRANSACTION)\b", re.IGNORECASE)
_READ_ONLY = re.compile(
    r"\bSET\s+(?:TRANSACTION\b[^;]*\bREAD\s+ONLY|(?:LOCAL\s+)?transaction_read_only)", re.IGNORECASE
)
_WRITE = re.compile(
    r"(?:^|[;()])\s*(?:INSERT|UPDATE|DELETE|MERGE|TRUNCATE|CALL|DO|COPY\b[^;]*\bFROM\s+STDIN)\b",
    re.IGNORECASE,
)
_IS_WRITE_LOCK = text(
    "pid = pg_backend_pid() AND mode = 'RowExclusiveLock' "
    "AND (SELECT relkind FROM pg_class WHERE oid = relation) = 'r'"
)
_OF_INTEREST = re.compile("commit|end|set|prepare|listen|temp|advisory")
_numbers = count()


class Owner(Protocol):
    def refuse_commit(self) -> NoReturn: ...
    def note_use(self) -> None: ...


class GuardedConnection(Connection):
    """The class of a connection for as long as it is guarded."""

    guard: "Guard"

    def commit(self) -> None:
        self.guard.owner.refuse_commit()

    def close(self) -> None:
        if self.guard.state.is_spoiled and not self.guard.is_borrowed and not self.closed:
            self.invalidate()
        super().close()

    @property
    def connection(self) -> PoolProxiedConnection:
        raw = super().connection
        self.guard.may_hide_writes = True
        self.guard.have_server_refuse_commit()
        return raw

    @property
    def info(self) -> dict[Any, Any]:
        return super().connection.info


class Guard:
    def __init__(self, owner: Owner, connection: Connection, *, is_borrowed: bool) -> None:
        self.owner = owner
        self.connection = connection
        self.raw = connection.connection
        self.is_borrowed = is_borrowed
        self.is_postgresql = connection.dialect.name == "postgresql"
        self.state = ConnectionState(self.raw, is_borrowed=is_borrowed)
        self.is_read_only = bool(connection.get_execution_options().get("postgresql_readonly"))
        """Read-only from its start, so it can neither hold writes nor complete a job."""
        level = connection.get_execution_options().get("isolation_level")
        self.has_snapshot = has_snapshot(level or connection.default_isolation_level)
        self.is_autocommit = is_autocommit(connection)
        self.has_written = False
        """The text of one of the transaction's statements shows a write."""
        self.may_hide_writes = False
        """It has run SQL that may have written without showing it, such as a function's call."""
        self._held_in_place: frozenset[Table] = frozenset()
        self.backend_name: str | None = None
        self._ending: list[str] = []
        self.is_lifted = False
        self._has_cursor = not self.is_postgresql
        self._class = type(connection)
        self._is_listening = not event.contains(connection.engine, "commit", _on_commit)
        if self._is_listening:
            listen(connection)
        connection.__class__ = GuardedConnection
        vars(connection)["guard"] = self

    def name_backend(self) -> None:
        """Behind a pooler, nothing else tells which of the server's processes is this job's."""
        self.backend_name = f"{tracking.application_name()} {next(_numbers)}"
        with suppress(self.connection.dialect.loaded_dbapi.Error):  # the next statement fails too
            self.raw.cursor().execute(f"SET LOCAL application_name = '{self.backend_name}'")

    def have_server_refuse_commit(self) -> None:
        """The driver's own connection is out of sight. But a COMMIT fails if a cursor fails that
        is held past it, because the COMMIT has to run that cursor to its end."""
        if self._has_cursor or self.is_lifted:
            return
        self.state.note_raw_use()
        name = f"sqla_queue_guard_{next(_numbers)}"
        # If DECLARE fails, the transaction has failed too. It cannot commit, so it needs no guard.
        with suppress(self.connection.dialect.loaded_dbapi.Error):
            failing = f"SELECT current_setting('{REFUSAL}: see commits=True')"
            self.raw.cursor().execute(f"DECLARE {name} CURSOR WITH HOLD FOR {failing}")
            if self.connection.get_nested_transaction() is None:
                # If it is gone by then, so are the handler's writes, and closing it fails the job.
                self._has_cursor = True
                self._ending.append(f"CLOSE {name}")
            self._ending.append("CLOSE ALL")

    def make_ready_to_commit(self) -> None:
        """Lift the guard, and undo the handler's settings."""
        self.is_lifted = True
        plans = setting_locally(self.connection, KEPT_PLANS)
        if self.is_postgresql and (script := [*self._ending, *self.state.undoing(plans)]):
            drivers.run_script(self.connection, self.raw.dbapi_connection, "; ".join(script))

    def remove(self) -> None:
        self.connection.__class__ = self._class
        del vars(self.connection)["guard"]
        if self._is_listening:
            for name, listener in _LISTENERS.items():
                event.remove(self.connection, name, listener)

    def holds_writes(self) -> bool:
        """In a borrowed transaction the server cannot tell the handler's writes from others."""
        if (
            self.may_hide_writes
            and self.is_postgresql
            and not (self.has_written or self.is_borrowed)
        ):
            question = _holds_writes(is_citus(self.connection), self._held_in_place)
            self.has_written = bool(self.connection.scalar(question))
            self.may_hide_writes = False
        return self.has_written

    def hold_in_place(self, held: Table, *row: Condition) -> None:
        """On Citus this takes an UPDATE of no rows, which must not count as the handler's write."""
        had_written = self.has_written
        hold_in_place(self.connection, held, *row)
        self.has_written = had_written
        self._held_in_place |= {held}

    def before_statement(self, statement: str, parameters: Any) -> None:
        self.owner.note_use()
        self.may_hide_writes = True
        lowered = statement.lower()
        if lowered.startswith(("insert", "update", "delete")):
            self.has_written = True
        elif not (self.has_written or (lowered.startswith("select") and ";" not in lowered)):
            self.has_written = _WRITE.search(_NOT_SQL.sub(" ", statement)) is not None
        if lowered.startswith(("insert into", "update ")) and ";" not in lowered:
            return
        if not _OF_INTEREST.search(lowered):
            return
        if _COMMIT.search(_NOT_SQL.sub(" ", statement)):
            self.owner.refuse_commit()
        if not self.is_postgresql:
            return
        if _READ_ONLY.search(statement):
            self._allow_read_only(is_at_start="isolation" in lowered or "deferrable" in lowered)
        with suppress(self.connection.dialect.loaded_dbapi.Error):  # the statement will fail too
            self.state.note(statement, parameters)

    def _allow_read_only(self, *, is_at_start: bool) -> None:
        """A transaction cannot go back to read-write, except by releasing a savepoint."""
        if is_at_start:
            self.is_read_only = True
        elif self.is_borrowed or self.connection.get_nested_transaction() is None:
            name = f"sqla_queue_read_only_{next(_numbers)}"
            self.raw.cursor().execute(f"SAVEPOINT {name}")
            self._ending.insert(0, f"RELEASE {name}")


def listen(target: Engine | Connection) -> None:
    for name, listener in _LISTENERS.items():
        event.listen(target, name, listener, retval=listener is _before_statement)


def _before_statement(
    connection: Connection, _: object, statement: str, values: Any, *__: Any
) -> tuple[str, Any]:
    if isinstance(connection, GuardedConnection) and not connection.guard.is_lifted:
        connection.guard.before_statement(statement, values)
    return statement, values


def _on_commit(connection: Connection) -> None:
    """Reached through the `Transaction` object, which is of no use after this error."""
    if isinstance(connection, GuardedConnection) and not connection.guard.is_lifted:
        connection.guard.state.is_spoiled = True
        connection.guard.owner.refuse_commit()


def _on_rollback(connection: Connection) -> None:
    if isinstance(connection, GuardedConnection):
        connection.guard.is_lifted = True


_LISTENERS: dict[str, Any] = {
    "before_cursor_execute": _before_statement,
    "commit": _on_commit,
    "rollback": _on_rollback,
}


@lru_cache(maxsize=256)
def _holds_writes(on_citus: bool, held_in_place: frozenset[Table]) -> AnySelect:
    """A transaction id is no proof of a write, since FOR UPDATE and nextval() take one too.

    Only a write also takes a RowExclusiveLock on a table. On Citus, it takes no id on the
    coordinator.
    """
    others = (column("relation") != TableOid(each) for each in held_in_place)
    is_locked = exists().select_from(table("pg_locks")).where(_IS_WRITE_LOCK, *others)
    has_id = func.pg_current_xact_id_if_assigned().is_not(None)
    return select(is_locked if on_citus else case((has_id, is_locked)))
