"""Whatever holds vacuum back, and the bloat that this leaves in the table and its indexes."""

from dataclasses import asdict

from sqlalchemy import text

from sqla_queue.maintenance import bloat
from sqla_queue.maintenance.old_snapshots import OldSnapshot, old_snapshots, sees_all_sessions
from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.monitoring.formatting import format_bytes, format_duration

_HARMFUL_DEAD = 1_000
_FAR_BEHIND = 100_000
_BYTES_PER_VERSION = 200
_IS_AUTOVACUUMED = text("""
SELECT current_setting('autovacuum')::bool AND current_setting('track_counts')::bool,
       coalesce((SELECT option_value::bool FROM pg_options_to_table(reloptions)
                 WHERE option_name = 'autovacuum_enabled'), true)
FROM pg_class WHERE oid = :table""")


def horizon(exam: Examination) -> None:
    found = old_snapshots(exam.connection)
    summary = _describe(exam, found[0]) if found else "none"
    exam.add_reading(
        "oldest_snapshot", "Oldest snapshot", summary, asdict(found[0]) if found else {}
    )
    if not sees_all_sessions(exam.connection):
        exam.cannot_see("The age of other roles' transactions needs GRANT pg_monitor to this role")
    if exam.tuples.dead < _HARMFUL_DEAD:
        return
    for blocker in found:
        if _is_old(exam, blocker):
            exam.add_finding(
                "vacuum_held_back",
                f"Vacuum is held back by {_describe(exam, blocker)}. "
                f"{exam.table.name} has {exam.tuples.dead:,} dead tuples",
                _remedy(blocker),
            )


def autovacuum(exam: Examination) -> None:
    row = exam.connection.execute(_IS_AUTOVACUUMED, {"table": exam.table.oid}).one()
    if not all(row):
        exam.add_finding(
            "autovacuum_off",
            f"Autovacuum is off for {exam.table.name if row[0] else 'the whole server'}",
            f"ALTER TABLE {exam.table.sql} RESET (autovacuum_enabled)"
            if row[0]
            else "Set autovacuum and track_counts to on",
        )


def bloated(exam: Examination) -> None:
    table, then = exam.table, exam.baseline
    # A busy queue reuses the space that its last few minutes of work took, so that is no bloat.
    in_use = (exam.tuples.died - then.died if then else 0) * _BYTES_PER_VERSION
    size = bloat.table_size(exam.connection, table)
    exam.add_reading("table_size", "Live table", format_bytes(size.bytes), {"size": size.bytes})
    if size.is_bloated and size.bytes > bloat.BLOAT_FACTOR * in_use:
        exam.add_finding(
            "table_bloat",
            f"{table.name} takes {format_bytes(size.bytes)} for {exam.tuples.live:,} rows",
            "Run `sqla-queue maintain`. If the table stays this large, rewrite it online with "
            f"pg_squeeze or `pg_repack --no-kill-backend --table '{table.sql}'`. "
            "VACUUM FULL would stop the queue meanwhile",
        )
    indexes = bloat.indexes(exam.connection, table)
    for index in bloat.rebuildable(exam.columns, indexes):
        if index.is_bloated and index.bytes > in_use:
            exam.add_finding(
                "index_bloat",
                f"Index {index.name} takes {format_bytes(index.bytes)}, nearly all of it empty",
                f"Run `sqla-queue maintain` as {table.owner}, which rebuilds it online",
            )
    if not bloat.is_being_mended(exam.connection, table):
        for index in bloat.leftovers(exam.columns, indexes):
            exam.add_finding(
                "unfinished_index",
                f"An interrupted rebuild left the invalid index {index.name}",
                f"Run `sqla-queue maintain` as {table.owner}, which drops it",
            )


def _held_for(exam: Examination, blocker: OldSnapshot) -> float | None:
    """For how many seconds it has held vacuum back.

    The server doesn't tell this for slots, standbys or other roles' sessions. Those are at least as
    old as the first sample that was taken after their transaction began.
    """
    if blocker.seconds is not None:
        return blocker.seconds
    needed = exam.present.next_transaction - blocker.transactions
    later = (each for each in exam.earlier if each.next_transaction > needed)
    return next((exam.present.at - each.at for each in later), None)


def _is_old(exam: Examination, blocker: OldSnapshot) -> bool:
    seconds, vacuumed_at = _held_for(exam, blocker) or 0, exam.tuples.vacuumed_at
    # A transaction that stayed idle through a vacuum has done harm already, however young it is.
    has_foiled_vacuum = (
        blocker.state == "idle in transaction"
        and vacuumed_at is not None
        and exam.present.at - vacuumed_at.timestamp() < seconds
    )
    return (
        seconds >= exam.thresholds.max_snapshot_age
        or blocker.transactions >= _FAR_BEHIND
        or blocker.state == "inactive"
        or has_foiled_vacuum
    )


def _describe(exam: Examination, blocker: OldSnapshot) -> str:
    name = f"{blocker.kind} {blocker.name}"
    if blocker.kind == "standby":
        name = f"standby {blocker.application} (sender {blocker.name})"
    details = [
        blocker.user,
        blocker.application if blocker.kind == "backend" else None,
        blocker.state,
    ]
    if seconds := _held_for(exam, blocker):
        details.append(
            f"{'at least ' if blocker.seconds is None else ''}{format_duration(seconds)}"
        )
    details.append(f"{blocker.transactions:,} transactions behind")
    return f"{name} ({', '.join(filter(None, details))})"


def _remedy(blocker: OldSnapshot) -> str:
    name = "'" + blocker.name.replace("'", "''") + "'"
    return {
        "backend": "End its transaction, if need be with "
        f"SELECT pg_terminate_backend({blocker.name}), and set idle_in_transaction_session_timeout",
        "standby": "End the long query on that standby, or turn its hot_standby_feedback off",
        "slot": "End the long query on the slot's standby. If the standby is gone, run "
        f"SELECT pg_drop_replication_slot({name})",
        "prepared transaction": f"Settle it with COMMIT PREPARED or ROLLBACK PREPARED {name}",
    }[blocker.kind]
