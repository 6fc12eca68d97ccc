"""Holds what was enqueued until the session flushes, as the session holds what was added.

Everything in the buffer belongs to the innermost transaction: it is written before a SAVEPOINT
opens and before a commit, and dropped when a transaction ends in any other way.

A session with no changed objects skips its flush events. So while it has a buffer, it reports
unflushed work and its `flush()` ends by writing the buffer. Nothing is flushed early and nothing
is added to the session, so the application's listeners see what they would without a queue.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, Protocol

from sqlalchemy import Connection
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import InstanceState, Mapper, Session, SessionTransaction

from sqla_queue.db.sessions import connection_to_write, ready_to_write
from sqla_queue.errors import TransactionError
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs.shards import shard_for
from sqla_queue.schema.columns import JobColumns

_BUFFER = "sqla_queue.buffer"

Connect = Callable[[Mapper[Any] | None], Connection]


class Entry(Protocol):
    """Something to write. Neighbours with an equal `writer` are written in one call."""

    @property
    def writer(self) -> Callable[[Session, Connect, Sequence[Any]], None]: ...

    @property
    def ready_for(self) -> JobColumns | None:
        """The job table that it goes to, or `None` if only its own session's flush can write it."""

    @property
    def rows(self) -> Iterable[InstanceState[Any]]:
        """The instances that it is about."""


def add(session: Session, entry: Entry) -> None:
    transaction = session.get_nested_transaction() or session.get_transaction()
    if transaction is None:
        if not session.autobegin:
            raise TransactionError("This session has autobegin=False: call session.begin() first")
        session.begin()
    elif not transaction.is_active:
        raise TransactionError(
            "The session's transaction is over, so this would be lost. After an error, call "
            "session.rollback() first; in a listener, use before_commit rather than after_commit"
        )
    if _BUFFER not in session.info:
        session.info[_BUFFER] = _Buffer(session)
    session.info[_BUFFER].entries.append(entry)


def entries(session: Session) -> Sequence[Entry]:
    return session.info[_BUFFER].entries if _BUFFER in session.info else ()


def write(session: Session, connect: Connect, entries: list[Entry]) -> None:
    """Write the entries in order, and take each off the list once it is written."""
    while entries:
        writer, neighbours = next(groupby(entries, attrgetter("writer")))
        batch = list(neighbours)
        writer(session, connect, batch)
        del entries[: len(batch)]


def discard(session: Session) -> None:
    if buffer := session.info.pop(_BUFFER, None):
        buffer._restore()


class _Buffer:
    def __init__(self, session: Session) -> None:
        self.entries: list[Entry] = []
        self._session = session
        self._is_writing = False
        self._flush = session.flush
        overrides = {"flush": self._flush_and_write, internals.IS_CLEAN: lambda: False}
        self._restore = internals.override(session, overrides)

    def write(self, outer: SessionTransaction | None = None) -> None:
        # Getting a connection may run a listener whose query autoflushes, and so comes back here.
        if self._is_writing:
            return
        self._is_writing = True
        try:
            # If a write fails, the unwritten entries stay in the buffer. A later commit then fails
            # too, instead of silently losing them.
            session = self._session
            if isinstance(session, ShardedSession):
                _write_to_shards(session, outer, self.entries)
            else:
                connect = outer.connection if outer else partial(connection_to_write, session)
                write(session, connect, self.entries)
        finally:
            self._is_writing = False
        discard(session)

    def _flush_and_write(self, *args: Any, **kwargs: Any) -> None:
        self._flush(*args, **kwargs)
        _write(self._session)


def _write(session: Session, outer: SessionTransaction | None = None) -> None:
    if buffer := session.info.get(_BUFFER):
        buffer.write(outer)


def _write_to_shards(
    session: ShardedSession, outer: SessionTransaction | None, entries: list[Entry]
) -> None:
    def connect(shard: Any, _: object) -> Connection:
        if outer:
            return ready_to_write(outer.connection(None, shard_id=shard))
        return ready_to_write(session.connection(bind_arguments={"shard_id": shard}))

    placed = [(shard_for(session, entry), entry) for entry in entries]
    for shard, neighbours in groupby(placed, itemgetter(0)):
        batch = [entry for _, entry in neighbours]
        write(session, partial(connect, shard), batch.copy())
        del entries[: len(batch)]


def write_after_flush(session: Session, _: object) -> None:
    _write(session)


def write_before_savepoint(session: Session, transaction: SessionTransaction) -> None:
    # `begin_nested()` normally flushes first. If it could not, the entries belong to the outer
    # transaction, and are written now, before the SAVEPOINT is sent.
    if transaction.nested and transaction.parent is not None:
        _write(session, transaction.parent)


def discard_at_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None or transaction.nested:
        discard(session)
