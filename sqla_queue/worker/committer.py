"""The service that loads rows and commits changes for all the jobs that are waiting for it.

It never waits for more jobs: those that come while it is busy make up its next transaction.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import MappingProxyType
from typing import TypeVar
from weakref import WeakKeyDictionary

from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.retrying import is_transient
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.settings import FRESH_PLANS, configure
from sqla_queue.db.sqlstate import (
    NOT_SUPPORTED,
    QUERY_CANCELED,
    is_about_locks,
    is_refusal,
    sqlstate,
)
from sqla_queue.handling import own_columns, shared_loads, shared_writes
from sqla_queue.handling.sharing import NO_CHANGES, Commit, Load, Read, Sharing, answer
from sqla_queue.jobs import steps
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.service import Service, logger

R = TypeVar("R", Load, Commit, Read)

_SLOW_COMMIT, _SLOW_WRITE, _SLOW_TIMES = 0.04, 0.002, 3


class Committer(Service):
    name = "committer"
    # A job that has to wait for a lock does so in its own transaction, where it delays no other.
    connection_settings = MappingProxyType({"lock_timeout": "10ms", "statement_timeout": "1s"})

    def __init__(self, c: QueueColumns, engine: Engine) -> None:
        super().__init__([engine])
        self._columns = c
        self._database = self.databases[engine]
        self._look_at = 0.0
        self._slow_in_a_row = 0
        self.serving = 0
        """The number of jobs in its present step."""
        self.sharing = Sharing(c, engine, self.wake)
        self._tenants: WeakKeyDictionary[Sharing, ServiceConnection] = WeakKeyDictionary()
        self._asking: deque[Sharing] = deque()

    def sharing_for(
        self, engine: Engine, reach: Callable[[ServiceConnection], ServiceConnection]
    ) -> Sharing:
        """Where one tenant's jobs leave their requests. A transaction serves only one tenant."""

        def on_request() -> None:
            self._asking.append(sharing)
            self.wake()

        sharing = Sharing(self._columns, engine, on_request)
        self._tenants[sharing] = reach(self._database)
        return sharing

    def prepare(self) -> None:
        self.ended.add_done_callback(lambda _: self._decline_all())

    def _decline_all(self) -> None:
        for sharing in (self.sharing, *self._tenants):
            answer(sharing.take(is_last=True))

    def step(self) -> float:
        self._serve_jobs_of(self.sharing, self._database)
        if self._asking:
            for sharing in dict.fromkeys(self._asking.popleft() for _ in range(len(self._asking))):
                self._serve_jobs_of(sharing, self._tenants[sharing])
        if time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + 1.0
            for each in self._tenants.keyrefs():
                if tenant := each():
                    tenant.look_at_engine()
            self.sharing.look_at_engine()
        return 1.0

    def _serve_jobs_of(self, sharing: Sharing, database: ServiceConnection) -> None:
        requests, c = sharing.take(), self._columns
        self.serving = sum(len(r.wanted) if isinstance(r, Load) else 1 for r in requests)
        if loads := [each for each in requests if isinstance(each, Load)]:
            _serve_all(sharing, partial(_load, database), loads)
        if reads := [each for each in requests if isinstance(each, Read)]:
            _serve_all(sharing, partial(_read, database, c), reads)
        commits = [each for each in requests if isinstance(each, Commit)]
        if commits and all(each.changes is NO_CHANGES for each in commits):
            _serve_all(sharing, partial(_store_steps, database, c), commits)
            commits = []
        while commits:
            together, commits = _one_for_each_row(commits)
            _serve_all(sharing, partial(self._commit, sharing, database), together)
        self.serving = 0

    def _commit(self, sharing: Sharing, database: ServiceConnection, commits: list[Commit]) -> None:
        with _noting_outcome() as committing, database.transaction() as connection:
            failed = shared_writes.check(connection, [each.changes for each in commits])
            if not (passed := [each for each in commits if each.changes not in failed]):
                return
            changes = [each.changes for each in passed]
            jobs = [job for each in passed for job in each.jobs]
            entries = [each.step for each in passed if each.step]
            began = time.monotonic()
            shared_writes.write(connection, self._columns, changes, jobs, entries)
            if self._keeps_being_slow(passed, time.monotonic() - began):
                sharing.avoid(passed)
            committing += passed

    def _keeps_being_slow(self, commits: list[Commit], seconds: float) -> bool:
        """Writes that are slow, as with a heavy trigger, are better off side by side."""
        writes = sum(len(each.changes.writes) for each in commits)
        is_slow = seconds > _SLOW_COMMIT + writes * _SLOW_WRITE
        self._slow_in_a_row = self._slow_in_a_row + 1 if is_slow else 0
        return self._slow_in_a_row >= _SLOW_TIMES


def _serve_all(sharing: Sharing, serve: Callable[[list[R]], None], requests: list[R]) -> None:
    """The requests that cause an error are declined, and in an outage all that are left."""

    def attempt(some: list[R]) -> None:
        try:
            serve(some)
        except Exception as error:
            logger.debug("%d jobs could not share a transaction", len(some), exc_info=error)
            if sqlstate(error) == QUERY_CANCELED or (len(some) == 1 and _is_unfit(error)):
                sharing.avoid(some)
            raise
        answer(some)

    with suppress(Exception):
        narrow(requests, attempt, _is_no_outage)
    answer(requests)


def _load(database: ServiceConnection, loads: list[Load]) -> None:
    with database.statement() as connection:
        wanted = [rows for each in loads for rows in each.wanted]
        found = iter(shared_loads.fetch(connection, wanted))
    for each in loads:
        each.found = [next(found) for _ in each.wanted]


def _read(database: ServiceConnection, c: QueueColumns, reads: list[Read]) -> None:
    try:
        with database.transaction() as connection:
            configure(connection, FRESH_PLANS.settings, local=True)
            own_columns.read(connection, c, [each.job for each in reads])
    except Exception as error:
        if len(reads) == 1 and not is_transient(error):
            reads[0].error = error
        raise
    for each in reads:
        each.is_served = True


def _store_steps(database: ServiceConnection, c: QueueColumns, commits: list[Commit]) -> None:
    """Steps that have written nothing take one statement, and need no BEGIN or COMMIT."""
    assert c.as_jobs
    with _noting_outcome() as committing, database.statement() as connection:
        committing += commits
        written = steps.write(connection, c.as_jobs, [each.step for each in commits if each.step])
        committing[:] = [commits[index] for index in written]


@contextmanager
def _noting_outcome() -> Iterator[list[Commit]]:
    """The block lists requests just before it sends what commits them. They learn how that went."""
    committing: list[Commit] = []
    try:
        yield committing
    except Exception as error:
        if not committing or _is_answer(error):
            raise
        for each in committing:
            each.lost_reply = error
    else:
        for each in committing:
            each.is_committed = True


def _is_unfit(error: Exception) -> bool:
    """Is it a statement that these tables or this role will never take?

    Citus, for one, doesn't lock rows of several shards in one statement.
    """
    return (sqlstate(error) or "").startswith(("42", NOT_SUPPORTED)) and not is_refusal(error)


def _is_answer(error: Exception) -> bool:
    """Did the server send this error, so that nothing is known to have committed?"""
    is_connected = isinstance(error, DBAPIError) and not error.connection_invalidated
    return is_connected and bool(sqlstate(error))


def _is_no_outage(error: Exception) -> bool:
    return is_refusal(error) or is_about_locks(error) or not is_transient(error)


def _one_for_each_row(commits: list[Commit]) -> tuple[list[Commit], list[Commit]]:
    """Those that can go together, and those that have to see what the others wrote."""
    together, later, taken = list[Commit](), list[Commit](), set[object]()
    for each in commits:
        rows = shared_writes.rows_of(each.changes)
        (together if taken.isdisjoint(rows) else later).append(each)
        taken |= rows
    return together, later
