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


async def eventually(condition, timeout=PATIENCE):
    """`wait_until` that lets the event loop run."""
    return await asyncio.to_thread(wait_until, condition, timeout)
