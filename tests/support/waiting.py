"""Waiting on conditions."""

import asyncio
import time

PATIENCE = 60
_LOOK_EVERY = 0.01


def wait_until(condition, timeout=PATIENCE):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still false after {timeout} s: {condition}"
        time.sleep(_LOOK_EVERY)
    return value


def lock_waits(app, longer_than=0):
    """How many statements have waited for a lock for so many seconds, on any server of Citus."""
    is_citus = app.sql("SELECT current_setting('citus.version', true)")[0]
    return app.sql(
        f"SELECT count(*) FROM {'citus' if is_citus else 'pg'}_stat_activity "
        "WHERE datname = current_database() AND wait_event_type = 'Lock' "
        f"AND query_start <= clock_timestamp() - interval '{longer_than} s'"
    )[0]


async def eventually(condition, timeout=PATIENCE):
    """`wait_until` that lets the event loop run."""
    return await asyncio.to_thread(wait_until, condition, timeout)
