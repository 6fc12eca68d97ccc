"""Maintenance of the live table: its statistics, its indexes, and samples for the doctor."""

from sqlalchemy import Connection

from sqla_queue.operations import bloat, catalog, samples
from sqla_queue.operations.holders import holders
from sqla_queue.schema.columns import JobColumns
from sqla_queue.worker.rounds import Round

_SHORT_TRANSACTION = 1.0


def sample(round_: Round) -> None:
    c = round_.columns
    with round_.attempt("take a sample"), round_.link.transaction() as connection:
        catalog.limit_waits(connection, round_.patience)
        samples.record(connection, c, samples.take(connection, c))


def analyze(round_: Round) -> None:
    """Autovacuum may take a minute to notice a burst, and old plans stand until it does."""
    with round_.attempt("analyze the live table"):
        with round_.link.statement() as connection:
            table = catalog.locate(connection, round_.columns.table)
            if not table.is_ours or not bloat.has_outgrown_statistics(connection, table):
                return
        round_.run_long(f"ANALYZE (SKIP_LOCKED) {table.sql}")
        round_.report.done.append(f"Analyzed {table.name}")


def shrink(round_: Round) -> None:
    """Give the empty end of a job table back after a burst, which its autovacuum never does."""
    what = "shrink the live table"
    with round_.attempt(what):
        with round_.alone() as connection:
            table = catalog.locate(connection, round_.columns.table)
            before = bloat.table_size(connection, table)
            is_wanted = isinstance(round_.columns, JobColumns) and before.is_bloated
            if not is_wanted or not _may_start(round_, connection, table, what):
                return
        round_.run_long(f"VACUUM (TRUNCATE, SKIP_LOCKED) {table.sql}")
        round_.report.done.append(f"Vacuumed {table.name}")


def rebuild_indexes(round_: Round) -> None:
    c = round_.columns
    _drop_leftovers(round_)
    found = []
    with round_.attempt("look for bloat"), round_.alone() as connection:
        table = catalog.locate(connection, c.table)
        found = bloat.rebuildable(c, bloat.indexes(connection, table))
    for index in (each for each in found if each.is_bloated):
        what = f"rebuild index {index.name}"
        with round_.attempt(what):
            with round_.alone() as connection:
                if not _may_start(round_, connection, table, what):
                    continue
            round_.run_long(bloat.rebuild_statement(table, index))
            round_.report.done.append(f"Rebuilt index {index.name}")
        _drop_leftovers(round_)


def _may_start(round_: Round, connection: Connection, table: catalog.Relation, what: str) -> bool:
    if round_.is_stopping or not round_.may_change(table, what):
        return False
    oldest = max((each.seconds or 0 for each in holders(connection)), default=0)
    if oldest > _SHORT_TRANSACTION or bloat.is_being_mended(connection, table):
        reason = "it would have to wait for a vacuum or an old transaction"
        round_.report.put_off.append(f"Did not {what}: {reason}")
        return False
    return samples.take_turn(connection, round_.columns, what) or round_.on_request


def _drop_leftovers(round_: Round) -> None:
    with round_.attempt("drop an unfinished index"), round_.alone() as connection:
        table = catalog.locate(connection, round_.columns.table)
        found = bloat.leftovers(round_.columns, bloat.indexes(connection, table))
        if found and table.is_ours and not bloat.is_being_mended(connection, table):
            for index in found:
                catalog.run(connection, f"DROP INDEX {catalog.quoted(table.schema, index.name)}")
                round_.report.done.append(f"Dropped unfinished index {index.name}")
