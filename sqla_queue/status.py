"""The states of a job."""

from enum import StrEnum


class Status(StrEnum):
    """A job's state. Each member equals its string."""

    PENDING = "pending"
    """Runs once its `run_at` has come and a worker is free."""
    WAITING = "waiting"
    """Held back by a serial key or by the jobs that it depends on."""
    PROCESSING = "processing"
    DONE = "done"
    DEAD = "dead"
    """Out of attempts. Stays until somebody retries or discards it."""
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in (Status.DONE, Status.DEAD, Status.CANCELLED)
