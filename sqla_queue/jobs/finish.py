"""Finishing: a job moves to history, and an application's row is marked where it is.

`Finish` builds the one statement that does so. Three functions run it:

- `complete()` finishes claimed rows in the application's transaction, and says how each ended.
- `complete_and_count()` does the same on a worker's own connection, and only counts.
- `finish_cancelled()` finishes rows that were cancelled while nobody ran them.

A busy worker saves a round trip by making `completing()` a part of its next claim.
"""

from collections.abc import Sequence, Sized
from datetime import datetime
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    CTE,
    BigInteger,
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
    union_all,
)
from sqlalchemy.dialects.postgresql import JSONB

from sqla_queue.db.arrays import unnest
from sqla_queue.db.chains import Chain, FollowUp
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    NOW,
    Condition,
    Values,
    constant,
    update_queue,
)
from sqla_queue.db.keys import key_parameters, key_types, keys_in, labelled_keys, looks_up, same_row
from sqla_queue.db.schema_check import referencing_tables, refuse_foreign_keys
from sqla_queue.db.settings import RESTORED, steered
from sqla_queue.jobs.fencing import Claim, claim_parameters, fenced, held_claims
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns, per_model

_Form = Literal["unsteered", "steered", "restoring"]


class Completion(NamedTuple):
    status: str
    at: datetime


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
    if is_steered:
        rows = _complete_returning_keys(c, "steered").execute(connection, parameters)
    elif c.as_jobs is None and len(claims) == 1:
        # A single row of the application's is found by its key, as in any UPDATE of the
        # application's own, so it needs no planner settings.
        rows = _complete_returning_keys(c, "unsteered").execute(connection, parameters)
    else:
        with steered(connection) as steering:
            form: _Form = "restoring" if steering.may_restore else "steered"
            rows = _complete_returning_keys(c, form).execute(connection, parameters)
            steering.is_restored = bool(rows)
    count_lost(connection, c, claims, len(rows))
    return {tuple(key): Completion(status, at) for _, status, at, *key in rows}


@per_model
def _complete_returning_keys(c: QueueColumns, form: _Form) -> Chain:
    """The SQL names its `form`, as the server keeps one plan for a text, whatever the settings."""
    done = completing(c)
    first = RESTORED if form == "restoring" else null().label(form)
    columns = (first, done.rows.c.outcome, NOW, *keys_in(c, done.rows))
    return Chain(select(*columns), *done.writes)


def complete_and_count(
    connection: Connection,
    c: QueueColumns,
    claims: Sequence[Claim],
    results: Sequence[str | None],
    *,
    only_done: bool = False,
) -> int:
    """Finish rows on a connection that has the planner settings already, and return how many.

    With `only_done`, those that ended as cancelled are left out of the count.
    """
    statement = _complete_returning_count(c, only_done)
    count: int = statement.fetch(connection, completion_parameters(c, claims, results))[0][0]
    return count


@per_model
def _complete_returning_count(c: QueueColumns, only_done: bool) -> Chain:
    done = completing(c)
    wanted = [done.rows.c.outcome == constant("done")] if only_done else []
    return Chain(select(func.count()).select_from(done.rows).where(*wanted), *done.writes)


def finish_cancelled(connection: Connection, c: QueueColumns, keys: Sequence[Key]) -> list[int]:
    """Finish rows that this transaction has locked, and that nobody runs, as cancelled.

    Returns the unfinished jobs that their steps have started.
    """
    if not keys:
        return []
    rows = _finish_cancelled(c).execute(connection, key_parameters("rows", c, keys))
    finished = [row[0] for row in rows]
    count_lost(connection, c, keys, finished.count(None))
    return [child for child in finished if child is not None]


@per_model
def _finish_cancelled(c: QueueColumns) -> Chain:
    """Select NULL for each finished row, and the id of each unfinished child."""
    given = same_row(c, unnest("rows", key_types(c)))
    cancelled = Finish(c, [given], constant("cancelled"), c.result)
    finished = select(cast(null(), BigInteger)).select_from(cancelled.rows)
    if not c.as_jobs:
        return Chain(finished)
    # The deleted dependencies are read from their CTE, as on Citus the table has lost them by then.
    edge = cancelled.forgotten.c
    children = select(edge.parent_id).where(edge.step.is_not(None), edge.state != constant("done"))
    return Chain(union_all(children, finished), *cancelled.writes)


def count_lost(connection: Connection, c: QueueColumns, tried: Sized, finished: int) -> int:
    """How many of the `tried` rows were not finished, normally because their claim is gone.

    No job is deleted while a foreign key points to its table. If that is the reason, this raises.
    """
    if lost := len(tried) - finished:
        refuse_foreign_keys(connection, c)
    return lost


class Finish:
    """The CTEs that finish the rows matching `where`. `rows` has their keys and `outcome`."""

    def __init__(
        self,
        c: QueueColumns,
        where: Sequence[Condition],
        status: ColumnElement[str],
        result: ColumnElement[Any],
    ) -> None:
        self.writes: list[CTE | FollowUp] = []
        if jobs := c.as_jobs:
            self.rows = self._archive(jobs, where, status, result)
        else:
            self.rows = self._mark(c, where, status, result)

    def _archive(
        self,
        c: JobColumns,
        where: Sequence[Condition],
        status: ColumnElement[str],
        result: ColumnElement[Any],
    ) -> CTE:
        replaced = {"status": status, "result": result, "finished_at": as_subquery(NOW)}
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
            keys = c.history.columns.keys()
            self.writes.append(FollowUp("_archived", insert(c.history), keys, kept_rows))
        self.forgotten = _forget_parents(c, rows)
        self.writes += [signal_ended(c, rows), self.forgotten]
        return rows

    def _mark(
        self,
        c: QueueColumns,
        where: Sequence[Condition],
        status: ColumnElement[str],
        result: ColumnElement[Any],
    ) -> CTE:
        values = unclaimed(c) | {
            c.status: status,
            c.result: result,
            c.finished_at: as_subquery(NOW),
        }
        values |= {c.cancel_requested: false()}
        marked = update_queue(c, starting_over_if_asked(c, values)).where(*where)
        return marked.returning(*labelled_keys(c), c.status.label("outcome")).cte("_finished")


@per_model
def completing(c: QueueColumns) -> Finish:
    """Finish claimed rows as done, or as cancelled if that was asked for while they ran."""
    held = held_claims(c, result=Text())
    status = case((c.cancel_requested, constant("cancelled")), else_=constant("done"))
    return Finish(c, [fenced(c, held)], status, cast(held.c.result, JSONB))


def completion_parameters(
    c: QueueColumns, claims: Sequence[Claim], results: Sequence[str | None]
) -> dict[str, Any]:
    """The parameters of `completing()`. Most jobs have no result, and then none is sent."""
    return claim_parameters(c, claims, result=results if any(results) else ())


def unclaimed(c: QueueColumns) -> Values:
    return {c.claim_token: null(), c.lease_expires_at: null()}


def starting_over_if_asked(c: QueueColumns, values: Values) -> Values:
    """`values`, except that a row that was enqueued while it ran becomes pending afresh."""
    if c.again is None:
        return values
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
    return values | chosen | c.no_rerun


def flow_columns(c: JobColumns) -> list[ColumnElement[Any]]:
    """The columns, beside the key, that `after_leaving()` and `signal_ended()` need in `rows`."""
    return [c.watched, c.serial_key, c.parents_left]


def after_leaving(c: JobColumns, rows: CTE) -> list[CTE | FollowUp]:
    """Signal the jobs that wait for the deleted `rows`, and delete the dependencies of `rows`."""
    return [signal_ended(c, rows), _forget_parents(c, rows)]


def _forget_parents(c: JobColumns, rows: CTE) -> CTE:
    edge = c.dependencies.c
    forgotten = delete(c.dependencies).where(
        rows.c.parents_left.is_not(None), looks_up(edge.child_id, rows.c.key0)
    )
    return forgotten.returning(edge.parent_id, edge.step, edge.state).cte("_forgotten")


def signal_ended(c: JobColumns, rows: CTE, *where: Condition) -> FollowUp:
    """Insert a signal for each of `rows` that other jobs may be waiting for."""
    is_awaited = rows.c.watched | rows.c.serial_key.is_not(None)
    ended = select(rows.c.key0, rows.c.serial_key).where(is_awaited, *where)
    return FollowUp("_signalled", insert(c.signals), ["job_id", "serial_key"], ended)
