"""The handlers of dead hooks, whose jobs carry a copy of a dead job. See `jobs/dead_hooks.py`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from sqla_queue.codec.references import Reference
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import Abort, ArgumentError, LeaseLost
from sqla_queue.handling.handler import ITEM, Handler, HandlerOptions
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.models import model_of
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs.dead_hooks import copied_payload, copied_row
from sqla_queue.jobs.failure_log import logger
from sqla_queue.queries.records import JobRecord, record_of, with_steps
from sqla_queue.schema.columns import Key

_SKIPPED = "$skipped"
"""In place of a hook's arguments, why it is not called. No parameter can have this name."""


class _HookHandler(Handler):
    loads_instances = True  # which gives `arguments()` a session to read the record with

    def stored_keys(self, job: ClaimedJob) -> dict[str, Any]:
        return {}


class QueueHookHandler(_HookHandler):
    """For `@jobs.on_dead`, which takes the record."""

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        assert transaction is not None
        with _looking(transaction) as session:
            transaction.dead_job = _dead_job(session, transaction)
        return {self._parameters[0].name: transaction.dead_job}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if len(self._parameters) != 1:
            raise self._refusal(
                "must take the dead job's JobRecord, after its optional context, and nothing else"
            )


class TaskHookHandler(_HookHandler):
    """For `@task.on_dead`, which takes what the task took."""

    def __init__(
        self, function: Callable[..., Any], name: str, options: HandlerOptions, task: Handler
    ) -> None:
        self._task = task
        # A batch task or a subscriber stores one item, whatever its parameter is called.
        self._takes_item = type(task) is not Handler
        super().__init__(function, name, options, task.max_payload_size)
        self.function = _skippable(function, is_async=self.is_async)

    @property
    def needs_context(self) -> bool:
        if not self._takes_item:
            _ = self.codec  # resolves the annotations, so that `check()` reports a bad one
        return True

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        assert transaction is not None
        with _looking(transaction) as session:
            transaction.dead_job = _dead_job(session, transaction)
            arguments, references = self._decode(copied_payload(jobs[0].payload))
            for name, reference in references.items():
                stored = arguments[name]
                if not (gone := _gone(session, reference, reference.keys(stored))):
                    continue
                if reference.many:
                    pairs = zip(stored, reference.keys(stored), strict=True)
                    arguments[name] = [each for each, key in pairs if key not in gone]
                elif reference.optional:
                    arguments[name] = None
                else:
                    return self._skip(reference.mapper.class_.__name__, gone.pop())
        if references:
            transaction.load([arguments], references)
        if not self._takes_item:
            return arguments
        item = arguments[ITEM]
        return {self._parameters[0].name: [item] if self._task.batch_size else item}

    def _skip(self, model: str, key: Key) -> dict[str, Any]:
        """A hook whose row is gone ends as done, since no retry could bring the row back."""
        reason = f"{model} {', '.join(map(str, key))} no longer exists"
        message = "The hook %s was skipped: %s. To be called even so, it can take `%s | None`"
        logger.warning(message, self.name, reason, model)
        return {_SKIPPED: reason}

    def _decode(self, payload: bytes) -> tuple[dict[str, Any], dict[str, Reference]]:
        """Read the arguments as the task does or, if they don't fit it, as the hook says."""
        theirs = self._task.codec
        if self._takes_item:
            return theirs.decode(payload), theirs.references
        try:
            arguments = theirs.decode(payload)
        except (Abort, ArgumentError):
            return self.codec.decode(payload), self.codec.references
        ours = self.codec.references
        return arguments, {name: ours.get(name, each) for name, each in theirs.references.items()}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        theirs, ours = self._task._parameters, self._parameters
        if self._takes_item:
            fits = len(ours) == 1
        else:
            takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in ours)
            needs = {
                each.name
                for each in ours
                if each.default is Parameter.empty and each.kind is not Parameter.VAR_KEYWORD
            }
            given = {each.name for each in theirs}
            fits = needs <= given and (takes_any or given <= {each.name for each in ours})
        if not fits:
            raise self._refusal(
                f"must take its task's own arguments ({', '.join(each.name for each in theirs)}), "
                "after its optional context. The job and its error are in ctx.dead_job"
            )


def _skippable(function: Callable[..., Any], *, is_async: bool) -> Callable[..., Any]:
    def call(*context: object, **arguments: object) -> object:
        if _SKIPPED in arguments:
            return {"skipped": arguments[_SKIPPED]}
        return function(*context, **arguments)

    async def call_async(*context: object, **arguments: object) -> object:
        if _SKIPPED in arguments:
            return call(**arguments)
        return await function(*context, **arguments)

    return wraps(function)(call_async if is_async else call)


@contextmanager
def _looking(transaction: JobTransaction) -> Iterator[Session]:
    """Use the job's session before its handler does, without leaving a connection held."""
    session, has_begun = transaction.sync_session, bool(transaction.guards)
    with transaction.timeout.paused():
        yield session
    if not has_begun and internals.is_clean(session):
        transaction.release_connection()


def _dead_job(session: Session, transaction: JobTransaction) -> JobRecord:
    c = transaction.environment.columns.as_jobs
    assert c is not None
    found = connection_for(session, c).execute(copied_row(c), {"hook_id": transaction.jobs[0].id})
    if (row := found.mappings().first()) is None:
        raise LeaseLost("The hook's job is gone, so another worker has run it")
    return with_steps(connection_for(session, c), c, [record_of(c, row)])[0]


def _gone(session: Session, reference: Reference, keys: Sequence[Key]) -> set[Key]:
    """The server compares the keys, as a stored key need not equal the one that it gives back."""
    model, keys = model_of(reference.mapper), list(set(keys))
    count = select(func.count()).select_from(model.mapper).where(model.has_key())
    found = sum(session.execute(count, some).scalar_one() for some in model.key_lists(keys))
    if found in (0, len(keys)):
        return set() if found else set(keys)
    half = len(keys) // 2
    return _gone(session, reference, keys[:half]) | _gone(session, reference, keys[half:])
