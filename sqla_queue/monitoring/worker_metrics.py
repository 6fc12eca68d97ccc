"""`sqla-queue worker --metrics-port`: one address for the metrics of all a worker's processes.

Under a supervisor, this is prometheus-client's multiprocess mode: each child keeps its values in
files, which the supervisor adds up. The files are named for a *seat* rather than a process id. A
new child goes on from the counts of the last in its seat, so replacing children adds no files.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from sqla_queue.base_queue import BaseQueue
from sqla_queue.errors import QueueError
from sqla_queue.extras import needs_extra
from sqla_queue.monitoring import prometheus
from sqla_queue.worker.service import logger

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, start_http_server, values
    from prometheus_client.metrics_core import Metric
    from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead
    from prometheus_client.registry import Collector

_FOLDER = "SQLA_QUEUE_METRICS_FOLDER"
_held_seats: list[IO[str]] = []


@contextmanager
def serving_own(queues: Sequence[BaseQueue], host: str, port: int) -> Iterator[None]:
    prometheus.instrument(*queues)
    with _serving(REGISTRY, host, port):
        yield


@contextmanager
def serving_children(host: str, port: int) -> Iterator[None]:
    """Children that start within the block find their folder in the environment."""
    with tempfile.TemporaryDirectory(prefix="sqla-queue-metrics-") as folder:
        os.environ[_FOLDER] = folder
        registry = CollectorRegistry()
        registry.register(_Children(Path(folder)))
        with _serving(registry, host, port):
            yield


def share_with_supervisor() -> None:
    """In a child, this must be called before the application makes any metric."""
    if folder := os.environ.pop(_FOLDER, None):
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        for seat in (f"seat{number}" for number in count()):
            if lock := _try_to_take(Path(folder, f"{seat}.lock")):
                _held_seats.append(lock)
                break
        pid = os.getpid()
        # A process that a handler forks must not write to the same files.
        values.ValueClass = values.MultiProcessValue(  # type: ignore[no-untyped-call]
            lambda: seat if os.getpid() == pid else os.getpid()
        )


def count_attempts(queues: Sequence[BaseQueue]) -> None:
    """All registries of a child write to the same files, so a second would count twice."""
    prometheus.instrument(*(queue for queue in queues if not prometheus.is_instrumented(queue)))


class _Children(Collector):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def collect(self) -> list[Metric]:
        for seat in self._folder.glob("*.lock"):
            if lock := _try_to_take(seat):
                lock.close()
        return list(MultiProcessCollector(None, str(self._folder)).collect())  # type: ignore[no-untyped-call]


def _try_to_take(seat: Path) -> IO[str] | None:
    """Lock a seat if it is empty, and drop the gauges that count only for live processes."""
    import fcntl  # needs POSIX, as the supervisor does

    lock = seat.open("a")
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark_process_dead(seat.stem, str(seat.parent))  # type: ignore[no-untyped-call]
        return lock
    lock.close()
    return None


@contextmanager
def _serving(registry: CollectorRegistry, host: str, port: int) -> Iterator[None]:
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise QueueError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another "
            "--metrics-port or --metrics-host, and have the application start no server of its own"
        ) from None
    logger.info("Serving metrics at http://%s:%d/metrics", host, server.server_port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
