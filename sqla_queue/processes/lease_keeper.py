"""The service that renews or frees a worker's leases when the worker's own process cannot."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection, select
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import Failure
from sqla_queue.connections.service_connection import STATEMENT_TIMEOUT, ServiceConnection
from sqla_queue.db.expressions import AnySelect, from_now, has_status
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.sqlstate import is_about_a_row
from sqla_queue.jobs import fencing, leases, presence, retry
from sqla_queue.jobs.backoff import DEFAULT_BACKOFF, delay_after
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.jobs.fencing import Claim, HeldClaim
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.refused_claims import as_claims
from sqla_queue.jobs.retry import HANDED_BACK, Requeue
from sqla_queue.processes import messages
from sqla_queue.processes.crashes import requeue_crashed
from sqla_queue.processes.watched_process import WatchedProcess
from sqla_queue.processes.watched_worker import pulse_interval
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.service import Service
from sqla_queue.worker.tenants.tenant import is_outage

_CLOSE_AFTER = 30.0


@dataclass
class _DeadWorker:
    name: str
    timed_out: list[messages.Began]
    crash: str | None
    lapses_at: float
    left: list[QueueDefinition]
    """The queues and tenants in which it may still hold jobs."""


class LeaseKeeper(Service):
    """Renews the leases of workers that run but are silent, as when a handler holds the GIL.

    It holds no connection until there is something to do.
    """

    name = "lease keeper"

    def __init__(
        self,
        definitions: Sequence[QueueDefinition],
        lease: float,
        processes: Callable[[], Sequence[WatchedProcess]],
    ) -> None:
        super().__init__([definition.binds.engine for definition in definitions])
        self._definitions = definitions
        self._lease = lease
        self._processes = processes
        self._renew_at = self._worked_at = 0.0
        self._dead_workers: deque[_DeadWorker] = deque()

    @property
    def is_settling(self) -> bool:
        return bool(self._dead_workers)

    def settle(
        self, process: WatchedProcess, timed_out: list[messages.Began], crash: str | None
    ) -> None:
        """Free a dead worker's jobs without waiting for their leases to run out.

        `crash` says how the process ended, and becomes the error of its jobs. It is `None` if the
        supervisor killed the worker. Then only the jobs in `timed_out` use up an attempt.
        """
        if process.hello:
            lapses_at = time.monotonic() + self._lease
            name, left = process.hello.name, self._served_by(process)
            self._dead_workers.append(_DeadWorker(name, timed_out, crash, lapses_at, left))
            self.wake()

    def step(self) -> float:
        now = time.monotonic()
        silent = [
            process for process in self._processes() if process.is_silent and process.is_running
        ]
        if silent or self._dead_workers:
            self._worked_at = now
        elif now > self._worked_at + _CLOSE_AFTER:
            for database in self.databases.values():
                database.close()
        if silent and now >= self._renew_at:
            for process in silent:
                self._renew(process)
            self._renew_at = now + min(self._lease / 6, presence.REPORT_EVERY)
        for dead in list(self._dead_workers):
            if self._settle(dead) or now > dead.lapses_at:
                self._dead_workers.remove(dead)
        return pulse_interval(self._lease)

    def _renew(self, process: WatchedProcess) -> None:
        assert process.hello
        name = process.hello.name
        for definition in self._served_by(process):
            c = definition.columns
            # `tokens` lacks the claims that were under way at the last pulse or came after it, so
            # recent claims are renewed too.
            within = time.monotonic() - process.heard_at + STATEMENT_TIMEOUT
            with self._reaching(definition) as database:
                with database.statement() as connection:
                    claims = _live_claims(connection, c, name, process.tokens, within)
                # The worker reports a renewal that is refused, once it is back.
                narrow(claims, partial(self._renew_claims, database, c), is_about_a_row)
                with database.statement() as connection:
                    presence.vouch_for(connection, c, name)

    def _served_by(self, process: WatchedProcess) -> list[QueueDefinition]:
        plain = [each for each in self._definitions if not each.tenancy]
        return plain + [
            each.in_schema(schema)
            for each in self._definitions
            if each.tenancy
            for schema in process.schemas(each.columns.table.key)
        ]

    @contextmanager
    def _reaching(self, definition: QueueDefinition) -> Iterator[ServiceConnection]:
        """A tenant that is in trouble is passed over. Workers report it."""
        try:
            yield definition.reach(self.databases[definition.binds.engine])
        except DBAPIError as error:
            if definition.schema is None or is_outage(error):
                raise

    def _renew_claims(
        self, database: ServiceConnection, c: QueueColumns, claims: list[Claim]
    ) -> None:
        with database.statement() as connection:
            leases.renew(connection, c, claims, self._lease, spares_snapshots=True)

    def _settle(self, dead: _DeadWorker) -> bool:
        for definition in list(dead.left):
            is_settled = True
            with self._reaching(definition) as database:
                is_settled = _settle_in(database, definition, dead)
            if is_settled:
                dead.left.remove(definition)
        return not dead.left


def _settle_in(database: ServiceConnection, definition: QueueDefinition, dead: _DeadWorker) -> bool:
    """A job whose requeue is refused is left to the reclaimer, which also reports it."""
    c = definition.columns
    with database.statement() as connection:
        claims = _claims(connection, c, dead.name)
    refused = narrow(claims, partial(_requeue, database, definition, dead), is_about_a_row)
    with database.statement() as connection:
        if is_settled := len(_claims(connection, c, dead.name)) <= len(refused):
            presence.leave(connection, c, dead.name)
    return is_settled


def _requeue(
    database: ServiceConnection,
    definition: QueueDefinition,
    dead: _DeadWorker,
    claims: list[Claim],
) -> None:
    """Requeue those of a dead worker's jobs that nobody has locked."""
    c = definition.columns
    with database.transaction() as connection:
        lock = fencing.lock(c, skip_locked=True)
        unlocked = connection.scalars(lock, fencing.claim_parameters(c, claims))
        if not (claims := [claims[position - 1] for position in unlocked]):
            return
        if dead.crash:
            statuses = requeue_crashed(connection, c, claims, dead.crash)
        else:
            timeouts = _timeouts(definition, dead.timed_out)
            requeues = [timeouts.get(claim, HANDED_BACK) for claim in claims]
            statuses = retry.requeue_all(connection, c, claims, requeues)
        log_deaths(connection, c, statuses)
        announce_on(connection, c)


def _timeouts(definition: QueueDefinition, runs: list[messages.Began]) -> dict[Claim, Requeue]:
    requeues: dict[Claim, Requeue] = {}
    for run in runs:
        # After a deploy, a child may have a task that the older supervisor never loaded.
        handler = definition.handlers.get(run.task)
        backoff = handler.backoff if handler else DEFAULT_BACKOFF
        error = TimeoutError(
            f"Timed out after {run.timeout:g} seconds, and its process was killed with SIGKILL"
        )
        is_fatal = bool(handler and handler.retry_on.excludes(error))
        for job in run.jobs if run.table == definition.columns.table.key else ():
            delay = delay_after(backoff, job.attempt, error)
            requeues[HeldClaim(job.key, job.token)] = Requeue(
                delay, Failure.of(error), fatal=is_fatal
            )
    return requeues


def _live_claims(
    connection: Connection, c: QueueColumns, worker: str, tokens: Collection[int], within: float
) -> list[Claim]:
    """The worker's claims that have one of `tokens` or are under `within` seconds old."""
    rows = connection.execute(_held(c, worker).add_columns(c.started_at > from_now(-within)))
    return [
        HeldClaim(tuple(key), token) for *key, token, recent in rows if recent or token in tokens
    ]


def _claims(connection: Connection, c: QueueColumns, worker: str) -> list[Claim]:
    return as_claims(connection.execute(_held(c, worker)))


def _held(c: QueueColumns, worker: str) -> AnySelect:
    return select(*c.keys, c.claim_token).where(has_status(c, "processing"), c.claimed_by == worker)
