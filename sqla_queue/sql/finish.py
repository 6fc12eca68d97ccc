"""Finishing: a job moves to history in one statement, and an application's row is marked."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    CTE,
    ColumnElement,
    Text,
    case,
    cast,
    column,
    delete,
    exists,
    false,
    func,
    insert,
    null,
    select,
    table,
)
from sqlalchemy.dialects.postgresql import JSONB

from sqla_queue.schema.columns import JobColumns, QueueColumns, RowColumns, per_model
from sqla_queue.sql.elements import NOW, Condition, TableOid, Values, constant, update_queue
from sqla_queue.sql.keys import claims, fenced, labelled_keys, looks_up
from sqla_queue.sql.typing import AnySelect

_TRIGGER = table(
    "pg_trigger", column("tgrelid"), column("tgconstrrelid"), column("tgtype"), schema="pg_catalog"
)
_FIRES_ON_DELETE = 8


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
def complete(c: QueueColumns) -> Finish:
    """Finish claimed rows as done, or as cancelled if that was asked for while they ran."""
    held = claims(c, result=Text())
    status = case((c.cancel_requested, constant("cancelled")), else_=constant("done"))
    return Finish(c, [fenced(c, held)], status, cast(held.c.result, JSONB))


@per_model
def count_completed(c: QueueColumns) -> AnySelect:
    return complete(c).select(func.count())


@per_model
def count_done(c: QueueColumns) -> AnySelect:
    """Like `count_completed`, but leaving out the jobs that were asked to cancel."""
    done = complete(c)
    return done.select(func.count()).where(done.rows.c.outcome == constant("done"))


def cancel(c: QueueColumns, *where: Condition) -> Finish:
    return Finish(c, where, constant("cancelled"), c.result)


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


def referencing_tables(c: JobColumns) -> AnySelect:
    """Tables with a foreign key to the live table, whose rows a delete might cascade to.

    Every delete checks this itself, because a migration can add a key at any moment.
    """
    return select(_TRIGGER.c.tgconstrrelid).where(
        _TRIGGER.c.tgrelid == TableOid(c.table),
        _TRIGGER.c.tgconstrrelid != constant(0),
        _TRIGGER.c.tgtype.op("&")(constant(_FIRES_ON_DELETE)) != constant(0),
    )
