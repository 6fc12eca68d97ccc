"""Making the application's scoped session stand for `ctx.session` inside a handler."""

from typing import Any

from sqlalchemy.ext.asyncio import async_scoped_session
from sqlalchemy.orm import scoped_session

from sqla_queue.errors import TransactionError
from sqla_queue.handling.environment import current_transaction
from sqla_queue.handling.transaction import JobTransaction

Scoped = scoped_session[Any] | async_scoped_session[Any]


def join_jobs(scoped: Scoped) -> None:
    if not isinstance(scoped.registry, _Registry):
        scoped.registry = _Registry(scoped)  # type: ignore[assignment]


class _Registry:
    """Outside a job, it is the registry that the scoped session had."""

    def __init__(self, scoped: Scoped) -> None:
        self._scoped = scoped
        self._usual = scoped.registry

    def __call__(self) -> Any:
        if (transaction := self._transaction()) is None:
            return self._usual()
        if isinstance(self._scoped, scoped_session):
            return transaction.sync_session
        if not transaction.environment.is_async:
            raise TransactionError(
                "An async_scoped_session cannot join the transaction of a `def` handler. "
                "Declare the handler with `async def`, or use ctx.session"
            )
        return transaction.session

    def has(self) -> bool:
        transaction = self._transaction()
        return self._usual.has() if transaction is None else transaction.is_open

    def clear(self) -> None:
        if self._transaction() is None:
            self._usual.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def _transaction(self) -> JobTransaction | None:
        transaction = current_transaction.get()
        if transaction is None or transaction.has_ended:
            return None
        return transaction if self._scoped in transaction.environment.scoped else None
