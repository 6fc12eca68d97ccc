"""Retrying: what becomes of a job whose attempt did not finish it, and `retry()` for dead jobs.

An attempt that fails, snoozes or is handed back ends in a `Requeue`. One statement stores the error
and makes the job pending again, after the delay that `backoff.py` gave, or dead if it has no
attempts left. A dead job stays in the live table until somebody retries or discards it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Double,
    Text,
    and_,
    case,
    false,
    func,
    insert,
    literal_column,
    null,
    or_,
    select,
    union,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Session
from sqlalchemy.sql.selectable import FromClause

from sqla_queue.codec.failures import Failure
from sqla_queue.db.chains import Chain, FollowUp
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    NOW,
    Condition,
    Values,
    constant,
    from_now,
    has_status,
    interval,
    update_queue,
)
from sqla_queue.db.keys import keys_in, labelled_keys, looks_up
from sqla_queue.db.precompiled import Rows
from sqla_queue.db.sessions import connection_for
from sqla_queue.durations import LONGEST
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import cancel, dead_hooks, notify, rewinding, waking
from sqla_queue.jobs.backoff import DEFAULT_MAX_ATTEMPTS
from sqla_queue.jobs.fencing import Claim, claim_parameters, fenced, held_claims
from sqla_queue.jobs.finish import (
    flow_columns,
    signal_ended,
    starting_over_if_asked,
    unclaimed,
)
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns, per_model
from sqla_queue.status import Status

ERRORS_KEPT = 20
_EMPTY_ARRAY = literal_column("'[]'::jsonb", JSONB)


@dataclass(frozen=True, slots=True)
class Requeue:
    """An attempt that did not finish its job."""

    delay: float | None = None
    """Seconds until the next attempt. `None` keeps the job's place in line."""
    failure: Failure | None = None
    free: bool = False
    """The attempt doesn't count."""
    fatal: bool = False
    """The job is dead, however many attempts it has left."""
    unrun: bool = False
    """The handler was not called, so a job that had not started before may still expire."""
    may_be_woken: bool = False
    """It waits for a message or for children, and the delay is only its timeout."""


HANDED_BACK = Requeue(free=True)
UNRUN = Requeue(free=True, unrun=True)


def requeue_all(
    connection: Connection, c: QueueColumns, claims: Sequence[Claim], requeues: Sequence[Requeue]
) -> dict[Key, Status]:
    """Make rows pending again or dead. Rows whose claim is gone are not in the answer."""
    failures = [requeue.failure for requeue in requeues]
    parameters = claim_parameters(
        c,
        claims,
        delay=[requeue.delay for requeue in requeues],
        free=[requeue.free for requeue in requeues],
        fatal=[requeue.fatal for requeue in requeues],
        unrun=[requeue.unrun for requeue in requeues],
        error=[failure and failure.message for failure in failures],
        traceback=[failure and failure.traceback for failure in failures],
    )
    rows = _requeue_claimed(c).fetch(connection, parameters)
    pairs = zip(claims, requeues, strict=True)
    if c.as_jobs and (sleepers := [claim.key[0] for claim, each in pairs if each.may_be_woken]):
        waking.signal(connection, c.as_jobs, sleepers)
    return statuses_after_requeue(connection, c, rows)


@per_model
def _requeue_claimed(c: QueueColumns) -> Chain:
    """Record what became of claimed rows that failed, were snoozed or are handed back."""
    flags = {name: Boolean() for name in ("free", "fatal", "unrun")}
    held = held_claims(c, delay=Double(), error=Text(), traceback=Text(), **flags)
    # A run that ends in a wait has not killed its worker, so an earlier lapse is forgotten.
    has_lapsed = and_(c.lease_lapsed, or_(held.c.delay.is_(None), held.c.error.is_not(None)))
    more = _expiry_values(c.as_jobs, held) if c.as_jobs else {}
    return requeueing(c, held, more | {c.lease_lapsed: has_lapsed})


def _expiry_values(c: JobColumns, held: FromClause) -> Values:
    """Only a job without `claimed_by` expires, so one that has never run gives that back.

    A run that leaves no error, such as a snooze, shows by having cleared `expires_after`.
    """
    has_never_run = and_(held.c.unrun, c.last_error.is_(None), c.expires_after.is_not(None))
    has_just_run = and_(~held.c.unrun, held.c.error.is_(None))
    return {
        c.claimed_by: case((has_never_run, null()), else_=c.claimed_by),
        c.expires_after: case((has_just_run, null()), else_=c.expires_after),
    }


def requeueing(c: QueueColumns, held: FromClause, more: Values) -> Chain:
    """The statement that ends the claims in `held`, and also sets the values in `more`.

    `held` has a key and a token, and the columns `delay`, `free`, `fatal`, `error` and `traceback`.
    """
    dies = or_(held.c.fatal, and_(~held.c.free, is_last_attempt(c)))
    due = as_subquery(from_now(held.c.delay))
    values = unclaimed(c) | failure_values(c, held.c.error, held.c.traceback) | more
    values |= {
        c.status: case((dies, constant("dead")), else_=constant("pending")),
        c.attempts: case((held.c.free, c.attempts - constant(1)), else_=c.attempts),
        c.run_at: case((dies, c.run_at), else_=func.coalesce(due, c.run_at)),
        c.finished_at: case((dies, as_subquery(NOW))),
    }
    values, jobs = starting_over_if_asked(c, values), c.as_jobs
    if jobs:
        # Every lane costs a worker an index lookup, so jobs that are not due yet share one lane.
        is_delayed = held.c.delay > constant(0)
        values[jobs.lane_label] = case((is_delayed, constant("")), else_=jobs.lane_label)
        values[jobs.unique_key] = case((dies, null()), else_=jobs.unique_key)
    rows = (
        update_queue(c, values)
        .where(fenced(c, held))
        .returning(
            *labelled_keys(c), c.status.label("outcome"), *flow_columns(jobs) if jobs else ()
        )
        .returning(c.cancel_requested.label("cancel_requested"))
        .cte("_requeued")
    )
    statement = select(*keys_in(c, rows), rows.c.outcome, rows.c.cancel_requested)
    died = rows.c.outcome == constant("dead")
    return Chain(statement, signal_ended(jobs, rows, died)) if jobs else Chain(statement)


def statuses_after_requeue(
    connection: Connection, c: QueueColumns, rows: Rows
) -> dict[Key, Status]:
    """Read the rows of `requeueing()`, finish jobs that were asked to cancel, and hook deaths."""
    cancelled = [tuple(key) for *key, _, is_cancelled in rows if is_cancelled]
    cancel.end(connection, c, cancelled)
    statuses = {tuple(key): Status(outcome) for *key, outcome, _ in rows}
    statuses |= dict.fromkeys(cancelled, Status.CANCELLED)
    dead_hooks.died(connection, c, statuses)
    return statuses


def failure_values(c: QueueColumns, error: ColumnElement[str], traceback: Any) -> Values:
    """The values that record an error, unless it is NULL. Only the latest errors are kept."""
    entry = func.jsonb_build_object(
        *(constant("attempt"), c.attempts, constant("at"), NOW),
        *(constant("error"), error, constant("traceback"), traceback),
    )
    earlier = case(
        # Plain SQL may have stored something other than an array in `errors`. One such row must not
        # fail the statement for all.
        (func.jsonb_typeof(c.errors).is_distinct_from(constant("array")), _EMPTY_ARRAY),
        (func.jsonb_array_length(c.errors) >= constant(ERRORS_KEPT), c.errors.op("-")(constant(0))),
        else_=c.errors,
    )
    return {
        c.last_error: func.coalesce(error, c.last_error),
        c.errors: case((error.is_(None), c.errors), else_=earlier.op("||")(as_subquery(entry))),
    }


def is_last_attempt(c: QueueColumns) -> Condition:
    return c.attempts >= func.coalesce(c.max_attempts, constant(DEFAULT_MAX_ATTEMPTS))


def retry(
    session: Session, c: QueueColumns, where: Sequence[Condition], from_step: str | None = None
) -> int:
    connection, jobs, children = connection_for(session, c), c.as_jobs, []
    if from_step is not None:
        if jobs is None:
            raise ArgumentError(f"The rows of {c.table.name} have no steps: leave out from_step")
        where = [rewinding.forget_from(connection, jobs, where, from_step)]
    elif jobs:
        children = rewinding.reopen_failed(connection, jobs, where)
    dead_hooks.enqueue_missed(connection, c, where)
    count: int = _retry(c, *where).execute(connection)[0][0]
    if jobs and children:
        retry(session, c, [rewinding.among(jobs, children)])
    if count:
        notify.announce(session, c)
    return count


def _retry(c: QueueColumns, *where: Condition) -> Chain:
    """Give dead jobs a fresh set of attempts, and make those that wait for a retry due now."""
    is_dead = has_status(c, "dead")
    is_backing_off = and_(has_status(c, "pending"), c.attempts > constant(0), c.run_at > NOW)
    values: Values = {
        c.status: constant("pending"),
        c.attempts: case((is_dead, constant(0)), else_=c.attempts),
        c.run_at: NOW,
        c.finished_at: null(),
        c.cancel_requested: false(),
    }
    chosen = (or_(is_dead, is_backing_off), *where)
    if jobs := c.as_jobs:
        return _retry_jobs(jobs, values, chosen)
    rows = update_queue(c, values).where(*chosen)
    return Chain(select(func.count()).select_from(rows.returning(*c.keys).cte("_retried")))


def _retry_jobs(c: JobColumns, values: Values, chosen: Sequence[Condition]) -> Chain:
    """A dead job with a serial key or parents waits again, and a signal has it looked at."""
    is_dead = has_status(c, "dead")
    must_wait = and_(is_dead, or_(c.serial_key.is_not(None), c.parents_left > constant(0)))
    values[c.status] = case((must_wait, constant("waiting")), else_=constant("pending"))
    # Only a job that was never claimed can expire, and whoever retries one wants it to run.
    values[c.expires_after] = case(
        (c.claimed_by.is_(None), interval(constant(LONGEST))), else_=c.expires_after
    )
    jobs = (
        update_queue(c, values)
        .where(*chosen)
        .returning(c.id, c.status, c.serial_key)
        .cte("_retried")
    )
    edge = c.dependencies.c
    parents = select(edge.parent_id, null()).where(
        looks_up(edge.child_id, jobs.c.id), edge.state != constant("done")
    )
    keys = select(null(), jobs.c.serial_key).where(jobs.c.serial_key.is_not(None))
    signals = union(parents, keys)
    signalled = FollowUp("_signalled", insert(c.signals), ["job_id", "serial_key"], signals)
    return Chain(select(func.count()).select_from(jobs), signalled)
