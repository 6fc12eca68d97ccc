"""The claim API's second half: keeping and ending the leases of claimed instances."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state, set_committed_value

from sqla_queue import options as check
from sqla_queue.backoff import Backoff, delay_after, wait_strategy
from sqla_queue.codec import jsonb
from sqla_queue.codec.failures import Failure
from sqla_queue.durations import Duration
from sqla_queue.errors import Abort, ArgumentError, LeaseLost
from sqla_queue.operations import outcomes
from sqla_queue.operations.announce import announce
from sqla_queue.operations.claims import Lease, lease_of, reload
from sqla_queue.operations.outcomes import Setback
from sqla_queue.operations.planner import index_plans
from sqla_queue.operations.sessions import connection_for
from sqla_queue.schema import JobColumns, JobMixin, QueueColumns, QueueMixin, columns_of
from sqla_queue.schema.columns import Key
from sqla_queue.schema.install import QUEUE
from sqla_queue.status import Status

Claimed = JobMixin | QueueMixin
Rows = Claimed | Iterable[Claimed]

_Write = Callable[[Connection, QueueColumns, list[Lease]], dict[Key, Status]]


def heartbeat(session: Session, rows: Rows, *, lease: Duration | None = None) -> None:
    """Renew the leases of claimed rows, by as long as they were claimed for unless told.

    Rows that were settled since are skipped. Raises `LeaseLost` for claims that are gone.
    """
    lost = []
    for c, instances in _by_table(rows).items():
        leases = [lease_of(row) for row in instances]
        seconds = max(held.seconds for held in leases)
        if lease is not None:
            seconds = check.seconds(lease, "lease", positive=True)
        connection = connection_for(session, c)
        with index_plans(connection):
            holding = outcomes.renew(connection, c, leases, seconds)
        gone = (index for index in range(len(leases)) if index not in holding)
        lost += [instances[index] for index in gone if not leases[index].has_ended]
    _raise_if_lost(lost)


def complete(session: Session, rows: Rows, *, result: object = None) -> None:
    """Finish claimed rows as done. Raises `LeaseLost` for claims that are gone."""
    try:
        encoded = None if result is None else jsonb.encode(result).decode()
    except jsonb.Unstorable as error:
        raise ArgumentError(f"The result {error}") from None

    def write(connection: Connection, c: QueueColumns, leases: list[Lease]) -> dict[Key, Status]:
        return outcomes.complete(connection, c, leases, [encoded] * len(leases))

    _settle(session, rows, write, result)


def fail(
    session: Session, rows: Rows, error: BaseException | str, *, backoff: Backoff | None = None
) -> None:
    """Record an error. A row runs again after `backoff`, or is dead if out of attempts.

    An `Abort` makes it dead at once. Raises `LeaseLost` for claims that are gone.
    """
    strategy, failure = wait_strategy(backoff), Failure.of(error)
    raised = error if isinstance(error, BaseException) else Exception(error)

    def setback(held: Lease) -> Setback:
        delay = delay_after(strategy, held.attempt, raised)
        return Setback(delay, failure, fatal=isinstance(error, Abort))

    _settle(session, rows, _requeue_with(setback))


def release(session: Session, rows: Rows, *, delay: Duration | None = None) -> None:
    """Hand claimed rows back at no cost in attempts. Raises `LeaseLost` as the others do."""
    setback = Setback(check.schedule(delay, None), free=True)
    _settle(session, rows, _requeue_with(lambda _: setback))


def _requeue_with(setback: Callable[[Lease], Setback]) -> _Write:
    return lambda connection, c, leases: outcomes.requeue(
        connection, c, leases, [setback(held) for held in leases]
    )


def _settle(session: Session, rows: Rows, write: _Write, result: object = None) -> None:
    tables = _by_table(rows)
    session.flush()
    lost = []
    for c, instances in tables.items():
        leases = [lease_of(row) for row in instances]
        connection = connection_for(session, c)
        with index_plans(connection):
            statuses = write(connection, c, leases)
        requeued = []
        for row, held in zip(instances, leases, strict=True):
            status = statuses.get(held.key)
            if status is None:
                lost.append(row)
                continue
            held.has_ended = True
            if status in (Status.DONE, Status.CANCELLED):
                _show_finished(c, row, {c.status.name: status.value, c.result.name: result})
            else:
                requeued.append(held.key)
        if requeued:
            reload(session, c, requeued)
            announce(session, c)
    _raise_if_lost(lost)


def _show_finished(c: QueueColumns, row: Claimed, values: dict[str, Any]) -> None:
    state = instance_state(row)
    values |= {c.claim_token.name: None, c.lease_expires_at.name: None}
    if isinstance(c, JobColumns):
        values[c.id.name] = lease_of(row).key[0]
        if state.session:  # its row has left the table
            state.session.expunge(row)
    elif state.session:
        state.session.expire(row, [c.finished_at.name])
    for name, value in values.items():
        set_committed_value(row, name, value)


def _by_table(rows: Rows) -> dict[QueueColumns, list[Claimed]]:
    is_many = isinstance(rows, Iterable) and not isinstance(rows, JobMixin | QueueMixin)
    many: Iterable[Any] = rows if is_many else [rows]  # type: ignore[assignment]
    tables: dict[QueueColumns, list[Claimed]] = {}
    for row in many:
        lease_of(row)
        tables.setdefault(columns_of(type(row)).table.info[QUEUE], []).append(row)
    return tables


def _raise_if_lost(rows: Sequence[Claimed]) -> None:
    if rows:
        keys = (", ".join(map(str, lease_of(row).key)) for row in rows[:5])
        raise LeaseLost(
            f"The claim on {type(rows[0]).__name__} {'; '.join(keys)} is gone: its lease ran out, "
            "or it was settled already. Roll back, and claim for longer or call heartbeat()",
            rows,
        )
