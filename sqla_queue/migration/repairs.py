"""SQL that puts right the rows that the CHECK constraints would refuse.

A row becomes what its writer plainly meant, or else dead with the reason. Each statement is safe
to run twice, and locks only the rows that it changes.
"""

from collections.abc import Collection

from sqla_queue.migration.operations import PREPARER
from sqla_queue.schema.checks import EARLIEST, LATEST, STATUSES, TIMES, are_in_range, checks_for
from sqla_queue.schema.columns import JobColumns, QueueColumns

_RETURNING = "RETURNING id, serial_key, watched"


def repairs(c: QueueColumns, kept_columns: Collection[str]) -> list[str]:
    """The statements, in order. `kept_columns` are those that a job table shares with history."""
    if not (jobs := c.as_jobs):
        return [_mend(c)]
    # History took over the times of jobs that ran in spite of them.
    times = ("enqueued_at", "run_at", "started_at")
    return [
        *([_archive(jobs, kept_columns)] if jobs.keeps_history else []),
        f"WITH ended AS ({_mend(c)} {_RETURNING}) {_signal(jobs)}",
        f"UPDATE {PREPARER.format_table(jobs.history)} SET {', '.join(map(_clamp, times))} "
        f"WHERE NOT {are_in_range(*times)}",
    ]


def _archive(c: JobColumns, kept_columns: Collection[str]) -> str:
    """Move to history the jobs that somebody marked as done or cancelled in the live table."""
    replaced = {"status": _meant(c), "finished_at": "now()"}
    names = [PREPARER.quote(name) for name in kept_columns]
    return (
        f"WITH ended AS (DELETE FROM {PREPARER.format_table(c.table)} "
        f"WHERE {_meant(c)} IN ('done', 'cancelled') RETURNING *), signalled AS ({_signal(c)}) "
        f"INSERT INTO {PREPARER.format_table(c.history)} ({', '.join(names)}) "
        f"SELECT {', '.join(replaced.get(name, name) for name in names)} FROM ended"
    )


def _mend(c: QueueColumns) -> str:
    status, error, meant = c.status.name, c.last_error.name, _meant(c)
    known = ", ".join(f"'{each}'" for each in STATUSES[c.role])
    dies = f"{meant} NOT IN ({known})"
    if c.as_jobs:
        dies += f" OR {meant} = 'waiting' AND serial_key IS NULL AND parents_left IS NULL"
    reason = f"'Its status was ' || quote_literal({status}) || ', in which it could never have run'"
    first_cases = {
        c.finished_at.name: f"WHEN {dies} THEN now() ",
        # Its lease has run out, so it is retried as after a crash.
        c.lease_expires_at.name: (
            f"WHEN {meant} = 'processing' AND {c.lease_expires_at.name} IS NULL THEN now() "
        ),
    }
    values = [
        f"{status} = CASE WHEN {dies} THEN 'dead' ELSE {meant} END",
        f"{error} = CASE WHEN {dies} THEN concat_ws(chr(10), {reason}, {error}) ELSE {error} END",
        *(_clamp(c.prefix + name, first_cases.get(c.prefix + name, "")) for name in TIMES),
    ]
    if c.as_jobs:  # a dead job must not make new ones count as its duplicates
        values.append(f"unique_key = CASE WHEN {dies} THEN NULL ELSE unique_key END")
    passes = " AND ".join(f"({each})" for each in checks_for(c.role, before_upgrade=True).values())
    return f"UPDATE {PREPARER.format_table(c.table)} SET {', '.join(values)} WHERE NOT ({passes})"


def _meant(c: QueueColumns) -> str:
    return f"replace(lower(btrim({c.status.name})), 'canceled', 'cancelled')"


def _clamp(time: str, first_cases: str = "") -> str:
    earliest, latest = (f"'{bound:%Y-%m-%d} UTC'" for bound in (EARLIEST, LATEST))
    return (
        f"{time} = CASE {first_cases}WHEN {time} < {earliest} THEN {earliest} "
        f"WHEN {time} > {latest} THEN {latest} ELSE {time} END"
    )


def _signal(c: JobColumns) -> str:
    """Have workers look at whatever waits for the `ended` jobs."""
    return (
        f"INSERT INTO {PREPARER.format_table(c.signals)} (job_id, serial_key) "
        "SELECT id, serial_key FROM ended WHERE watched OR serial_key IS NOT NULL"
    )
