"""The pending jobs that a worker leaves out of its surveys and claims, as their rows are refused.

While there are none, which is nearly always, the worker runs statements that make no mention of
them. See `jobs/refusals.py` for what becomes of such a job.
"""

from functools import partial
from typing import Any

from sqlalchemy import Executable
from sqlalchemy.exc import DBAPIError

from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.db.expressions import AnyRow
from sqla_queue.db.sqlstate import is_about_a_row
from sqla_queue.jobs.claim import lease_parameters
from sqla_queue.jobs.fencing import Claim, claim_parameters
from sqla_queue.jobs.refusals import MOST_REFUSED, RefusedRows, bury
from sqla_queue.jobs.refused_claims import RefusedClaims, as_claims, passed_over
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.worker.settings import WorkerSettings
from sqla_queue.worker.statements import WorkStatements


class PassingOver:
    def __init__(
        self,
        c: QueueColumns,
        statements: WorkStatements,
        database: ServiceConnection,
        refused: RefusedRows,
        settings: WorkerSettings,
    ) -> None:
        self.refused = refused
        self._columns, self._statements, self._database = c, statements, database
        self._claims = RefusedClaims(
            c,
            refused.claim,
            database.transaction,
            lambda: statements.claim_given,
            lease_parameters(settings.lease, settings.name),
            owns_transaction=True,
        )

    def __bool__(self) -> bool:
        return bool(self.refused.claim or self.refused.relabelling)

    @property
    def parameters(self) -> dict[str, Any]:
        """Add these to a statement's, and take the statement from `WorkStatements.suiting()`."""
        refused = self.refused
        if not (self or refused.routing):
            return {}
        return passed_over(self._columns, refused.claim, refused.relabelling, refused.routing)

    def claim_failed(self, error: DBAPIError, parameters: dict[str, Any]) -> None:
        """Pass over the rows that failed a claim with these parameters, or raise the error."""
        picked = self._statements.suiting(parameters).to_claim
        self._claims.find(error, partial(self._rows, picked, parameters))

    def relabel(self, parameters: dict[str, Any]) -> dict[int, float]:
        """Relabel what can be, and return the earliest due time that was moved to each lane."""
        parameters, moved = parameters | self.parameters, dict[int, float]()
        statements = self._statements.suiting(parameters)
        try:
            moved.update(map(tuple, self._rows(statements.relabel, parameters)))
        except DBAPIError as error:
            if not is_about_a_row(error) or len(self.refused.relabelling) >= MOST_REFUSED:
                raise
            self._relabel(as_claims(self._rows(statements.to_relabel, parameters)), moved)
        else:
            self.refused.relabelling.passes += len(moved)
        return moved

    def retry(self, *, is_last: bool = False) -> bool:
        """Try the rows whose pause is over, and return whether any is no longer passed over."""
        stages = claim, relabelling = self.refused.claim, self.refused.relabelling
        before = sum(map(len, stages))
        self._claims.retry(claim.unjudged() if is_last else claim.due())
        self._relabel(relabelling.unjudged() if is_last else relabelling.due(), {})
        return sum(map(len, stages)) < before

    def _relabel(self, claims: list[Claim], moved: dict[int, float]) -> None:
        c = self._columns

        def write(part: list[Claim]) -> int:
            lanes = self._rows(self._statements.relabel_given, claim_parameters(c, part))
            moved.update((lane, min(due, moved.get(lane, due))) for lane, due in lanes)
            return len(lanes)

        kill = partial(bury, self._database.transaction, c, "pending")
        self.refused.relabelling.attempt(claims, write, kill)

    def _rows(self, statement: Executable, parameters: dict[str, Any]) -> list[AnyRow]:
        with self._database.statement() as connection:
            return list(connection.execute(statement, parameters))
