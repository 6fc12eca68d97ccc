"""Making the application's scoped session stand for `ctx.session` inside a handler."""

from typing import Any

from sqlalchemy.ext.asyncio import async_scoped_session
from sqlalchemy.orm import scoped_session

from sqla_queue.errors import TransactionError
from sqla_queue.handling.environment import current_job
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
        if (job := self._job()) is None:
            return self._usual()
        if isinstance(self._scoped, scoped_session):
            return job.sync_session
        if not job.environment.is_async:
            raise TransactionError(
                "An async_scoped_session cannot join the transaction of a `def` handler. "
                "Declare the handler with `async def`, or use ctx.session"
            )
        return job.session

    def has(self) -> bool:
        job = self._job()
        return self._usual.has() if job is None else job.is_open

    def clear(self) -> None:
        if self._job() is None:
            self._usual.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def _job(self) -> JobTransaction | None:
        job = current_job.get()
        return job if job and not job.has_ended and self._scoped in job.environment.scoped else None
