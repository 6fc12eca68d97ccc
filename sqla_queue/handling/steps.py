"""Durable steps: calling each once, and giving a later run of the handler what it gave.

Nothing is kept of a handler between runs. It starts from its top each time, and its steps are
matched with the stored ones by name and occurrence. `waits.py` has the steps that end a run.

This code is synchronous. An async handler reaches it through a greenlet, in `step_turns.py`.
"""

import asyncio
import inspect
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from sqlalchemy import Connection
from sqlalchemy.util import await_only

from sqla_queue import options as check
from sqla_queue.codec import hints, raised
from sqla_queue.codec.results import ResultCodec, Unfit, codec_for
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import Abort, ArgumentError, DefinitionError, LeaseLost, TransactionError
from sqla_queue.handling import step_handles
from sqla_queue.handling.failures import CommitRefused, is_database_trouble
from sqla_queue.handling.job_session import refuse_use
from sqla_queue.handling.step_session import StepSession
from sqla_queue.handling.step_turns import StepTurns
from sqla_queue.jobs import steps as stored_steps
from sqla_queue.jobs.steps import CHECKPOINT, Kind, Step

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction

MOST_STEPS = 100_000
MOST_BYTES = 64 * 1024 * 1024
"""For the results of all the steps of a job, which each of its runs has to read."""

_NO_HOOKS = nullcontext()


class Suspended(BaseException):
    """Ends a run so that its job can sleep. `except Exception` doesn't catch it."""

    def __init__(self, step: str, seconds: float, *, may_be_woken: bool) -> None:
        super().__init__(f"The job waits in its step {step!r}")
        self.seconds, self.may_be_woken = seconds, may_be_woken


class _Raised(NamedTuple):
    """A step that has raised, and that is called again unless the handler acts on the error."""

    step: Step
    ended: float
    unaware: set[object]
    """The asyncio tasks that ran beside it, whose own steps don't follow from its error."""


class Steps:
    """The steps of one run."""

    def __init__(self, transaction: "JobTransaction") -> None:
        columns = transaction.environment.columns.as_jobs
        if columns is None or transaction.handler.batch_size:
            kind = "a batch, whose jobs differ from run to run" if columns else "a RowQueue"
            transaction.refuse(
                DefinitionError(
                    f"{transaction.handler.name!r} cannot have steps, as it is the handler of "
                    f"{kind}. Have it enqueue a job of a @jobs.task that has the steps"
                )
            )
        # Weak, so that both are freed without the cycle collector.
        self.transaction: JobTransaction = weakref.proxy(transaction)
        self.columns, self.job = columns, transaction.jobs[0]
        self.session = StepSession(self.transaction, columns)
        self.turns = StepTurns(self.transaction)
        self._stored: dict[tuple[str, int], Step] | None = {} if self.job.is_first_run else None
        self._counts: dict[str, int] = {}
        self._before_checkpoint: set[str] = set()
        self._since_checkpoint: set[str] = set()
        self._last_number = self._bytes = 0
        self._caught: list[_Raised] = []
        self._settling: dict[Step, list[_Raised]] = {}
        """The errors to make final before each step starts."""

    def __len__(self) -> int:
        return len(self._stored or ())

    def name(self, name: str, kind: Kind) -> Step:
        """Count a name as it comes up. No I/O, so that steps under `gather()` keep their order."""
        if self.transaction.has_ended:
            refuse_use()
        if self.transaction.verdict:
            raise self.transaction.verdict
        if kind == "checkpoint":
            step = Step(*CHECKPOINT, kind)
            self._before_checkpoint |= self._since_checkpoint
            self._since_checkpoint.clear()
        else:
            step = Step(name, self._count(name), kind)
        caller = self.turns.admit(step)
        if self._caught:
            self._note_caught(step, caller)
        return step

    def call(self, step: Step, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Give what a step gave, or else call its function and commit the result."""
        if not callable(function):
            fix = "Pass the function and its arguments, as in ctx.step(name, charge, order.id)"
            self.refuse(ArgumentError(f"Step {step.name!r} cannot call {function!r:.80}. {fix}"))
        try:
            codec = self.transaction.handler.return_codecs.of(function)
        except Unfit as problem:
            self.refuse(DefinitionError(f"The result of step {step.name!r} {problem}"))
        step = self.begin(step)
        if not step.is_finished:
            with self.hooks(step):
                self._call(step, codec, partial(function, *args, **kwargs))
        return self.outcome(step, codec)

    def checkpoint(self, step: Step, state: object) -> None:
        step = self.begin(step)
        with self.hooks(step):
            self._finish(step, self._state_codec, state)
            self.commit(step)
        self.job.checkpoint = step.result
        self.session.lock_again()

    def last_checkpoint(self) -> Any:
        return self._state_codec.rebuild(self.job.checkpoint)

    def begin(self, step: Step) -> Step:
        """Check that a step may start here, and return its stored row if it has one."""
        transaction = self.transaction
        if transaction.verdict:
            raise transaction.verdict
        if transaction.is_open:
            self._check_session(step)
        if self._stored is None:
            self._stored = self._read()
        for failed, ended, _ in self._settling.pop(step, ()):
            failed.is_finished, failed.finished_ago = True, time.monotonic() - ended
            failed.started_ago += failed.finished_ago
            with self.transaction.ending_on_error():
                self.commit(failed)
        known = self._stored.get((step.name, step.occurrence))
        if known and (known.is_finished or known.kind != "step"):
            if known.kind != step.kind:
                self.refuse(
                    Abort(
                        f"Step {step.name!r} was stored by ctx.{known.kind}(), and is now "
                        f"ctx.{step.kind}(). Give it a new name, or retry the job from it"
                    )
                )
            if known.kind != "checkpoint":
                return known
        self.check_going_on()
        if known is None and len(self._stored) >= MOST_STEPS:
            self._refuse_excess(step, f"{MOST_STEPS:,} steps")
        self._bytes -= len(known.result or "") if known else 0
        self._last_number += 1
        step.number, step.is_stored = self._last_number, known is not None
        self._stored[step.name, step.occurrence] = step
        return step

    def check_going_on(self) -> None:
        """End a run that has been cancelled or has timed out, before it starts anything new."""
        if self.job.cancelled or self.transaction.timeout.has_passed:
            with self.transaction.ending_on_error():
                self.transaction.claims.refuse_cancelled()
                raise TimeoutError

    def commit(self, step: Step) -> None:
        self._bytes += len(step.result or "")
        if self._bytes > MOST_BYTES:
            self._refuse_excess(step, f"{MOST_BYTES // 2**20} MiB of results")
        self.session.commit(step)
        step.is_stored = True
        if step.is_finished:
            self.job.conflicts = min(self.job.conflicts, 1)

    def outcome(self, step: Step, codec: ResultCodec) -> Any:
        """A finished step's result or error, rebuilt from what is stored even on the first run."""
        if step.error:
            # If the handler lets it out, then so would every later attempt.
            self.transaction.fatal_error = error = raised.rebuild(step.error)
            raise error
        if (handle := step_handles.rebuild(step.result)) is not None:
            return handle
        try:
            value = codec.rebuild(step.result)
            if codec.reference is None:
                return value
            with self.transaction.ending_on_error():
                return self.session.load(codec.reference, value)
        except Unfit as problem:
            fix = "Make the type take it, or retry the job from that step"
            self.refuse(Abort(f"The stored result of step {step.name!r} {problem}. {fix}"))
        except Abort as problem:
            fix = "A step should return the id of a row that may be deleted"
            self.refuse(Abort(f"The result of step {step.name!r} is gone: {problem}. {fix}"))

    def connection(self) -> Connection:
        return connection_for(self.transaction.sync_session, self.columns)

    def hooks(self, step: Step) -> AbstractContextManager[object]:
        if not (hooks := self.transaction.environment.around_step):
            return _NO_HOOKS
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook(step.name, step.kind))
            return stack.pop_all()

    def refuse(self, error: BaseException) -> NoReturn:
        self.transaction.refuse(error)

    def _call(self, step: Step, codec: ResultCodec, call: Callable[[], Any]) -> None:
        began = time.monotonic()
        try:
            self._finish(step, codec, self._awaited(step, call()))
            step.started_ago = time.monotonic() - began
            self.commit(step)
        except BaseException as error:
            self._failed(step, error, began)
            raise
        self.session.lock_again()

    def _awaited(self, step: Step, value: object) -> object:
        if value is None or not inspect.isawaitable(value):
            return value
        if not self.transaction.environment.is_async:
            getattr(value, "close", lambda: None)()
            fix = "Declare the handler with `async def`, and await the step"
            self.refuse(DefinitionError(f"The function of step {step.name!r} is async. {fix}"))
        return await_only(value)

    def _finish(self, step: Step, codec: ResultCodec, value: object) -> None:
        if self.transaction.verdict:
            raise self.transaction.verdict
        if value is not None:
            self.session.give_ids(value)
        try:
            step.result = step_handles.encode(value) or self._encoded(codec, value)
        except (Unfit, ArgumentError) as problem:
            what = f"The result of step {step.name!r}" if step.occurrence else "The checkpoint"
            self.refuse(ArgumentError(f"{what} {problem}"))
        step.is_finished = True

    def _encoded(self, codec: ResultCodec, value: object) -> str | None:
        snapshot = codec.take(value)
        if snapshot and not snapshot.has_keys:
            snapshot.check_session(self.transaction.sync_session)
            self.transaction.sync_session.flush()
        return snapshot.payload().decode() if snapshot else None

    def _failed(self, step: Step, error: BaseException, began: float) -> None:
        """Undo the step's writes and store its error. It is called again, unless that is caught."""
        transaction, ended = self.transaction, time.monotonic()
        if is_database_trouble(error, transaction) or isinstance(error, CommitRefused):
            transaction.verdict = transaction.verdict or error
        with suppress(LeaseLost, TimeoutError):  # which become the verdict
            self.check_going_on()
        if transaction.verdict or transaction.has_ended or self.turns.is_closing:
            return
        # A handler that goes on after a step's task was cancelled has put a time limit on it.
        stored = error if isinstance(error, Exception) else TimeoutError()
        step.is_finished, step.result, step.error = False, None, raised.encode(stored)
        step.started_ago = ended - began
        with self.transaction.ending_on_error():
            self.session.undo()
            self.commit(step)
            self.session.reload()
        tasks: set[object] = {*asyncio.all_tasks()} if transaction.environment.is_async else set()
        aware = {self.turns.caller_of(step), self.turns.handler}
        self._caught.append(_Raised(step, ended, tasks - aware))

    def _note_caught(self, step: Step, caller: object) -> None:
        """What follows may depend on a caught error, so it is made final before `step` starts."""
        self._settling[step] = [each for each in self._caught if caller not in each.unaware]
        self._caught = [each for each in self._caught if caller in each.unaware]

    def _count(self, name: str) -> int:
        if type(name) is not str or name not in self._counts:
            try:
                name = check.name(name, "A step's name")
            except ArgumentError as error:
                self.refuse(error)
        if name in self._before_checkpoint:
            self.refuse(
                DefinitionError(
                    f"Step {name!r} comes up both before and after a checkpoint, so a run that "
                    "starts from the checkpoint would take one for the other. Put the loop's "
                    f'position in the name, as in f"{name} {{position}}"'
                )
            )
        self._since_checkpoint.add(name)
        count = self._counts[name] = self._counts.get(name, 0) + 1
        return count

    def _check_session(self, step: Step) -> None:
        what = f"step {step.name!r}" if step.occurrence else "a checkpoint"
        if self.transaction.sync_session.in_nested_transaction():
            self.refuse(TransactionError(f"Leave begin_nested() before {what}, which commits"))
        if self.session.has_settings():
            self.refuse(
                TransactionError(
                    f"The handler or a hook changed a setting before {what}, whose commit would "
                    "end it. Make it within each step, or in the session's after_begin event"
                )
            )
        # A checkpoint is there to commit such writes, but not along with a step that has failed.
        if step.occurrence == 0 and not self._settling.get(step):
            return
        with self.transaction.ending_on_error():
            written = self.session.uncommitted()
        if written:
            self.refuse(
                TransactionError(
                    f"The handler {written} outside a step and before {what}, which it would do "
                    "again each time the job resumes. Move that into a ctx.step(), or after the "
                    "last step"
                )
            )

    def _read(self) -> dict[tuple[str, int], Step]:
        with self.transaction.ending_on_error(), self.session.reading():
            found = stored_steps.read(self.connection(), self.columns, self.job.id)
        self._last_number = max((step.number for step in found), default=0)
        self._bytes = sum(len(step.result) for step in found if step.result)
        return {(step.name, step.occurrence): step for step in found}

    def _refuse_excess(self, step: Step, limit: str) -> NoReturn:
        self.refuse(
            Abort(
                f"Step {step.name!r} takes the job past its limit of {limit}. Use ctx.checkpoint() "
                "for a long loop, keep large values in a table, or enqueue a job to carry on"
            )
        )

    @property
    def _state_codec(self) -> ResultCodec:
        return codec_for(hints.UNANNOTATED, self.transaction.handler.max_payload_size)
