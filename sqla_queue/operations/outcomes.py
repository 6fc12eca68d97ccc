"""Recording what became of claimed rows. Every write is fenced by the claim's token."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from sqlalchemy import Connection, null

from sqla_queue.codec.failures import Failure
from sqla_queue.operations.planner import RESTORED, steered
from sqla_queue.operations.precompiled import fetch
from sqla_queue.operations.verify import refuse_foreign_keys
from sqla_queue.schema.columns import Key, QueueColumns, RowColumns, per_model
from sqla_queue.sql import finish, heartbeat
from sqla_queue.sql import requeue as requeue_sql
from sqla_queue.sql.arrays import unnest
from sqla_queue.sql.elements import NOW
from sqla_queue.sql.keys import key_parameters, key_types, keys_in, same_row
from sqla_queue.sql.typing import AnyRow, AnySelect
from sqla_queue.status import Status


class Claim(Protocol):
    @property
    def key(self) -> Key: ...
    @property
    def token(self) -> int: ...


class HeldClaim(NamedTuple):
    key: Key
    token: int


class Completion(NamedTuple):
    status: str
    at: datetime


@dataclass(frozen=True, slots=True)
class Setback:
    """An attempt that did not finish its job."""

    delay: float | None = None
    """Seconds until the next attempt. `None` keeps the job's place in line."""
    failure: Failure | None = None
    free: bool = False
    """The attempt doesn't count."""
    fatal: bool = False


HANDED_BACK = Setback(free=True)


class Renewal(NamedTuple):
    cancel_requested: bool
    is_renewed: bool
    """False if somebody has the row locked."""


class Outcome(Claim, Protocol):
    result: str | None
    setback: Setback | None


def claim_parameters(c: QueueColumns, claims: Sequence[Claim]) -> dict[str, Any]:
    parameters = key_parameters("claims", c, [claim.key for claim in claims])
    parameters["claims_token"] = [claim.token for claim in claims]
    return parameters


def completion_parameters(
    c: QueueColumns, claims: Sequence[Claim], results: Sequence[str | None]
) -> dict[str, Any]:
    return claim_parameters(c, claims) | {"claims_result": results if any(results) else ()}


def complete(
    connection: Connection,
    c: QueueColumns,
    claims: Sequence[Claim],
    results: Sequence[str | None],
    *,
    is_steered: bool = False,
) -> dict[Key, Completion]:
    """Finish rows in the application's transaction, with their results as JSON.

    Rows whose claim is gone are not in the answer. With `is_steered`, the caller has made the
    planner settings.
    """
    parameters = completion_parameters(c, claims, results)
    # One row of the application's is updated as the application itself would update it.
    if is_steered or (isinstance(c, RowColumns) and len(claims) == 1):
        rows = connection.execute(_complete(c, restores=False), parameters).all()
    else:
        with steered(connection) as steering:
            rows = connection.execute(_complete(c, restores=True), parameters).all()
            steering.is_restored = bool(rows)
    count_lost(connection, c, claims, len(rows))
    return {row[3:]: Completion(row[1], row[2]) for row in rows}


def record(connection: Connection, c: QueueColumns, outcomes: Sequence[Outcome]) -> int:
    """Complete or requeue each, and return how many were not accepted."""
    lost = 0
    if done := [each for each in outcomes if each.setback is None]:
        parameters = completion_parameters(c, done, [each.result for each in done])
        [(finished,)] = fetch(connection, finish.count_completed(c), parameters)
        lost = count_lost(connection, c, done, finished)
    if failed := [each for each in outcomes if each.setback]:
        setbacks = [each.setback for each in failed if each.setback]
        lost += len(failed) - len(requeue(connection, c, failed, setbacks))
    return lost


def count_lost(connection: Connection, c: QueueColumns, tried: Sized, finished: int) -> int:
    """How many rows a finish passed over. Raises if a foreign key to the table is the reason."""
    if lost := len(tried) - finished:
        refuse_foreign_keys(connection, c)
    return lost


def requeue(
    connection: Connection, c: QueueColumns, claims: Sequence[Claim], setbacks: Sequence[Setback]
) -> dict[Key, Status]:
    """Make rows pending again or dead. Rows whose claim is gone are not in the answer."""
    failures = [setback.failure for setback in setbacks]
    parameters = claim_parameters(c, claims) | {
        "claims_delay": [setback.delay for setback in setbacks],
        "claims_free": [setback.free for setback in setbacks],
        "claims_fatal": [setback.fatal for setback in setbacks],
        "claims_error": [failure and failure.message for failure in failures],
        "claims_traceback": [failure and failure.traceback for failure in failures],
    }
    return _statuses(connection, c, connection.execute(requeue_sql.requeue(c), parameters).all())


def reclaim(connection: Connection, c: QueueColumns) -> dict[Key, Status]:
    """Take back rows whose lease ran out."""
    return _statuses(connection, c, connection.execute(requeue_sql.reclaim(c)).all())


def finish_cancelled(connection: Connection, c: QueueColumns, keys: Sequence[Key]) -> None:
    """Finish rows that this transaction has locked, and that nobody runs, as cancelled."""
    if keys:
        finished = connection.execute(_cancel(c), key_parameters("rows", c, keys)).all()
        count_lost(connection, c, keys, len(finished))


def renew(
    connection: Connection,
    c: QueueColumns,
    claims: Sequence[Claim],
    lease: float,
    progress: Sequence[str | None] = (),
    *,
    spares_snapshots: bool = False,
) -> dict[int, Renewal]:
    """Renew leases. The answer has the index of each claim that holds."""
    parameters = claim_parameters(c, claims) | {"claims_progress": progress, "lease_seconds": lease}
    statement = heartbeat.heartbeat(c, spares_snapshots=spares_snapshots)
    holding = connection.execute(statement, parameters)
    return {position - 1: Renewal(*state) for position, *state in holding}


def _statuses(connection: Connection, c: QueueColumns, rows: Sequence[AnyRow]) -> dict[Key, Status]:
    """Of rows that were just requeued, after finishing those that were asked to cancel."""
    cancelled = [tuple(row[:-2]) for row in rows if row.cancel_requested]
    finish_cancelled(connection, c, cancelled)
    statuses = {tuple(row[:-2]): Status(row.outcome) for row in rows}
    return statuses | dict.fromkeys(cancelled, Status.CANCELLED)


@per_model
def _complete(c: QueueColumns, *, restores: bool) -> AnySelect:
    done = finish.complete(c)
    return done.select(
        RESTORED if restores else null(), done.rows.c.outcome, NOW, *keys_in(c, done.rows)
    )


@per_model
def _cancel(c: QueueColumns) -> AnySelect:
    cancelled = finish.cancel(c, same_row(c, unnest("rows", key_types(c))))
    return cancelled.select(cancelled.rows.c.outcome)
