"""Giving an existing table the library's CHECK constraints, which Alembic doesn't compare.

A constraint is added as NOT VALID, which reads no row, and then validated, which blocks no writer.
From the moment it is added, a row that breaks it can no longer be updated. So such rows are put
right before that, and once more after it, for those that were written in between.
"""

from dataclasses import dataclass, field

from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import (
    AddColumnOp,
    AddConstraintOp,
    DropConstraintOp,
    MigrateOperation,
)
from sqlalchemy import CheckConstraint, Table

from sqla_queue.migration.catalog import Catalog
from sqla_queue.migration.operations import PREPARER, RunScript, Script, execute
from sqla_queue.migration.repairs import repairs
from sqla_queue.migration.tables import QueueTable
from sqla_queue.schema.checks import checks_for
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.schema.install import QUEUE


@dataclass
class CheckWork:
    """What a revision does about one table's constraints in one direction, by when it does it."""

    before: list[MigrateOperation] = field(default_factory=list)
    adding: list[MigrateOperation] = field(default_factory=list)
    """These need the table's lock, and follow its new columns."""
    after: list[MigrateOperation] = field(default_factory=list)
    dropping: list[MigrateOperation] = field(default_factory=list)


def compare(context: AutogenContext, table: QueueTable) -> tuple[CheckWork, CheckWork] | None:
    """The work of the upgrade and of the downgrade, if there is any."""
    ours, catalog = checks_for(table.role), Catalog(context)
    if not ours:
        return None
    # A plugin of Alembic's compares constraints by name, and would add them under a long lock.
    table.changes[:] = [
        each
        for each in table.changes
        if not (
            isinstance(each, AddConstraintOp | DropConstraintOp)
            and each.to_constraint().name in ours
        )
    ]
    found = {each.name: each for each in catalog.checks(table.table) if each.name in ours}
    new_columns = {each.column.name for each in table.changes if isinstance(each, AddColumnOp)}

    def is_right(name: str) -> bool:
        if name not in found or not found[name].is_valid:
            return False
        uses_new_column = any(column in ours[name] for column in new_columns - {"id"})
        return not uses_new_column and catalog.means_the_same(
            table.table, found[name].condition, ours[name]
        )

    wanted = {
        name: condition
        for name, condition in ours.items()
        if table.is_declared
        and not is_right(name)
        and context.run_object_filters(
            _declared(table.table, name), name, "check_constraint", False, None
        )
    }
    replaced = {
        name: each.condition
        for name, each in found.items()
        if name in wanted or not table.is_declared
    }
    if not (wanted or replaced):
        return None
    forward, backward = _work(table.table, replaced, wanted), _work(table.table, wanted, replaced)
    if wanted:
        _add_repairs(catalog, forward, table.table.info[QUEUE])
    return forward, backward


def _declared(table: Table, name: str) -> CheckConstraint:
    checks = (each for each in table.constraints if isinstance(each, CheckConstraint))
    return next(each for each in checks if each.name == name)


def _work(table: Table, old: dict[str, str], new: dict[str, str]) -> CheckWork:
    def alter(clauses: list[str]) -> list[MigrateOperation]:
        statement = f"ALTER TABLE {PREPARER.format_table(table)} {', '.join(clauses)}"
        return [execute(statement)] if clauses else []

    drop = "DROP CONSTRAINT IF EXISTS"
    # Citus takes only one new constraint in a statement.
    adds = [alter([f"ADD CONSTRAINT {name} CHECK ({new[name]}) NOT VALID"]) for name in new]
    return CheckWork(
        adding=alter([f"{drop} {name}" for name in new]) + [step for each in adds for step in each],
        after=alter([f"VALIDATE CONSTRAINT {name}" for name in new]),
        dropping=alter([f"{drop} {name}" for name in old if name not in new]),
    )


def _add_repairs(catalog: Catalog, work: CheckWork, c: QueueColumns) -> None:
    live, finished = catalog.columns(c.table), catalog.columns(c.finished_table)
    needed = [c.status.name]
    if jobs := c.as_jobs:
        needed += [jobs.serial_key.name, jobs.parents_left.name, jobs.watched.name]
        live = live if finished and catalog.columns(jobs.signals) else []
    # A table that is only now becoming a queue has no rows to put right.
    if not set(needed) <= set(live):
        return
    script = Script(
        "repairs",
        "Puts right the rows that the new constraints would refuse.",
        repairs(c, [name for name in live if name in finished]),
    )
    work.before += [script, RunScript(script)]
    work.after.insert(0, RunScript(script))
