"""Finishing: a job moves to history in one statement, and an application's row is marked."""

from collections.abc import Sequence, Sized
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    ColumnElement,
    Connection,
    Text,
    case,
    cast,
    delete,
    exists,
    false,
    func,
    insert,
    null,
    select,
)
from sqlalchemy.dialects.postgresql import JSONB

from sqla_queue.db.expressions import NOW, AnySelect, Condition, Values, constant, update_queue
from sqla_queue.db.keys import keys_in, labelled_keys, looks_up
from sqla_queue.db.plans import RESTORED, steered
from sqla_queue.db.schema_check import referencing_tables, refuse_foreign_keys
from sqla_queue.jobs.fencing import Claim, claim_parameters, fenced, held_claims
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns, RowColumns, per_model


class Completion(NamedTuple):
    status: str
    at: datetime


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
        rows = connection.execute(_complete_returning_keys(c, restores=False), parameters).all()
    else:
        with steered(connection) as steering:
            rows = connection.execute(_complete_returning_keys(c, restores=True), parameters).all()
            steering.is_restored = bool(rows)
    count_lost(connection, c, claims, len(rows))
    return {row[3:]: Completion(row[1], row[2]) for row in rows}


def count_lost(connection: Connection, c: QueueColumns, tried: Sized, finished: int) -> int:
    """How many rows a finish passed over. Raises if a foreign key to the table is the reason."""
    if lost := len(tried) - finished:
        refuse_foreign_keys(connection, c)
    return lost


@per_model
def _complete_returning_keys(c: QueueColumns, *, restores: bool) -> AnySelect:
    done = completing(c)
    return done.select(
        RESTORED if restores else null(), done.rows.c.outcome, NOW, *keys_in(c, done.rows)
    )


class Finish:
    """The CTEs that finish the rows matching `where`. `rows` has their keys and `outcome`."""

    def __init__(
        self,
        c: QueueColumns,
        where: Sequence[Condition],
        status: ColumnElement[str],
        result: ColumnElement[Any],
    ) -> None:
        self.writes: list[CTE] = []
        if isinstance(c, JobColumns):
            self.rows = self._archive(c, where, status, result)
        elif isinstance(c, RowColumns):
            self.rows = self._mark(c, where, status, result)

    def select(self, *columns: Any) -> AnySelect:
        return select(*columns).select_from(self.rows).add_cte(*self.writes)

    def _archive(
        self,
        c: JobColumns,
        where: Sequence[Condition],
        status: ColumnElement[str],
        result: ColumnElement[Any],
    ) -> CTE:
        replaced = {"status": status, "result": result, "finished_at": NOW}
        mirrored = [replaced.get(kept.key, c.table.c[kept.key]) for kept in c.history.columns]
        labelled = [value.label(f"kept{index}") for index, value in enumerate(mirrored)]
        rows = (
            delete(c.table)
            .where(*where, ~exists(referencing_tables(c)))
            .returning(*labelled_keys(c), status.label("outcome"), *flow_columns(c))
            .returning(*labelled if c.keeps_history else ())
            .cte("_finished")
        )
        if c.keeps_history:
            kept_rows = select(*(rows.c[value.name] for value in labelled))
            archive = insert(c.history).from_select(c.history.columns.values(), kept_rows)
            self.writes.append(archive.cte("_archived"))
        self.writes += after_leaving(c, rows)
        return rows

    def _mark(
        self,
        c: RowColumns,
        where: Sequence[Condition],
        status: ColumnElement[str],
        result: ColumnElement[Any],
    ) -> CTE:
        values = unclaimed(c) | {c.status: status, c.result: result, c.finished_at: NOW}
        values |= {c.cancel_requested: false()}
        marked = update_queue(c, starting_over_if_asked(c, values)).where(*where)
        return marked.returning(*labelled_keys(c), c.status.label("outcome")).cte("_finished")


@per_model
def completing(c: QueueColumns) -> Finish:
    """Finish claimed rows as done, or as cancelled if that was asked for while they ran."""
    held = held_claims(c, result=Text())
    status = case((c.cancel_requested, constant("cancelled")), else_=constant("done"))
    return Finish(c, [fenced(c, held)], status, cast(held.c.result, JSONB))


@per_model
def count_completed(c: QueueColumns) -> AnySelect:
    return completing(c).select(func.count())


@per_model
def count_done(c: QueueColumns) -> AnySelect:
    """Like `count_completed`, but leaving out the jobs that were asked to cancel."""
    done = completing(c)
    return done.select(func.count()).where(done.rows.c.outcome == constant("done"))


def unclaimed(c: QueueColumns) -> Values:
    return {c.claim_token: null(), c.lease_expires_at: null()}


def starting_over_if_asked(c: RowColumns, values: Values) -> Values:
    """`values`, except that a row that was enqueued while it ran becomes pending afresh."""
    afresh: Values = {
        c.status: constant("pending"),
        c.attempts: constant(0),
        c.run_at: c.run_at,
        c.finished_at: null(),
        c.cancel_requested: false(),
    }
    chosen = {
        column: case((c.again, value), else_=values.get(column, column))
        for column, value in afresh.items()
    }
    return values | chosen | {c.again: false()}


def flow_columns(c: JobColumns) -> list[ColumnElement[Any]]:
    """What the two functions below need `rows` to return, beside the key."""
    return [c.watched, c.serial_key, c.parents_left]


def after_leaving(c: JobColumns, rows: CTE) -> list[CTE]:
    """Tell those who wait for jobs that have left the table, and drop what those waited for."""
    forgotten = delete(c.dependencies).where(
        rows.c.parents_left.is_not(None), looks_up(c.dependencies.c.child_id, rows.c.key0)
    )
    return [signal_ended(c, rows), forgotten.cte("_forgotten")]


def signal_ended(c: JobColumns, rows: CTE, *where: Condition) -> CTE:
    is_awaited = rows.c.watched | rows.c.serial_key.is_not(None)
    ended = select(rows.c.key0, rows.c.serial_key).where(is_awaited, *where)
    return insert(c.signals).from_select(["job_id", "serial_key"], ended).cte("_signalled")
