"""Calling a handler and deciding its jobs' outcomes. Nothing that it raises gets out."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any

from sqlalchemy.util import greenlet_spawn

from sqla_queue.codec import jsonb
from sqla_queue.codec.failures import Failure, unwrapped
from sqla_queue.errors import Retry, Snooze
from sqla_queue.handling import batches, own_columns, returned
from sqla_queue.handling.around import Around, AroundHook
from sqla_queue.handling.claims import CompletionImpossible
from sqla_queue.handling.context import AsyncContext, Context, JobContext
from sqla_queue.handling.environment import Environment, current_transaction
from sqla_queue.handling.failures import CommitRefused, explained, free_retry_delay, is_free
from sqla_queue.handling.handler import Handler
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.loading import Loader
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.retry_on import ends_any_job
from sqla_queue.handling.shared_loads import Wanted
from sqla_queue.handling.steps import Suspended
from sqla_queue.handling.timeout import Timeout
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs.backoff import delay_after
from sqla_queue.jobs.failure_log import log_failure, logger

Jobs = Sequence[ClaimedJob]


class Runner:
    """Runs the jobs of one handler: one at a time, or several for a batch handler."""

    def __init__(
        self, handler: Handler, hooks: Sequence[AroundHook], environment: Environment
    ) -> None:
        self.handler = handler
        self.environment = environment
        self._hooks = hooks
        self._loader = Loader()
        self._commits = environment.commits if handler.commits is None else handler.commits
        self._needs_context = handler.needs_context or bool(hooks or environment.scoped)

    @property
    def loads_ahead(self) -> bool:
        """Can a job's rows be loaded before it starts? Not if a hook or a batch may delay it."""
        return bool(self._loader.shared) and not (
            self.environment.has_hooks or self.handler.batch_size
        )

    def wanted_ahead(self, jobs: Jobs) -> Sequence[Wanted]:
        if self.loads_ahead:
            return self._loader.wanted_by(self.handler.stored_keys(jobs[0]))
        return ()

    def run(self, jobs: Jobs, declined: JobTransaction | None = None) -> JobTransaction | None:
        """Give the jobs their outcomes, or return a transaction that has deferred its commit.

        If the committer declines that, call this again with the transaction.
        """
        handler = self.handler
        if not self._needs_context:
            try:
                self._returned(jobs, handler.function(**handler.arguments(jobs, None)))
            except BaseException as error:
                self._raised(jobs, error, None)
            return None
        parts = [declined.jobs] if declined else self._parts(jobs)
        while parts:
            part = parts.pop()
            transaction, declined = declined or self._begin(part), None
            try:  # with variables of its own, so that one tenant's don't reach the next
                copy_context().run(self._call, transaction, not parts)
            except BaseException as error:
                parts += reversed(self._raised(part, error, transaction))
        return transaction if transaction.completion.deferred else None

    async def run_async(
        self, jobs: Jobs, declined: JobTransaction | None = None
    ) -> JobTransaction | None:
        handler = self.handler
        if not self._needs_context:
            try:
                self._returned(jobs, await handler.function(**handler.arguments(jobs, None)))
            except BaseException as error:
                self._raised(jobs, error, None)
            return None
        parts = [declined.jobs] if declined else self._parts(jobs)
        is_divided = len(parts) > 1
        while parts:
            part = parts.pop()
            transaction, declined = declined or self._begin(part), None
            call = self._try_async(transaction, not parts)
            # A task has variables of its own, so that one tenant's don't reach the next.
            parts += reversed(await (_in_task(call) if is_divided else call))
        return transaction if transaction.completion.deferred else None

    def fail(self, jobs: Jobs, error: BaseException) -> None:
        """The last resort, for a run that has gone wrong in a way that nothing else deals with."""
        for job in jobs:
            if not job.is_stored:
                job.forget_outcome()
                if not job.cancelled:
                    self._use_up_attempt(job, error, is_fatal=ends_any_job(error))

    def _parts(self, jobs: Jobs) -> list[Jobs]:
        """Split a batch into one handler call per tenant. Reversed, as the caller pops them."""
        if len(jobs) == 1 or self.handler.mixes_tenants:
            return [jobs]
        return [*reversed(batches.by_tenant(jobs, self.environment.trace_headers))]

    def _begin(self, jobs: Jobs) -> JobTransaction:
        timeout = Timeout(self.handler.timeout)
        return JobTransaction(
            self.environment,
            jobs,
            timeout,
            self._loader,
            commits=self._commits,
            handler=self.handler,
        )

    def _call(self, transaction: JobTransaction, is_last: bool) -> None:
        context = Context(transaction)
        current_transaction.set(transaction)
        try:
            if transaction.jobs[0].task in self.environment.reading_columns:
                own_columns.read_ahead(transaction)
            with self._around(context), _Explaining(transaction):
                if transaction.completion.deferred:
                    transaction.completion.complete()
                    return
                first = (context,) if self.handler.takes_context else ()
                result = self.handler.function(*first, **self._arguments(transaction))
                if self._end(transaction, result, is_last):
                    transaction.completion.complete()
        finally:
            transaction.close()

    async def _try_async(self, transaction: JobTransaction, is_last: bool) -> Sequence[Jobs]:
        outside = current_transaction.set(transaction)
        try:
            await self._call_async(transaction, is_last)
        except BaseException as error:
            return self._raised(transaction.jobs, error, transaction)
        finally:
            current_transaction.reset(outside)
        return ()

    async def _call_async(self, transaction: JobTransaction, is_last: bool) -> None:
        context = AsyncContext(transaction)
        try:
            if transaction.jobs[0].task in self.environment.reading_columns:
                await greenlet_spawn(own_columns.read_ahead, transaction)
            async with self._around(context):
                with _Explaining(transaction):
                    if not transaction.completion.deferred:
                        call = self._await_handler(transaction, context)
                        is_timed = self.handler.timeout
                        result = await (transaction.timeout.bound(call) if is_timed else call)
                        if not self._end(transaction, result, is_last):
                            return
                    await greenlet_spawn(transaction.completion.complete)
        finally:
            await transaction.close_async()

    async def _await_handler(self, transaction: JobTransaction, context: AsyncContext) -> object:
        if self.handler.loads_instances:
            arguments = await greenlet_spawn(self._arguments, transaction)
        else:
            arguments = self._arguments(transaction)
        first = (context,) if self.handler.takes_context else ()
        transaction.task = asyncio.current_task()
        return await self.handler.function(*first, **arguments)

    def _arguments(self, transaction: JobTransaction) -> dict[str, Any]:
        transaction.claims.refuse_cancelled()
        loading = transaction if self.handler.loads_instances else None
        return self.handler.arguments(transaction.jobs, loading)

    def _around(self, context: JobContext[Any]) -> Around | nullcontext[None]:
        # A run that comes back with a deferred commit has already left its hooks.
        if not self._hooks or context._transaction.completion.deferred:
            return nullcontext()
        return Around(self._hooks, context)

    def _end(self, transaction: JobTransaction, result: object, is_last: bool) -> bool:
        if transaction.timeout.has_passed:
            raise TimeoutError
        self._returned(transaction.jobs, result)
        # The application's hooks are left only after the commit.
        return transaction.completion.begin(may_defer=is_last and not self.environment.has_hooks)

    def _returned(self, jobs: Jobs, result: object) -> None:
        if result is not None:
            self._keep(jobs, result)
        for job in jobs:
            job.is_ending = True
            if job.cancelled:  # it may have returned early for that reason
                job.hand_back()

    def _keep(self, jobs: Jobs, result: object) -> None:
        returned.check_has_run(result, self.handler.name)
        if self.handler.batch_size is None:
            jobs[0].result = self._encode(result)
            return
        each = returned.for_each_item(result, len(jobs), self.handler.name)
        for job, own in zip(jobs, each, strict=True):
            if isinstance(own, BaseException):
                self._requeue(job, unwrapped(own, self.handler.retry_on.excludes), None)
            elif own is not None:
                job.result = self._encode(own)

    def _encode(self, result: object) -> str:
        try:
            return jsonb.encode(result, self.handler.max_payload_size).decode()
        except jsonb.Unstorable as error:
            # The work is done. Failing the job would only do it again.
            logger.warning("The result of %s was not kept: it %s", self.handler.name, error)
            return jsonb.encode({returned.NOT_KEPT: Failure.of(f"It {error}").message}).decode()

    def _raised(
        self, jobs: Jobs, error: BaseException, transaction: JobTransaction | None
    ) -> Sequence[Jobs]:
        """Requeue the jobs, or return the parts of them to run again now. This never raises."""
        try:
            error = unwrapped(error, self.handler.retry_on.excludes)
            return self._judge(jobs, error, transaction)
        except BaseException:  # even reading an attribute of the application's error may raise
            logger.debug("An error of %s could not be examined", self.handler.name, exc_info=True)
            self.fail(jobs, error)
            return ()

    def _judge(
        self, jobs: Jobs, error: BaseException, transaction: JobTransaction | None
    ) -> Sequence[Jobs]:
        if any(job.is_stored for job in jobs):
            logger.error("An error followed the commit of %s", self.handler.name, exc_info=error)
            return ()
        for job in jobs:
            job.forget_outcome()
        if isinstance(error, Suspended):
            jobs[0].sleep(error.seconds, may_be_woken=error.may_be_woken)
            return ()
        timed_out = bool(
            transaction and transaction.timeout.has_passed and not transaction.completion.has_begun
        )
        if timed_out:
            cause, error = error, TimeoutError(f"Timed out after {self.handler.timeout:g} seconds")
            error.__cause__ = cause
        going = [job for job in jobs if not job.cancelled]
        if isinstance(error, RowChanged):
            for job in going:
                job.reruns += 1
            return [going] if going else ()
        is_blameless = transaction is not None and is_free(error, transaction)
        concerns_all = (
            timed_out or is_blameless or isinstance(error, Snooze | Retry | CommitRefused)
        )
        if len(jobs) > 1 and not concerns_all:
            # Halving finds one bad item among n in about 2 log n calls.
            half = len(going) // 2
            return [part for part in (going[:half], going[half:]) if part]
        for job in going:
            if is_blameless:
                job.postpone(free_retry_delay(error), Failure.of(error))
            else:
                self._requeue(job, error, transaction)
        return ()

    def _requeue(
        self, job: ClaimedJob, error: BaseException, transaction: JobTransaction | None
    ) -> None:
        if isinstance(error, CompletionImpossible):
            job.postpone(error.delay.total_seconds(), Failure.of(error.__cause__ or error))
            logger.warning("Job %s (%s) will run again: %s", job.id, job.task, error)
        elif isinstance(error, Snooze):
            job.postpone(error.delay.total_seconds())
        else:
            is_fatal = self.handler.retry_on.is_fatal(error, transaction)
            self._use_up_attempt(job, error, is_fatal=is_fatal)

    def _use_up_attempt(self, job: ClaimedJob, error: BaseException, *, is_fatal: bool) -> None:
        delay = delay_after(self.handler.backoff, job.attempt, error)
        job.fail(Failure.of(error), delay, fatal=is_fatal)
        log_failure(job, error, is_fatal=is_fatal)


async def _in_task(call: Coroutine[Any, Any, Sequence[Jobs]]) -> Sequence[Jobs]:
    """Cancelling the caller cancels the task, which still gives its jobs their outcomes."""
    task = asyncio.create_task(call)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
    return await task


class _Explaining(AbstractContextManager[None]):
    """Inside the hooks, so that they see the error which the job fails with."""

    def __init__(self, transaction: JobTransaction) -> None:
        self._transaction = transaction

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (better := explained(error, self._transaction)) is error:
            return
        context = better.__context__
        try:
            raise better
        finally:
            # Raising a group's member here would replace its own context with the group.
            BaseException.__setattr__(better, "__context__", context)
