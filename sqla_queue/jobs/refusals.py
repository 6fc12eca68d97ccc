"""Rows whose writes the database refuses, as a constraint, a trigger or a policy may.

A refused batch is narrowed down to the rows at fault, and the rest is written. A refused row is
then made dead with the database's message. If that write is refused too, the row is passed over,
and tried again after a growing pause.

A rule that refuses every row looks the same at first, and must not kill a whole queue. So a row is
blamed, and made dead, only once the same write has succeeded for other rows.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.codec.failures import Failure
from sqla_queue.db.expressions import still_has_status
from sqla_queue.db.keys import id_of
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.sqlstate import is_about_a_row, is_conflict, is_refusal, is_rule, reason_of
from sqla_queue.jobs import fencing
from sqla_queue.jobs.failure_log import log_deaths, logger
from sqla_queue.jobs.fencing import Claim
from sqla_queue.jobs.presence import RefusalReport
from sqla_queue.jobs.retry import Requeue, requeue_all
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.status import Status

C = TypeVar("C", bound=Claim)

Block = Callable[[], AbstractContextManager[Connection]]
"""Opens a transaction or a savepoint."""

MOST_REFUSED = 10_000
"""Beyond this many rows at one stage, the fault is taken for the table's, and the stage waits."""
CONFLICT_TRIES = 3
"""A trigger that reports a conflict asks for another try. Only if it keeps on is it refusing."""
_MOST_CREDIT = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_TRIED_TOGETHER, _REST_PER_ROW = 20, 0.05
_LOGGED_PER_MINUTE = 10
_MOST_REPORTED = 5


@dataclass(eq=False)
class Refused(Generic[C]):
    claim: C
    error: Exception
    message: str
    passes_before: float
    """How many rows had passed its stage at its first refusal. Infinite if that proves nothing."""
    since: float
    pause: float = _FIRST_PAUSE / 2
    retry_at: float = 0.0
    is_blamed: bool = False


Bury = Callable[[Refused[C]], bool | None]
"""Makes a row dead. It returns false if that is refused too, and `None` if it is to be repeated."""


class Refusals(Generic[C]):
    """The rows that are passed over at one stage of a job's life, such as its claim.

    The last rows of a backlog have no others after them. So the rows that passed earlier give a
    little credit, on which as many are blamed at once. A stage with infinite `credit` needs no
    proof.
    """

    def __init__(self, c: QueueColumns, stage: str, *, credit: float = 0) -> None:
        self._columns = c
        self._stage = stage
        self._credit = credit
        self._rows: dict[C, Refused[C]] = {}
        self.passes = 0
        """The rows that have passed this stage. Callers add those that they write themselves."""
        self.latest_error: Exception | None = None
        self._credited = 0
        self._rest_until = 0.0
        self._minute_ends_at, self._logged = 0.0, 0

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, claim: C) -> bool:
        return claim in self._rows

    @property
    def rows(self) -> list[Refused[C]]:
        """Any thread may read this."""
        return list(self._rows.values())

    @property
    def claims(self) -> list[C]:
        return list(self._rows)

    @property
    def unproven(self) -> list[Refused[C]]:
        """The rows since whose refusal no other has passed, so that all may be refused."""
        return [e for e in self.rows if not (e.is_blamed or self._may_be_judged(e))]

    def forget(self, claim: C) -> None:
        self._rows.pop(claim, None)

    def keep_only(self, claims: Collection[C]) -> None:
        for claim in set(self._rows).difference(claims) if self._rows else ():
            self.forget(claim)

    def due(self) -> list[C]:
        """A few rows to try again now. However many are refused, they get little of the time."""
        if not self._rows or (now := time.monotonic()) < self._rest_until:
            return []
        due = sorted(
            (each for each in self.rows if each.retry_at <= now or self._may_be_judged(each)),
            key=lambda each: each.retry_at,
        )
        if not due:
            self._rest_until = now + _FIRST_PAUSE
        return [each.claim for each in due[:_TRIED_TOGETHER]]

    def unjudged(self) -> list[C]:
        """The rows that are worth a last try, as others have passed since their refusal."""
        return [each.claim for each in self.rows if self._may_be_judged(each)]

    def attempt(
        self,
        claims: Sequence[C],
        write: Callable[[list[C]], int],
        bury: Bury[C] | None = None,
        *,
        grace: float = 0.0,
    ) -> int:
        """Write what can be written, pass over the rest, and return how many were refused.

        `write` is all or nothing, and returns the number of rows that it wrote. `bury` is called
        for a row that is to blame, but not until it has been refused for `grace` seconds.
        """
        began, known = time.monotonic(), set(filter(self._rows.__contains__, claims))
        if not (refused := self._narrow(claims, write, began)):
            return 0
        if bury:
            suspects = [e for e in refused if not e.is_blamed and began >= e.since + grace]
            for each in self._to_blame(suspects):
                # It is tried once more, as others may have passed only because the rule is gone.
                if self._narrow([each.claim], write, began):
                    is_dead = is_refusal(each.error) and bury(each)
                    each.is_blamed = is_dead is not None
                    if is_dead:
                        self.forget(each.claim)
        now = time.monotonic()
        for each in refused:
            each.pause = min(2 * each.pause, _LONGEST_PAUSE)
            each.retry_at = now + each.pause
            if each.claim in self._rows and each.claim not in known:
                self._log(each)
        self._rest_until = now + min(len(refused), _TRIED_TOGETHER) * _REST_PER_ROW
        return len(refused)

    def take_credit(self, rows: int = 1) -> bool:
        """Whether enough rows have passed lately to blame this many, which uses that credit up."""
        earned, self._credited = self.passes - self._credited, self.passes
        self._credit = max(self._credit, min(self._credit + earned, _MOST_CREDIT))
        if has_credit := rows <= self._credit:
            self._credit -= rows
        return has_credit

    def _to_blame(self, suspects: list[Refused[C]]) -> list[Refused[C]]:
        # A fault within a trigger, such as a missing table, is most likely one for every row.
        unproven = [e for e in suspects if is_rule(e.error) and not self._can_be_blamed(e)]
        if unproven and not self.take_credit(sum(not each.is_blamed for each in self.rows)):
            unproven = []
        return [*filter(self._can_be_blamed, suspects), *unproven]

    def _can_be_blamed(self, refused: Refused[C]) -> bool:
        return not refused.is_blamed and self.passes > refused.passes_before

    def _may_be_judged(self, refused: Refused[C]) -> bool:
        """Have other rows passed since its refusal, so that another try would show the cause?"""
        return not refused.is_blamed and self.passes != refused.passes_before

    def _narrow(
        self, claims: Sequence[C], write: Callable[[list[C]], int], began: float
    ) -> list[Refused[C]]:
        passes, refused, has_given_way = self.passes, [], False

        def write_part(part: list[C]) -> None:
            nonlocal has_given_way
            self.passes += (written := _despite_conflicts(write, part))
            for claim in part if self._rows else ():
                has_given_way |= bool(self._rows.pop(claim, None) and written)

        failed = narrow(claims, write_part, is_about_a_row)
        # A refused row has passed, so the rule may be gone. Should it come back, the rows that
        # passed meanwhile are no evidence against those that have not been tried since.
        for each in self._rows.values() if has_given_way else ():
            each.passes_before = math.inf
        for claim, error in failed:
            message = f"The database refused {self._stage}: {reason_of(error)}"
            each = self._rows.setdefault(claim, Refused(claim, error, message, passes, began))
            each.passes_before = min(each.passes_before, passes)
            # The traceback would keep the whole batch alive, with its payloads.
            each.error, each.message = _without_tracebacks(error), message
            self.latest_error = error
            refused.append(each)
        return refused

    def _log(self, refused: Refused[C]) -> None:
        if (now := time.monotonic()) > self._minute_ends_at:
            self._minute_ends_at, self._logged = now + 60, 0
        self._logged += 1
        if self._logged > _LOGGED_PER_MINUTE:
            return
        more = "; any more in this minute are left to `sqla-queue doctor`"
        logger.error(
            "Job %s in %s: %s%s",
            *(id_of(refused.claim.key), self._columns.table.name, refused.message),
            more if self._logged == _LOGGED_PER_MINUTE else "",
            extra={"job_id": id_of(refused.claim.key)},
        )


class RefusedRows:
    """What one worker, or one process that claims, passes over in a queue."""

    def __init__(self, c: QueueColumns) -> None:
        self.claim = Refusals[Claim](c, "its claim")
        self.relabelling = Refusals[Claim](c, "its move to another lane", credit=_MOST_CREDIT)
        self.routing = Refusals[Claim](c, "its move to its task's queue", credit=_MOST_CREDIT)
        self.key_freeing = Refusals[Claim](c, "the freeing of its unique key")
        self.outcome = Refusals[Any](c, "its outcome", credit=_MOST_CREDIT)
        self.progress = Refusals[Any](c, "its progress")
        self.renewal = Refusals[Any](c, "its lease's renewal", credit=_MOST_CREDIT)
        self.release = Refusals[Claim](c, "a write that waiting jobs need")
        self.reclaim = Refusals[Claim](c, "its return to the queue", credit=_MOST_CREDIT)

    @property
    def rows(self) -> list[Refused[Claim]]:
        return [each for stage in vars(self).values() for each in stage.rows]

    def report(self) -> list[RefusalReport]:
        """The commonest causes, for the worker's presence entry."""
        by_message = defaultdict(list)
        for each in self.rows:
            by_message[Failure.of(each.message).message].append(each.claim)
        commonest = sorted(by_message.items(), key=lambda item: -len(item[1]))[:_MOST_REPORTED]
        return [
            RefusalReport(
                message, len(claims), [str(id_of(c.key)) for c in claims[:_MOST_REPORTED]]
            )
            for message, claims in commonest
        ]


def bury(block: Block, c: QueueColumns, status: str, refused: Refused[C]) -> bool | None:
    requeue = Requeue(None, Failure.of(refused.message), fatal=True)
    if is_dead := end(block, c, status, refused.claim, requeue):
        with block() as connection:
            log_deaths(connection, c, {refused.claim.key: Status.DEAD})
    return is_dead


def end(block: Block, c: QueueColumns, status: str, claim: Claim, requeue: Requeue) -> bool | None:
    """Write this in place of what was refused, and return whether the database allowed it.

    The answer is `None` if the row is locked, or no longer has this status.
    """
    unlocked = fencing.lock(c, skip_locked=True).where(still_has_status(c, status))
    try:
        with block() as connection:
            if not connection.scalar(unlocked, fencing.claim_parameters(c, [claim])):
                return None
            requeue_all(connection, c, [claim], [requeue])
    except DBAPIError as error:
        if not is_about_a_row(error):
            raise
        return False
    return True


def _despite_conflicts(write: Callable[[list[C]], int], claims: list[C]) -> int:
    for _ in range(CONFLICT_TRIES - 1):
        try:
            return write(claims)
        except DBAPIError as error:
            if not (is_conflict(error) and is_rule(error)):
                raise
    return write(claims)


def _without_tracebacks(error: Exception) -> Exception:
    cause: BaseException | None = error
    while cause is not None:
        cause.__traceback__, cause = None, cause.__cause__
    return error
