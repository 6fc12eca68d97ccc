"""A queue's indexes. All are partial, so a row is only in those that its state needs."""

from typing import Any

from sqlalchemy import ColumnElement, Index, func, literal_column, text
from sqlalchemy.schema import conv

from sqla_queue.schema.columns import JobColumns, QueueColumns, RowColumns
from sqla_queue.schema.companions import suffixed

OURS = "sqla_queue.index"
"""Key in `Index.info`: the index's purpose."""

HOLDS_UNIQUE_KEY = "unique_key IS NOT NULL AND (started_at IS NULL OR unique_until_finished)"

LIMITED_LANE = "tl"
"""The prefix of lane labels under a limit. Only such jobs enter the index of running jobs."""
_RUNS_UNDER_LIMIT = f"status = 'processing' AND starts_with(lane_label, '{LIMITED_LANE}')"

# What plain SQL has left for `jobs/adoption.py`. Enqueueing marks a serial job as watched, and
# retrying clears its finishing time. The status is tested in a form that no other index matches.
UNADOPTED = {
    RowColumns.role: "queue_run_at IS NULL AND NOT queue_status IS DISTINCT FROM 'pending'",
    JobColumns.role: (
        "serial_key IS NOT NULL AND (NOT watched OR finished_at IS NOT NULL) "
        "AND status IS DISTINCT FROM 'processing' AND status IS DISTINCT FROM 'dead'"
    ),
}

_MAY_EXPIRE = "expires_after IS NOT NULL AND claimed_by IS NULL AND status <> 'dead'"


def expiry_time(c: JobColumns) -> ColumnElement[Any]:
    """In UTC, because a sum that depends on the session's time zone cannot be indexed."""
    return func.timezone(literal_column("'UTC'::text"), c.enqueued_at) + c.expires_after


def add_indexes(c: QueueColumns) -> None:
    def add(purpose: str, *parts: ColumnElement[Any], where: str, **options: Any) -> None:
        name = conv(suffixed(c.table.name, c.prefix + purpose))
        Index(name, *parts, postgresql_where=text(where), info={OURS: purpose}, **options)

    status, jobs = c.status.name, c.as_jobs
    # The claim index includes the queue's name, so that pending jobs can be counted without reading
    # the table.
    covering = {"postgresql_include": [jobs.queue.name]} if jobs else {}
    add("claim", c.lane_id, c.run_at, *c.keys, where=f"{status} = 'pending'", **covering)
    add("leases", c.lease_expires_at, where=f"{status} = 'processing'")
    add("dead", c.finished_at, where=f"{status} = 'dead'")
    add("unadopted", c.enqueued_at, where=UNADOPTED[c.role])
    if jobs:
        add("unique", jobs.task, jobs.unique_key, where=HOLDS_UNIQUE_KEY, unique=True)
        add("expiry", expiry_time(jobs), where=_MAY_EXPIRE)
        add("running", c.started_at, where=_RUNS_UNDER_LIMIT)
        # "waiting" sorts last, so a key's first entry is its active job, or else its next one.
        add(
            "serial",
            jobs.serial_key,
            c.status,
            jobs.id,
            where="serial_key IS NOT NULL AND status <> 'dead'",
        )
