"""A queue in a dict, with a clock that moves only when told: what the real one must agree with."""

from dataclasses import dataclass
from itertools import count

UNFINISHED = ("pending", "processing")

# Outside the model, so that a rollback never hands out a claim's number again.
_events = count()


@dataclass
class Entry:
    priority: int
    max_attempts: int
    due: tuple[int, int]
    """The time, and a count that orders what happened at the same time."""
    status: str = "pending"
    attempts: int = 0
    claim: int | None = None
    expires: int | None = None
    is_cancelled: bool = False
    runs_again: bool = False


class Model:
    def __init__(self):
        self.entries = {}
        self.now = 0

    def enqueue(self, key, priority, max_attempts, delay):
        entry, due = self.entries.get(key), self._after(delay)
        if entry and entry.status == "processing":
            entry.priority, entry.max_attempts, entry.due = priority, max_attempts, due
            entry.runs_again = True
        else:
            self.entries[key] = Entry(priority, max_attempts, due)

    def claim(self, limit, lease):
        """Pairs of a key and its claim, in order."""
        for entry in self.entries.values():
            if entry.status == "processing" and entry.expires < self.now:
                self._end(entry, self._after_failure(entry))
        ready = sorted(
            (-entry.priority, entry.due, key)
            for key, entry in self.entries.items()
            if entry.status == "pending" and entry.due[0] <= self.now
        )
        claims = [(key, next(_events)) for *_, key in ready[:limit]]
        for key, claim in claims:
            entry = self.entries[key]
            entry.status, entry.claim, entry.expires = "processing", claim, self.now + lease
            entry.attempts += 1
        return claims

    def holds(self, key, claim):
        return key in self.entries and self.entries[key].claim == claim

    def heartbeat(self, key, lease):
        self.entries[key].expires = self.now + lease

    def complete(self, key):
        self._end(self.entries[key], "done")

    def fail(self, key, backoff, is_fatal):
        entry = self.entries[key]
        self._end(entry, "dead" if is_fatal else self._after_failure(entry), backoff)

    def release(self, key, delay):
        self.entries[key].attempts -= 1
        self._end(self.entries[key], "pending", delay)

    def cancel(self, key):
        entry = self.entries.get(key)
        if not entry or entry.status not in UNFINISHED:
            return 0
        if entry.status == "processing":
            entry.is_cancelled, entry.runs_again = True, False
        else:
            entry.status = "cancelled"
        return 1

    def retry(self, key):
        entry = self.entries.get(key)
        if entry and entry.status == "dead":
            entry.status, entry.attempts = "pending", 0
        elif not (
            entry and entry.status == "pending" and entry.attempts and entry.due[0] > self.now
        ):
            return 0
        entry.due = self._after(0)
        return 1

    def discard(self, key):
        if key not in self.entries or self.entries[key].status != "dead":
            return 0
        del self.entries[key]
        return 1

    def _end(self, entry, status, delay=None):
        if entry.runs_again:
            entry.status, entry.attempts = "pending", 0
        else:
            entry.status = "cancelled" if entry.is_cancelled else status
            if delay is not None:
                entry.due = self._after(delay)
        entry.claim = entry.expires = None
        entry.is_cancelled = entry.runs_again = False

    def _after_failure(self, entry):
        return "dead" if entry.attempts >= entry.max_attempts else "pending"

    def _after(self, delay):
        return self.now + delay, next(_events)
