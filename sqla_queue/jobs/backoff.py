"""How long a failed job waits for its next attempt."""

import math
from collections.abc import Callable

from tenacity import RetryCallState, Retrying, wait_exponential, wait_fixed, wait_random

from sqla_queue import options as check
from sqla_queue.durations import LONGEST, Duration
from sqla_queue.errors import Retry
from sqla_queue.loggers import get_logger

logger = get_logger("sqla_queue.job")

WaitStrategy = Callable[[RetryCallState], float]
Backoff = Duration | WaitStrategy

DEFAULT_MAX_ATTEMPTS = 20
DEFAULT_BACKOFF: WaitStrategy = wait_exponential(max=3600) + wait_random(0, 0.5)

_RETRYING = Retrying()


def wait_strategy(backoff: Backoff | None) -> WaitStrategy:
    if backoff is None:
        return DEFAULT_BACKOFF
    return backoff if callable(backoff) else wait_fixed(check.seconds(backoff, "backoff"))


def delay_after(strategy: WaitStrategy, attempt: int, error: BaseException) -> float:
    """Seconds to wait after `attempt` failed with `error`."""
    state = RetryCallState(_RETRYING, None, (), {})
    state.attempt_number = attempt
    state.set_exception((type(error), error, error.__traceback__))
    try:
        if isinstance(error, Retry) and error.delay is not None:
            return error.delay.total_seconds()
        delay = float(strategy(state))
        if math.isnan(delay):
            raise ValueError("The delay is not a number")
    except BaseException:
        # The failure must be recorded even if the application's strategy is broken.
        logger.exception("The backoff strategy %r failed; using the default", strategy)
        return DEFAULT_BACKOFF(state)
    return max(0.0, min(LONGEST, delay))
