"""What a worker and the process that watches it tell each other, over a socket pair."""

from dataclasses import dataclass

from sqla_queue.schema.columns import Key


@dataclass(frozen=True)
class Hello:
    """Comes before its first claim."""

    name: str
    lease: float


@dataclass(frozen=True)
class Pulse:
    """It is renewing its own leases."""

    tokens: set[int]
    """Those of all the claims that it knows of."""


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
    """Its timeout no longer runs."""

    run: int


@dataclass(frozen=True)
class Retiring:
    """It claims no more, and wants to be replaced."""

    reason: str


@dataclass(frozen=True)
class Stop:
    now: bool


Report = Hello | Pulse | Began | Returned | Retiring
