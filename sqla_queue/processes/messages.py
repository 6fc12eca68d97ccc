"""What a worker and the process that watches it tell each other, over a socket pair."""

from dataclasses import dataclass

from sqla_queue.schema.columns import Key


@dataclass(frozen=True)
class Hello:
    """The worker introduces itself, before its first claim."""

    name: str
    lease: float


@dataclass(frozen=True)
class Pulse:
    """The worker is still renewing its own leases."""

    tokens: set[int]
    """The tokens of all the claims that the worker holds."""
    schemas: set[str | None]
    """The schemas that it holds them in."""


@dataclass(frozen=True)
class Serving:
    """The schemas in which the worker may hold jobs of one queue.

    The watcher cannot ask the application itself: a fork must not use its parent's connections.
    """

    queue: int
    table: str
    schemas: list[str]


@dataclass(frozen=True)
class TimedJob:
    key: Key
    token: int
    attempt: int


@dataclass(frozen=True)
class Began:
    """A handler that has a timeout was called, or goes on after waiting for a connection."""

    run: int
    table: str
    task: str
    timeout: float
    left: float
    jobs: list[TimedJob]


@dataclass(frozen=True)
class Returned:
    """A handler's timeout has stopped running: it returned, or waits for a connection."""

    run: int


@dataclass(frozen=True)
class Retiring:
    """The worker claims no more jobs, and wants to be replaced."""

    reason: str


@dataclass(frozen=True)
class LifespanFailed:
    """The worker is about to exit with this error, which its replacement would meet too."""

    cause: str


@dataclass(frozen=True)
class Goodbye:
    """The worker has stopped in good order. Exit code 0 is no proof: a handler can cause it."""


@dataclass(frozen=True)
class Stop:
    now: bool


Report = Hello | Pulse | Serving | Began | Returned | Retiring | LifespanFailed | Goodbye
