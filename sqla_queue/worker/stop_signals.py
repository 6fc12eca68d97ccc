"""Stopping on SIGTERM and SIGINT."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def stopping_on_signals(stop: Callable[[bool], None]) -> Iterator[None]:
    """Call `stop(False)` on the first signal, and `stop(True)` on any later one."""
    received: list[int] = []
    pid = os.getpid()

    def on_signal(number: int, _: object) -> None:
        # A process that a handler forked inherits this function, but should die as usual.
        if os.getpid() != pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        received.append(number)
        stop(len(received) > 1)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
            # A supervisor starts its children with these signals blocked.
            if sys.platform != "win32":
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
