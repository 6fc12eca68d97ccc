"""What enqueueing returns."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True, weakref_slot=True)
class JobHandle:
    """A job that was enqueued."""

    task: str
    id: int | None = None
    """Known once the session has flushed or committed."""
    duplicate: bool = False
    """Whether an equal unique job existed. Then `id` is that job's."""


@dataclass(eq=False, slots=True, repr=False)
class JobBatch:
    """The jobs of one `enqueue_many()`, in order. Pass it to `using(after=...)` for a callback."""

    ids: "array[int]" = field(default_factory=lambda: array("q"))

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def __repr__(self) -> str:
        return f"<JobBatch of {len(self):,} jobs>"
