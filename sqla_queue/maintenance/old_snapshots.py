"""Whatever keeps vacuum from removing dead rows: a backend, a slot or a standby."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, text

# Vacuums are left out, as their snapshots keep no rows. A standby that has a replication slot
# appears as that slot.
_OLD_SNAPSHOTS = text("""
SELECT * FROM (
    SELECT CASE WHEN datid IS NULL THEN 'standby' ELSE 'backend' END, pid::text, usename::text,
           nullif(application_name, ''), state,
           greatest(age(backend_xmin), age(backend_xid)) AS age,
           CASE WHEN datid IS NOT NULL
                THEN date_part('epoch', statement_timestamp() - xact_start) END AS seconds
    FROM pg_stat_activity
    WHERE (datname = current_database() OR datid IS NULL) AND usesysid IS NOT NULL
      AND pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    UNION ALL
    SELECT 'slot', slot_name::text, NULL, NULL, CASE WHEN active THEN 'active' ELSE 'inactive' END,
           age(xmin), NULL
    FROM pg_replication_slots
    UNION ALL
    SELECT 'prepared transaction', gid, owner::text, NULL, NULL, age(transaction),
           date_part('epoch', statement_timestamp() - prepared)
    FROM pg_prepared_xacts WHERE database = current_database()
) AS holders
WHERE age > 0 ORDER BY age DESC, seconds DESC NULLS LAST LIMIT 10""")


@dataclass(frozen=True)
class OldSnapshot:
    kind: Literal["backend", "standby", "slot", "prepared transaction"]
    name: str
    """A process id, or the name of the slot or transaction."""
    user: str | None
    application: str | None
    state: str | None
    transactions: int
    """How many transactions have begun since the oldest one that it still needs."""
    seconds: float | None
    """How long it has been open, where the server tells."""


def old_snapshots(connection: Connection) -> list[OldSnapshot]:
    """Return the ten oldest, oldest first."""
    return [OldSnapshot(*row) for row in connection.execute(_OLD_SNAPSHOTS)]
