"""Keeping a handler's sessions apart, though `drain()` has them all on the test's connection.

In a worker, a session of the handler's own has a connection of its own, so what it commits
outlasts the job's failure. On one connection each session is a savepoint, and rolling back to one
also undoes whatever the others have done since. So their writes are noted, and made again.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    Connection,
    CursorResult,
    Insert,
    ReleaseSavepointClause,
    RollbackToSavepointClause,
    SavepointClause,
    event,
)
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import ORMExecuteState, Session, SessionTransaction

from sqla_queue.handling.job_session import JobSession
from sqla_queue.internals.savepoints import make_innermost

_WRITE = re.compile(r"\b(?:INSERT|UPDATE|DELETE|MERGE|TRUNCATE|CALL|NOTIFY|pg_notify)\b", re.I)


@dataclass(eq=False)
class _Step:
    session: Session | None
    """`None` stands for the job."""
    statement: Any
    parameters: Any = None
    options: Any = None
    savepoint: str | None = None
    """Its name, if the statement made a savepoint that is still in use."""


@contextmanager
def sessions_kept_apart(connection: Connection, tests_session: Session) -> Iterator[None]:
    """For the run of one job."""
    journal = _Journal(connection)
    with ExitStack() as stack:
        for target, name, listener in journal.listeners():
            event.listen(target, name, listener, retval=name == "before_cursor_execute")
            stack.callback(event.remove, target, name, listener)
        # By default, a session makes a savepoint only if its connection is within one already.
        outer = None if connection.in_nested_transaction() else connection.begin_nested()
        try:
            yield
        finally:
            journal.end_open_sessions(but=tests_session)
            if outer and outer.is_active and connection.in_transaction():
                outer.commit()


class _Journal:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._steps: list[_Step] = []
        self._active: dict[int, Session | None] = {}
        """For each thread, the session that was last seen at work. Statements count as its."""
        self._is_replaying = self._skips_release = False

    def listeners(self) -> list[tuple[Any, str, Any]]:
        return [
            (Session, "after_transaction_create", self._note_session),
            (Session, "before_commit", self._note_session),
            (Session, "do_orm_execute", self._note_query),
            (Session, "after_begin", self._after_begin),
            (Session, "after_transaction_end", self._after_end),
            (self._connection, "release_savepoint", self._before_release),
            (self._connection, "rollback_savepoint", self._before_rollback),
            (self._connection, "before_cursor_execute", self._before_statement),
            (self._connection, "after_execute", self._after_statement),
        ]

    def end_open_sessions(self, *, but: Session) -> None:
        """One that stayed open, as a scoped session does, could later undo other jobs' work."""
        still_open = dict.fromkeys(step.session for step in self._steps if step.savepoint)
        for session in still_open:
            if session and session is not but and (transaction := session.get_transaction()):
                own = [step for step in self._steps if step.session is session]
                (transaction.close if own[-1].savepoint else transaction.rollback)()

    def _note_session(self, session: Session, *_: object) -> None:
        self._active[threading.get_ident()] = None if isinstance(session, JobSession) else session

    def _note_query(self, state: ORMExecuteState) -> None:
        self._note_session(state.session)

    def _after_begin(self, session: Session, _: object, connection: Connection) -> None:
        self._note_session(session)
        if connection is self._connection and self._steps and self._steps[-1].savepoint:
            self._steps[-1].session = self._active[threading.get_ident()]

    def _after_end(self, _: Session, transaction: SessionTransaction) -> None:
        if transaction.parent is None:
            self._active.pop(threading.get_ident(), None)

    def _before_rollback(self, connection: Connection, name: str, _: object) -> None:
        make_innermost(connection, name)

    def _before_release(self, connection: Connection, name: str, _: object) -> None:
        # RELEASE would also end the later savepoints, which other sessions still need.
        make_innermost(connection, name)
        self._skips_release = any(step.savepoint for step in self._steps[self._place(name) + 1 :])

    def _before_statement(self, _: object, __: object, sql: str, values: Any, *___: Any) -> Any:
        is_skipped, self._skips_release = self._skips_release, False
        return "SELECT" if is_skipped else sql, values

    def _after_statement(
        self, _: object, statement: Any, many: Any, one: Any, options: Any, result: Any
    ) -> None:
        session = self._active.get(threading.get_ident())
        if self._is_replaying:
            return
        if isinstance(statement, SavepointClause):
            self._steps.append(_Step(session, statement, savepoint=statement.ident))
        elif isinstance(statement, ReleaseSavepointClause):
            if (place := self._place(statement.ident)) >= 0:
                del self._steps[place]
        elif isinstance(statement, RollbackToSavepointClause):
            self._replay_after(self._place(statement.ident))
        elif isinstance(result, CursorResult) and _WRITE.search(result.context.statement):
            parameters = _with_new_keys(statement, many or [one], result)
            self._steps.append(_Step(session, statement, parameters, options))

    def _place(self, savepoint: str) -> int:
        """-1 for a savepoint that the test made before the job began."""
        return next((n for n, step in enumerate(self._steps) if step.savepoint == savepoint), -1)

    def _replay_after(self, place: int) -> None:
        if place < 0:
            return self._steps.clear()
        undone = self._steps[place].session
        others = [step for step in self._steps[place:] if step.session is not undone]
        self._steps[place:] = others
        self._is_replaying = True
        try:
            for step in others:
                options = step.options
                self._connection.execute(step.statement, step.parameters, execution_options=options)
        finally:
            self._is_replaying = False


def _with_new_keys(statement: Any, rows: list[Any], result: CursorResult[Any]) -> list[Any]:
    """An INSERT that is made again must give its rows the keys that others may refer to."""
    if not isinstance(statement, Insert) or statement.select is not None:
        return rows
    try:
        keys: Any = result.inserted_primary_key_rows
    except InvalidRequestError:  # it has a RETURNING of its own
        return rows
    columns = list(statement.table.primary_key)
    is_settable = not any(getattr(getattr(each, "identity", None), "always", 0) for each in columns)
    if not is_settable or len(keys) != len(rows) or any(None in key for key in keys):
        return rows
    names = [column.key for column in columns]
    return [row | dict(zip(names, key, strict=True)) for row, key in zip(rows, keys, strict=True)]
