"""Finding the rows that make a claim fail, so that later claims can pass over them.

They are found by trial claims, which are rolled back. Real claims are therefore always made in the
usual way, under the usual limits, and differ only in leaving those rows out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import CTE, Update, select
from sqlalchemy.exc import DBAPIError

from sqla_queue.db.expressions import AnyRow, AnySelect
from sqla_queue.db.keys import key_parameters
from sqla_queue.db.narrowing import check_constraints_at_once
from sqla_queue.db.sqlstate import is_about_a_row, is_conflict
from sqla_queue.jobs.claim import is_picked
from sqla_queue.jobs.fencing import Claim, HeldClaim, claim_parameters
from sqla_queue.jobs.refusals import CONFLICT_TRIES, MOST_REFUSED, Block, Refusals, bury
from sqla_queue.schema.columns import QueueColumns

T = TypeVar("T")

_MOST_VAIN_SEARCHES = 3


class _TrialOver(Exception):
    """Rolls a trial back."""


class RefusedClaims:
    """`claim_given` is the claim of the rows of `claim.pick_given()`, with its `parameters`.

    With `owns_transaction`, `block` opens a whole transaction, so that a trial may check deferred
    constraints. In the application's transaction, that would check the application's writes too.
    """

    def __init__(
        self,
        c: QueueColumns,
        refusals: Refusals[Claim],
        block: Block,
        claim_given: Callable[[], Update],
        parameters: Mapping[str, Any],
        *,
        owns_transaction: bool = False,
    ) -> None:
        self._columns = c
        self._refusals = refusals
        self._block = block
        self._claim_given = claim_given
        self._parameters = parameters
        self._owns_transaction = owns_transaction
        self._conflicts = (0, 0)
        """The count of passes at the last failed claim, and how many in a row have failed."""
        self._vain_searches = (0, 0)
        """The count of passes after the last search, and how many in a row found nothing."""

    def retry(self, claims: list[Claim]) -> None:
        self._attempt(claims, self._try)

    def find(self, error: DBAPIError, picked: Callable[[], Iterable[AnyRow]]) -> None:
        """Pass over the rows that caused a claim's error, or raise it if no row did.

        `picked` gives the rows of `claims_of()` for what that claim would pick now.
        """
        if not is_about_a_row(error) or len(self._refusals) >= MOST_REFUSED:
            raise error
        passes, conflicts = self._conflicts
        conflicts = 1 + (conflicts if passes == self._refusals.passes else 0)
        self._conflicts = (self._refusals.passes, conflicts)
        if is_conflict(error) and conflicts < CONFLICT_TRIES:
            return
        self._try([])  # a trigger for each statement raises even here, and no row is at fault
        claims, passes_before = as_claims(picked()), self._refusals.passes
        # Rows that pass in separate trials may still clash with each other, as in a unique index.
        is_found = self._attempt(claims, self._try) or self._attempt(claims, self._side_by_side())
        # Another worker may have dealt with the row meanwhile, but not time after time.
        passes, vain = self._vain_searches
        vain = 0 if is_found else 1 + (vain if passes == passes_before else 0)
        self._vain_searches = (self._refusals.passes, vain)
        if vain >= _MOST_VAIN_SEARCHES:
            raise error

    def despite(
        self, claim: Callable[[], Sequence[T]], picked: Callable[[], Iterable[AnyRow]]
    ) -> Sequence[T]:
        """Repeat a claim, which undoes itself if it fails, without the rows that are refused."""
        if self._refusals:
            self.retry(self._refusals.due())
        while True:
            try:
                rows = claim()
            except DBAPIError as error:
                self.find(error, picked)
            else:
                self._refusals.passes += len(rows)
                return rows

    def _attempt(self, claims: list[Claim], trial: Callable[[list[Claim]], int]) -> int:
        return self._refusals.attempt(
            claims, trial, partial(bury, self._block, self._columns, "pending")
        )

    def _try(self, claims: list[Claim]) -> int:
        parameters = {**self._parameters, **claim_parameters(self._columns, claims)}
        with suppress(_TrialOver), self._block() as connection:
            count = connection.execute(self._claim_given(), parameters).rowcount
            if self._owns_transaction:
                check_constraints_at_once(connection)
            raise _TrialOver
        return count

    def _side_by_side(self) -> Callable[[list[Claim]], int]:
        passed: list[Claim] = []

        def trial(claims: list[Claim]) -> int:
            count = self._try(passed + claims) - len(passed)
            passed.extend(claims)
            return max(count, 0)

        return trial


def claims_of(c: QueueColumns, picked: CTE) -> AnySelect:
    """Select the key and token of picked rows. A pending row normally has no token."""
    return select(*c.keys, c.claim_token).where(is_picked(c, picked))


def as_claims(rows: Iterable[AnyRow]) -> list[Claim]:
    return [HeldClaim(tuple(key), token) for *key, token in rows]


def passed_over(c: QueueColumns, *stages: Refusals[Claim]) -> dict[str, Any]:
    """The parameters of `is_not_among(c, "passed_over")`."""
    keys = [claim.key for stage in stages for claim in stage.claims]
    return key_parameters("passed_over", c, keys)
