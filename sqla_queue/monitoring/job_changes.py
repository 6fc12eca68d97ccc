"""The changes that people make to jobs, on the command line or in the dashboard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sqla_queue.base_queue import BaseQueue


@dataclass(frozen=True, kw_only=True)
class JobChange:
    """A change that people make to jobs: which ones it applies to, and the words for it."""

    verb: str
    """The name of the queue's method, of the command, and of the dashboard's button."""
    past: str
    applies_to: str
    usual_states: Sequence[str]
    """The states of the jobs that it changes when a filter names no status."""
    other_states: Sequence[str] = ()
    """Further states that it changes only when a filter names them."""
    is_irreversible: bool = False

    def fits(self, state: str) -> bool:
        return state in self.usual_states or state in self.other_states

    def method_of(self, queue: BaseQueue) -> Callable[..., int]:
        method: Callable[..., int] = getattr(queue, self.verb)
        return method


class _RunNow(JobChange):
    def method_of(self, queue: BaseQueue) -> Callable[..., int]:
        return partial(RESCHEDULE.method_of(queue), delay=0)


RETRY = JobChange(
    verb="retry",
    past="retried",
    applies_to="dead jobs and those that back off after an error",
    usual_states=["dead"],
    other_states=["pending", "scheduled"],
)
CANCEL = JobChange(
    verb="cancel",
    past="cancelled",
    applies_to="unfinished jobs",
    usual_states=["waiting", "pending", "processing"],
    other_states=["due", "scheduled"],
    is_irreversible=True,
)
DISCARD = JobChange(
    verb="discard",
    past="discarded",
    applies_to="dead jobs",
    usual_states=["dead"],
    is_irreversible=True,
)
RESCHEDULE = JobChange(
    verb="reschedule",
    past="rescheduled",
    applies_to="jobs that wait to run",
    usual_states=["waiting", "pending"],
    other_states=["due", "scheduled"],
    is_irreversible=True,
)
RUN_NOW = _RunNow(
    verb="run now",
    past="brought forward",
    applies_to="scheduled jobs",
    usual_states=["scheduled"],
    is_irreversible=True,
)
JOB_CHANGES = (RETRY, RUN_NOW, RESCHEDULE, CANCEL, DISCARD)


def offered_changes(state: str | None) -> list[str]:
    """The verbs to offer for jobs in this state, or in any. "Run now" also ends a backoff."""
    fitting = (each for each in JOB_CHANGES if state is None or each.fits(state))
    return [each.verb for each in fitting if each is not RETRY or state in (None, "dead")]
