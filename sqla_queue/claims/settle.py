"""The claim API's second half: keeping and ending the leases of claimed instances."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, select
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_dict, instance_state, set_committed_value

from sqla_queue import options as check
from sqla_queue.claims.held import Lease, keep_readable, lease_of, transaction_end
from sqla_queue.codec import jsonb
from sqla_queue.codec.failures import Failure, unwrapped
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.db.sessions import connection_for
from sqla_queue.db.settings import steered
from sqla_queue.durations import Duration
from sqla_queue.errors import Abort, ArgumentError, LeaseLost
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs import finish, retry
from sqla_queue.jobs.backoff import Backoff, delay_after, wait_strategy
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.jobs.leases import renew
from sqla_queue.jobs.notify import announce
from sqla_queue.jobs.retry import Requeue
from sqla_queue.schema import JobMixin, QueueColumns, QueueMixin, columns_of
from sqla_queue.schema.columns import Key, per_model
from sqla_queue.schema.install import QUEUE
from sqla_queue.status import Status

Claimed = JobMixin | QueueMixin
Rows = Claimed | Iterable[Claimed]

_Batch = dict[Lease, Claimed]
_Changes = dict[Key, Mapping[str, Any]]
"""For each row whose claim held, the new values of its queue columns."""
_Write = Callable[[Connection, QueueColumns, list[Lease]], _Changes]


def heartbeat(session: Session, rows: Rows, *, lease: Duration | None = None) -> None:
    """Renew the leases of claimed rows, by as long as they were claimed for unless told.

    Rows that were settled since are skipped. Raises `LeaseLost` for claims that are gone.
    """
    asked = None if lease is None else check.seconds(lease, "lease", positive=True)
    lost = []
    for c, batch in _batches(rows):
        by_length = defaultdict(list)
        for held in batch:
            by_length[asked or held.seconds].append(held)
        connection = connection_for(session, c)
        for seconds, leases in by_length.items():
            with steered(connection):
                holding = renew(connection, c, leases, seconds)
            for index, held in enumerate(leases):
                if index in holding:
                    is_cancelled = holding[index].cancel_requested
                    set_committed_value(batch[held], c.cancel_requested.name, is_cancelled)
                elif not held.has_ended:
                    lost.append(batch[held])
    _raise_if_lost(lost)


def complete(session: Session, rows: Rows, *, result: object = None) -> None:
    """Finish claimed rows as done. Raises `LeaseLost` for claims that are gone."""
    try:
        encoded = None if result is None else jsonb.encode(result).decode()
    except jsonb.Unstorable as error:
        raise ArgumentError(f"The result {error}") from None

    def write(connection: Connection, c: QueueColumns, leases: list[Lease]) -> _Changes:
        finished = finish.complete(connection, c, leases, [encoded] * len(leases))
        shared = {c.result.name: result, c.claim_token.name: None, c.lease_expires_at.name: None}
        changes: _Changes = {
            key: shared | {c.status.name: status, c.finished_at.name: at}
            for key, (status, at) in finished.items()
        }
        if again := [key for key, each in finished.items() if each.status == Status.PENDING]:
            # These rows were enqueued while they ran, which has reset more of their columns.
            with steered(connection):
                changes |= _read(connection, c, again)
        return changes

    _settle(session, rows, write)


def fail(
    session: Session, rows: Rows, error: BaseException | str, *, backoff: Backoff | None = None
) -> None:
    """Record an error. A row runs again after `backoff`, or is dead if out of attempts.

    An `Abort` makes it dead at once. Raises `LeaseLost` for claims that are gone.
    """
    if not isinstance(error, BaseException | str):
        raise ArgumentError(f"fail() takes an exception or a message, not {error!r:.80}")
    error = error if isinstance(error, str) else unwrapped(error)
    strategy, failure = wait_strategy(backoff), Failure.of(error)
    raised = error if isinstance(error, BaseException) else Exception(error)

    def requeue(held: Lease) -> Requeue:
        delay = delay_after(strategy, held.attempt, raised)
        return Requeue(delay, failure, fatal=isinstance(error, Abort))

    _settle(session, rows, _requeue_with(requeue))


def release(session: Session, rows: Rows, *, delay: Duration | None = None) -> None:
    """Hand claimed rows back at no cost in attempts. Raises `LeaseLost` as the others do."""
    requeue = Requeue(check.delay(delay, None), free=True)
    _settle(session, rows, _requeue_with(lambda _: requeue))


def _requeue_with(requeue: Callable[[Lease], Requeue]) -> _Write:
    def write(connection: Connection, c: QueueColumns, held: list[Lease]) -> _Changes:
        with steered(connection):
            statuses = retry.requeue_all(connection, c, held, [requeue(each) for each in held])
            current = _read(connection, c, list(statuses))
            log_deaths(connection, c, statuses)
        changes: _Changes = {key: {c.status.name: status.value} for key, status in statuses.items()}
        return changes | current

    return write


def _settle(session: Session, rows: Rows, write: _Write) -> None:
    batches = _batches(rows)
    _save_changes(session, [row for _, batch in batches for row in batch.values()])
    lost = []
    for c, batch in batches:
        changes = write(connection_for(session, c), c, list(batch))
        ended_in = transaction_end(session)
        for held, row in batch.items():
            if held.key in changes:
                held.ended_in = ended_in
                instance_dict(row).update(changes[held.key])
            else:
                lost.append(row)
        statuses = {key: values[c.status.name] for key, values in changes.items()}
        if c.finished_table is not c.table:
            gone = ("done", "cancelled")
            _retire(session, [r for held, r in batch.items() if statuses.get(held.key) in gone])
        if Status.PENDING in statuses.values():
            announce(session, c)
    _raise_if_lost(lost)


def _save_changes(session: Session, rows: Sequence[Claimed]) -> None:
    """What the application changed on the rows belongs to the same transaction as their end."""
    present: Any = session.identity_map
    for row in rows:
        state = instance_state(row)
        # A detached instance is added so that its changes are flushed. If the session has another
        # instance of that row, it has claimed the row anew and this claim is gone.
        if state.modified and state.detached and state.key not in present:
            session.add(row)
    deleted = session.deleted
    # Flushing the deletion of a claimed row would leave no row to check the token against.
    if not (deleted and any(row in deleted for row in rows)):
        session.flush()


def _retire(session: Session, jobs: Sequence[Claimed]) -> None:
    """Treat jobs that left the live table as deleted instances, which a rollback brings back."""
    states = [instance_state(job) for job in jobs]
    for state in states:
        keep_readable(state)
    for state in states:
        if state.session is not None and state.session is not session:
            state.session.expunge(state.object)
    internals.mark_flushed(session, set(), [s for s in states if s.session is session])


def _batches(rows: Rows) -> list[tuple[QueueColumns, _Batch]]:
    """Group rows by table. Two claims on one row go in different batches."""
    is_many = isinstance(rows, Iterable) and not isinstance(rows, JobMixin | QueueMixin)
    many: Iterable[Any] = rows if is_many else [rows]  # type: ignore[assignment]
    batches: dict[tuple[type, int], _Batch] = defaultdict(dict)
    tokens: dict[Key, int] = {}
    for row in many:
        held = lease_of(row)
        is_first = tokens.setdefault(held.key, held.token) == held.token
        batches[type(row), 0 if is_first else held.token][held] = row
    return [(columns_of(model).table.info[QUEUE], batch) for (model, _), batch in batches.items()]


def _read(connection: Connection, c: QueueColumns, keys: Sequence[Key]) -> _Changes:
    if not keys:
        return {}
    rows = connection.execute(_queue_columns(c), key_parameters("rows", c, keys))
    names = [column.name for column in c.changing]
    return {keys[row[-1] - 1]: dict(zip(names, row, strict=False)) for row in rows}


@per_model
def _queue_columns(c: QueueColumns) -> AnySelect:
    rows = unnest("rows", key_types(c))
    return select(*c.changing, rows.c.position).where(same_row(c, rows))


def _raise_if_lost(rows: Sequence[Claimed]) -> None:
    if rows:
        keys = (", ".join(map(str, lease_of(row).key)) for row in rows[:5])
        raise LeaseLost(
            f"The claim on {type(rows[0]).__name__} {'; '.join(keys)} is gone: its lease ran out, "
            "or it was settled already. Roll back, and claim for longer or call heartbeat()",
            rows,
        )
