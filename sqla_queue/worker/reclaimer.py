"""Taking back jobs whose lease ran out, once their workers have had a fair chance to renew it."""

import math
import time
from collections.abc import Callable

from sqla_queue.connections.retrying import LONGEST_PAUSE
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.jobs import reclaiming
from sqla_queue.jobs.fencing import Claim
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.refusals import Refusals
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.leases import LOCKED_ROWS_EVERY
from sqla_queue.worker.lookback import Lookback
from sqla_queue.worker.service import logger

_OUTAGE = 3.0
"""A gap of this many seconds between two checks is taken for an outage, as a failed check is."""


class Reclaimer:
    """The periodic call that takes back one queue's jobs whose leases have run out."""

    def __init__(
        self,
        c: QueueColumns,
        lease: float,
        refusals: Refusals[Claim],
        on_reclaimed: Callable[[], None],
    ) -> None:
        self._columns = c
        self._lease = lease
        self._on_reclaimed = on_reclaimed
        self._look_again_by = math.inf
        self._refusals = refusals
        self._has_seen_expired = False
        self._lookback = Lookback()
        self._none_expired_at = -math.inf

    def __call__(self, database: ServiceConnection) -> float:
        follows_outage = time.monotonic() > self._look_again_by
        # If this check raises, the value stays, and the next check counts as following an outage.
        self._look_again_by = -math.inf
        # Nobody could renew during the outage, so live workers first get time to reconnect.
        if follows_outage:
            database.ping()
            pause = 1.5 * LONGEST_PAUSE
        else:
            pause = self._look(database)
        self._look_again_by = time.monotonic() + _OUTAGE
        return pause

    def _look(self, database: ServiceConnection) -> float:
        c, refusals, claims = self._columns, self._refusals, []
        if self._has_seen_expired:
            claims = reclaiming.expired(database.statement, c, refusals)
        if reclaimed := reclaiming.take_back(database.transaction, c, refusals, claims):
            with database.statement() as connection:
                announce_on(connection, c)
            logger.warning("Took back jobs whose lease ran out: %d", reclaimed)
            self._on_reclaimed()
        # A live worker cannot renew a lease while its row is locked. So expired leases are only
        # noted on one check, and taken back on the next.
        self._has_seen_expired = has_more = self._has_expired(database)
        if reclaimed and has_more:
            return 3 * LOCKED_ROWS_EVERY
        return min(1.0, max(3 * LOCKED_ROWS_EVERY, self._lease / 3))

    def _has_expired(self, database: ServiceConnection) -> bool:
        now = time.monotonic()
        with self._lookback.scan() as depth:
            within = now - self._none_expired_at + depth.seconds
            found = reclaiming.expired(database.statement, self._columns, self._refusals, 1, within)
        self._none_expired_at = -math.inf if found else now
        return bool(found)
