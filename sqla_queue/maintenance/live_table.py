"""Maintaining the live table: its statistics, its bloat, missed signals, and regular samples."""

from sqlalchemy import Connection

from sqla_queue.db import catalog
from sqla_queue.jobs import bookmarks, stored_results
from sqla_queue.maintenance import bloat, samples
from sqla_queue.maintenance.maintainer import Maintainer
from sqla_queue.maintenance.old_snapshots import has_long_transaction

_SHORT_TRANSACTION = 1.0


def sample(maintainer: Maintainer) -> None:
    c = maintainer.columns
    with maintainer.attempt("take a sample"), maintainer.database.transaction() as connection:
        catalog.limit_waits(connection, maintainer.statement_timeout)
        samples.record(connection, c, samples.take(connection, c))


def send_missed_signals(maintainer: Maintainer) -> bool:
    """Search one batch for jobs that wait for a deleted one. Return whether more is left."""
    if sweep := maintainer.sweep:
        with (
            maintainer.attempt("free stranded jobs"),
            maintainer.database.transaction() as connection,
        ):
            return sweep.step(connection)
    return False


def forget_unneeded(maintainer: Maintainer) -> None:
    """Delete the bookmarks and parents' results that were kept for jobs which have finished."""
    if not (c := maintainer.job_columns):
        return
    with maintainer.attempt("delete unneeded bookmarks and results"):
        with maintainer.database.statement() as connection:
            bookmarks.forget_old(connection, c)
        after: str | None = ""
        while after is not None and not maintainer.is_stopping:
            with maintainer.database.transaction() as connection:
                after = stored_results.forget_unneeded(connection, c, after)


def analyze(maintainer: Maintainer) -> None:
    """Analyze a table that has grown fast. Plans would stay bad until autovacuum noticed it."""
    with maintainer.attempt("analyze the live table"):
        with maintainer.database.statement() as connection:
            table = catalog.locate(connection, maintainer.columns.table)
            if not table.is_ours or not bloat.has_outgrown_statistics(connection, table):
                return
        maintainer.run_long(f"ANALYZE (SKIP_LOCKED) {table.sql}")
        maintainer.report.done.append(f"Analyzed {table.name}")


def shrink(maintainer: Maintainer) -> None:
    """Return a job table's empty pages to the system after a burst, which its autovacuum never
    does.
    """
    what = "shrink the live table"
    with maintainer.attempt(what):
        with maintainer.alone() as connection:
            table = catalog.locate(connection, maintainer.columns.table)
            before = bloat.table_size(connection, table)
            is_wanted = maintainer.job_columns is not None and before.is_bloated
            if not is_wanted or not _may_start(maintainer, connection, table, what):
                return
        maintainer.run_long(f"VACUUM (TRUNCATE, SKIP_LOCKED) {table.sql}")
        maintainer.report.done.append(f"Vacuumed {table.name}")


def rebuild_indexes(maintainer: Maintainer) -> None:
    c = maintainer.columns
    _drop_leftovers(maintainer)
    found = []
    with maintainer.attempt("look for bloat"), maintainer.alone() as connection:
        table = catalog.locate(connection, c.table)
        found = bloat.rebuildable(c, bloat.indexes(connection, table))
    for index in (each for each in found if each.is_bloated):
        what = f"rebuild index {index.name}"
        with maintainer.attempt(what):
            with maintainer.alone() as connection:
                if not _may_start(maintainer, connection, table, what):
                    continue
            maintainer.run_long(bloat.rebuild_statement(table, index))
            maintainer.report.done.append(f"Rebuilt index {index.name}")
        _drop_leftovers(maintainer)


def _may_start(
    maintainer: Maintainer, connection: Connection, table: catalog.Relation, what: str
) -> bool:
    if maintainer.is_stopping or not maintainer.may_change(table, what):
        return False
    is_held_up = has_long_transaction(connection, table, _SHORT_TRANSACTION)
    if is_held_up or bloat.is_being_mended(connection, table):
        reason = "it would have to wait for a vacuum or an old transaction"
        maintainer.report.put_off.append(f"Did not {what}: {reason}")
        return False
    return samples.take_turn(connection, maintainer.columns, what) or maintainer.on_request


def _drop_leftovers(maintainer: Maintainer) -> None:
    c = maintainer.columns
    with maintainer.attempt("drop an unfinished index"), maintainer.alone() as connection:
        table = catalog.locate(connection, c.table)
        if not table.is_ours:
            return
        dropped = bloat.drop_leftovers_on_node(connection, c, table)
        found = bloat.leftovers(c, bloat.indexes(connection, table))
        if found and not bloat.is_being_mended(connection, table):
            catalog.lock_tables(connection, table.sql)
            for index in found:
                # On Citus, the node has no index of that name.
                name = catalog.quoted(table.schema, index.name)
                catalog.run(connection, f"DROP INDEX IF EXISTS {name}")
                dropped.append(index.name)
        maintainer.report.done.extend(f"Dropped unfinished index {name}" for name in dropped)
