"""Waking workers with NOTIFY, sparingly.

A commit that notifies takes a server-wide lock, so a busy producer notifies only so often. A
worker that has just been woken polls quickly, and so finds the jobs that came in between.

If the table's schema is translated, the payload names it: `in acme`, or `cancel in acme`.
"""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from sqlalchemy import ColumnElement, Connection, Dialect, Text, TwoPhaseTransaction, func, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Mapper, Session, SessionTransaction
from sqlalchemy.sql.compiler import SQLCompiler

from sqla_queue.db.citus_commits import commit_as_one
from sqla_queue.db.expressions import AnySelect, constant, name_as_text
from sqla_queue.db.sessions import connection_for
from sqla_queue.internals.expressions import TableExpression
from sqla_queue.jobs.unserved import refuse_unserved
from sqla_queue.schema import columns_of
from sqla_queue.schema.columns import QueueColumns, per_model
from sqla_queue.schema.companions import suffixed

# The payloads of the notifications.
NEW_WORK = ""
CANCELLED = "cancel"

_PER_SECOND = 100
_BURST = 5
_ANNOUNCEMENTS = "sqla_queue.announcements"

# The rate is limited for each engine, schema and table. A dialect stands for its engine here.
_allowances: WeakKeyDictionary[Dialect, dict[object, "_Allowance"]] = WeakKeyDictionary()


class WakeUp(NamedTuple):
    hint: str
    schema: str | None

    @classmethod
    def of(cls, payload: str) -> Self:
        hint, _, schema = f" {payload}".partition(" in ")
        if schema.startswith('"'):
            schema = schema[1:-1].replace('""', '"')
        return cls(hint.strip(), schema or None)


def announce(session: Session, c: QueueColumns) -> None:
    """Tell workers of new work when the session commits."""
    announcement_of(session, connection_for(session, c), c).send()


def announce_on(connection: Connection, c: QueueColumns) -> None:
    Announcement(connection, c).send()


def announce_cancellation(connection: Connection, c: QueueColumns) -> None:
    if _can_notify(connection):
        connection.execute(_notification(c, CANCELLED))


class Announcement:
    """One transaction's NOTIFY of new work in one table. It is sent once at most."""

    def __init__(self, connection: Connection, c: QueueColumns) -> None:
        self.connection, self.columns = connection, c
        self.is_sent = False
        allowances = _allowances.setdefault(connection.dialect, {})
        key = (connection.schema_for_object(c.table), c.table.name)
        if key not in allowances:
            allowances[key] = _Allowance()
        self._allowance = allowances[key]

    def take(self) -> bool:
        """Whether to notify now. If so, the caller must add `sending()` to its next statement."""
        if self.is_sent or not self._allowance.take():
            return False
        self.is_sent = _can_notify(self.connection)
        return self.is_sent

    def send(self) -> None:
        if self.take():
            self.connection.execute(_notification(self.columns, NEW_WORK))


def announcement_of(session: Session, connection: Connection, c: QueueColumns) -> Announcement:
    """The announcement of the session's transaction. If unsent, it is tried again at commit."""
    announcements: dict[object, Announcement] = session.info.setdefault(_ANNOUNCEMENTS, {})
    # A sharded session has the same table on several connections.
    key = (c, connection, connection.schema_for_object(c.table))
    if key not in announcements:
        refuse_unserved(connection, c)
        announcements[key] = Announcement(connection, c)
    return announcements[key]


def has_announced(session: Session) -> bool:
    return _ANNOUNCEMENTS in session.info


@dataclass
class _Allowance:
    """A token bucket that limits NOTIFYs. Threads may race on it, at worst sending one more."""

    tokens: float = _BURST
    counted_at: float = field(default_factory=time.monotonic)

    def take(self) -> bool:
        now = time.monotonic()
        self.tokens = min(_BURST, self.tokens + (now - self.counted_at) * _PER_SECOND)
        self.counted_at = now
        allowed = self.tokens >= 1
        self.tokens -= allowed
        return allowed


def channel(c: QueueColumns) -> str:
    return suffixed(c.table.name, "sqla_queue")


def sending(c: QueueColumns, hint: str) -> ColumnElement[Any]:
    """The NOTIFY as a column, so that another statement can carry it and save a round trip."""
    return func.pg_notify(constant(channel(c)), _PAYLOADS[hint](c.table))


class _NewWork(TableExpression):
    """The payload, which follows `schema_translate_map` as the table's name does."""

    inherit_cache = True
    type = Text()  # type: ignore[assignment]
    hint = NEW_WORK


class _Cancelled(_NewWork):
    inherit_cache = True
    hint = CANCELLED


_PAYLOADS = {each.hint: each for each in (_NewWork, _Cancelled)}


@compiles(_NewWork)
def _payload(element: _NewWork, compiler: SQLCompiler, **_: Any) -> str:
    schema = compiler.preparer.schema_for_object(element.table)
    if not (schema and compiler.schema_translate_map):
        return f"'{element.hint}'"
    named = f"{element.hint} in {compiler.preparer.quote_schema(schema)}"
    return name_as_text(compiler, named.lstrip())


@per_model
def _notification(c: QueueColumns, hint: str) -> AnySelect:
    return select(sending(c, hint))


def _can_notify(connection: Connection) -> bool:
    """PostgreSQL cannot prepare a transaction that has notified."""
    return not isinstance(connection.get_transaction(), TwoPhaseTransaction)


def announce_added_job(mapper: Mapper[Any], connection: Connection, _: object) -> None:
    """Wake workers for a job that the application inserted with `session.add()`."""
    commit_as_one(connection)
    refuse_unserved(connection, c := columns_of(mapper.class_))
    announce_on(connection, c)


def announce_at_commit(session: Session) -> None:
    """Try once more to send the announcements that the rate limit held back.

    After a long transaction, workers may have stopped polling quickly and need waking again.
    """
    if _ANNOUNCEMENTS in session.info:
        for announcement in session.info[_ANNOUNCEMENTS].values():
            announcement.send()


def reset_at_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info.pop(_ANNOUNCEMENTS, None)
    elif transaction.nested and _ANNOUNCEMENTS in session.info:
        for announcement in session.info[_ANNOUNCEMENTS].values():
            # If the savepoint was rolled back, so was any NOTIFY that was sent within it.
            announcement.is_sent = False
