"""What the doctor reports."""

from dataclasses import dataclass, field
from enum import StrEnum


class Severity(StrEnum):
    WARNING = "warning"
    """Jobs run, but this gets worse if it is left."""
    CRITICAL = "critical"
    """Some jobs are not being run."""


@dataclass(frozen=True)
class Finding:
    code: str
    """A stable name, such as `vacuum_held_back`."""
    severity: Severity
    summary: str
    remedy: str


@dataclass(frozen=True)
class Reading:
    """Something measured, whether or not it is a problem."""

    name: str
    """A stable name, such as `dead_tuples`."""
    title: str
    summary: str
    values: dict[str, float | str | None]
    """The figures in `summary`, in bytes and seconds. `None` for what could not be seen."""
    is_sign: bool | None = None
    """For the four signs of outgrowing PostgreSQL, whether this one holds. Otherwise `None`."""


@dataclass
class Diagnosis:
    table: str
    readings: list[Reading] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The most severe first."""
    unseen: list[str] = field(default_factory=list)
    """What could not be checked, and why."""

    @property
    def is_healthy(self) -> bool:
        return not self.findings

    @property
    def signs(self) -> list[Reading]:
        """The signs of outgrowing PostgreSQL that hold."""
        return [reading for reading in self.readings if reading.is_sign]

    @property
    def advises_broker(self) -> bool:
        return len(self.signs) >= 2
