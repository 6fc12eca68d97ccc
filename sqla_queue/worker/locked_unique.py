"""Freeing the unique jobs that duplicates keep locked.

Each duplicate locks its job against claims until it commits. If such transactions keep
overlapping, the job would never run. So a job that stays locked is made to count as started, which
frees its key, and later duplicates make a new job.
"""

import time
from collections.abc import Sequence

from sqlalchemy import BigInteger, Update, select

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, update_queue
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs.fencing import Claim, HeldClaim
from sqla_queue.jobs.refusals import Refusals
from sqla_queue.schema.columns import JobColumns, per_model

LONGEST_LOCKED = 2.0
_FORGOTTEN_AFTER = 60.0


class LockedUniqueJobs:
    def __init__(
        self, c: JobColumns, database: ServiceConnection, refusals: Refusals[Claim]
    ) -> None:
        self._columns = c
        self._database = database
        self._refusals = refusals
        self._since: dict[int, float] = {}

    def seen(self, ids: Sequence[int]) -> None:
        """Note that these jobs are locked, and free those that were so `LONGEST_LOCKED` ago."""
        now = time.monotonic()
        earlier = {job: at for job, at in self._since.items() if now - at < _FORGOTTEN_AFTER}
        self._since = dict.fromkeys(ids, now) | earlier
        claims = [HeldClaim((job,), 0) for job in ids if now - self._since[job] >= LONGEST_LOCKED]
        # A job whose key cannot be freed still runs as soon as no duplicate has it locked.
        self._refusals.attempt([each for each in claims if each not in self._refusals], self._free)

    def retry(self) -> None:
        self._refusals.attempt(self._refusals.due(), self._free)

    def _free(self, claims: list[Claim]) -> int:
        ids = {"locked_id": [claim.key[0] for claim in claims]}
        with self._database.statement() as connection:
            return connection.execute(_free_keys(self._columns), ids).rowcount


@per_model
def _free_keys(c: JobColumns) -> Update:
    locked = unnest("locked", {"id": BigInteger()})
    free = (
        select(c.id)
        .where(looks_up(c.id, locked.c.id), c.started_at.is_(None), c.run_at <= NOW)
        .with_for_update(of=c.table, key_share=True, skip_locked=True)
        .cte("_unlocked")
    )
    return update_queue(c, {c.started_at: NOW}).where(looks_up(c.id, free.c.id))
