"""The CHECK constraints, which refuse the rows of plain SQL whose meaning is not plain.

PostgreSQL's error shows only a constraint's name, so each name says what to write instead. Every
statement that inserts or updates parses them all again, so they are few and short. Odd rows whose
meaning is plain are left to `jobs/adoption.py`, and odd JSON to its readers.
"""

from datetime import UTC, datetime

from sqlalchemy import CheckConstraint
from sqlalchemy.schema import conv

from sqla_queue.schema.columns import JobColumns, QueueColumns, RowColumns

# Python cannot load a time beyond the year 9999, and claims pass times as seconds since 1970, which
# lose their microseconds long before then. Each bound leaves a day for time zones.
EARLIEST = datetime(1969, 12, 31, tzinfo=UTC)
LATEST = datetime(9999, 12, 31, tzinfo=UTC)
TIMES = ("enqueued_at", "run_at", "started_at", "finished_at", "lease_expires_at")
_LATER_TIMES = {JobColumns.role: ("hooked_death_at", "enqueued_at + expires_after")}
"""These came with the constraints, so no stored row has an odd one."""

STATUSES = {
    JobColumns.role: ("pending", "waiting", "processing", "dead"),
    RowColumns.role: ("pending", "processing", "done", "dead", "cancelled"),
}


def checks_for(role: str, *, before_upgrade: bool = False) -> dict[str, str]:
    """The conditions of a table with this role, by name. Companion tables have none.

    With `before_upgrade`, they name only the columns that every release has.
    """
    if role not in STATUSES:
        return {}
    prefix = RowColumns.prefix if role == RowColumns.role else JobColumns.prefix
    status, lease, statuses = f"{prefix}status", f"{prefix}lease_expires_at", STATUSES[role]
    checks = {
        f"{status}_must_be_{'_'.join(statuses[:-1])}_or_{statuses[-1]}": (
            f"{status} = ANY ('{{{','.join(statuses)}}}')"
        ),
        f"{status}_processing_needs_{lease}": f"{status} <> 'processing' OR {lease} IS NOT NULL",
        f"{prefix}times_must_be_after_1969_and_before_9999": are_in_range(
            *(prefix + name for name in TIMES),
            *(() if before_upgrade else _LATER_TIMES.get(role, ())),
        ),
    }
    if "waiting" in statuses:
        checks["status_waiting_needs_a_serial_key_or_parents"] = (
            "status <> 'waiting' OR serial_key IS NOT NULL OR parents_left IS NOT NULL"
        )
    return checks


def are_in_range(*times: str) -> str:
    bounds = f"'[{EARLIEST:%Y-%m-%d} UTC,{LATEST:%Y-%m-%d} UTC]'::tstzrange"
    return f"{bounds} @> ALL (ARRAY[{', '.join(times)}])"


def within_range(time: datetime) -> datetime:
    """The nearest time that can be stored. `datetime.min` and `max` stand for first and never."""
    return min(max(time, EARLIEST), LATEST)


def add_checks(c: QueueColumns) -> None:
    for name, condition in checks_for(c.role).items():
        c.table.append_constraint(CheckConstraint(condition, name=conv(name)))
