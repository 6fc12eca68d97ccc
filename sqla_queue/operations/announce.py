"""Waking workers with NOTIFY, sparingly.

A commit that notifies takes a server-wide lock, so a busy producer notifies only so often. A
worker that has just been woken polls quickly, and so finds the jobs that came in between.
"""

import time
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, TwoPhaseTransaction, event
from sqlalchemy.orm import Mapper, Session, SessionTransaction

from sqla_queue.operations.sessions import connection_for
from sqla_queue.schema import JobMixin, columns_of
from sqla_queue.schema.columns import QueueColumns, per_model
from sqla_queue.schema.naming import suffixed
from sqla_queue.sql import enqueue as enqueue_sql
from sqla_queue.sql.typing import AnySelect

NEW_WORK = ""
CANCELLED = "cancel"

_PER_SECOND = 100
_BURST = 5
_ANNOUNCED = "sqla_queue.announced"


@dataclass
class _Allowance:
    """A token bucket. Threads may race on it, and at worst send one hint too many."""

    tokens: float = _BURST
    counted_at: float = field(default_factory=time.monotonic)

    def take(self) -> bool:
        now = time.monotonic()
        self.tokens = min(_BURST, self.tokens + (now - self.counted_at) * _PER_SECOND)
        self.counted_at = now
        allowed = self.tokens >= 1
        self.tokens -= allowed
        return allowed


# Each engine has a dialect of its own.
_allowances: WeakKeyDictionary[Dialect, dict[str, _Allowance]] = WeakKeyDictionary()


def channel(c: QueueColumns) -> str:
    return suffixed(c.table.name, "sqla_queue")


def announce(session: Session, c: QueueColumns) -> None:
    """Tell workers of new work when the session commits."""
    announced: dict[QueueColumns, bool] = session.info.setdefault(_ANNOUNCED, {})
    if not announced.get(c):
        announced[c] = announce_on(connection_for(session, c), c)


def has_announced(session: Session) -> bool:
    return _ANNOUNCED in session.info


def announce_on(connection: Connection, c: QueueColumns) -> bool:
    allowances = _allowances.setdefault(connection.dialect, {})
    if c.table.key not in allowances:
        allowances[c.table.key] = _Allowance()
    return allowances[c.table.key].take() and notify(connection, c, NEW_WORK)


def notify(connection: Connection, c: QueueColumns, hint: str) -> bool:
    if isinstance(connection.get_transaction(), TwoPhaseTransaction):
        return False  # PostgreSQL cannot prepare a transaction that has notified
    connection.execute(_statement(c, hint))
    return True


@per_model
def _statement(c: QueueColumns, hint: str) -> AnySelect:
    return enqueue_sql.notify(channel(c), hint)


@event.listens_for(JobMixin, "after_insert", propagate=True)
def _announce_added_job(mapper: Mapper[Any], connection: Connection, _: object) -> None:
    announce_on(connection, columns_of(mapper.class_))


@event.listens_for(Session, "before_commit")
def _try_again_at_commit(session: Session) -> None:
    """A hint that was held back early in a long transaction may be the only one by now."""
    for c in list(session.info.get(_ANNOUNCED, ())):
        announce(session, c)


@event.listens_for(Session, "after_transaction_end")
def _forget(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info.pop(_ANNOUNCED, None)
    elif transaction.nested and _ANNOUNCED in session.info:  # its rollback would unsend a hint
        session.info[_ANNOUNCED] = dict.fromkeys(session.info[_ANNOUNCED], False)
