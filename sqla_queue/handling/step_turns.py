"""Steps share one session, so they run one at a time. Those under `asyncio.gather()` take turns.

A later run replays finished steps without pausing, so its tasks may reach them in another order.
Whatever would then depend on that order is refused.
"""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

from sqlalchemy.util import greenlet_spawn

from sqla_queue.errors import DefinitionError, TransactionError
from sqla_queue.handling.waiting import cancel_and_wait
from sqla_queue.jobs.steps import Step

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction


_inside: ContextVar["StepTurns | None"] = ContextVar("sqla_queue.step", default=None)


class StepTurns:
    def __init__(self, transaction: "JobTransaction") -> None:
        self._transaction = transaction
        self._is_async = transaction.environment.is_async
        self.handler = transaction.task
        """The task of an async handler."""
        self.is_closing = False
        self._callers: dict[Step, object] = {}
        """The steps that have been named and have not ended, with the task that named each."""
        self._wait: Step | None = None
        """The latest wait or checkpoint, past which a forgotten `await` must not lead."""
        self._owners: dict[str, object] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock: Any = asyncio.Lock() if self._is_async else threading.Lock()

    def admit(self, step: Step) -> object:
        """Note who has named a step, and return that task."""
        caller = asyncio.current_task() if self._is_async else None
        if _inside.get() is self if self._is_async else self._lock.locked():
            self._refuse_nested(step)
        if caller and self._owners.setdefault(step.name, caller) is not caller:
            self._refuse(
                f"Step {step.name!r} comes up in two asyncio tasks, whose order may differ when "
                f'the job resumes. Give each its own name, as in f"{step.name} {{item.id}}"'
            )
        if self._wait and self._wait in self._callers and self._callers[self._wait] is caller:
            self._refuse(
                f"{step.name!r} comes up before ctx.{self._wait.kind}() has ended. Await that "
                "first, in the handler itself and not under gather()"
            )
        self._callers[step] = caller
        if step.kind != "step":
            self._wait = step
        return caller

    def caller_of(self, step: Step) -> object:
        return self._callers.get(step)

    def take(self, function: Callable[..., Any], steps: object, step: Step, *args: Any) -> Any:
        """Call the function for a `def` handler."""
        if not self._lock.acquire(blocking=False):
            self._refuse_nested(step)
        try:
            return function(steps, step, *args)
        finally:
            del self._callers[step]
            self._lock.release()

    async def take_async(
        self, function: Callable[..., Any], steps: object, step: Step, *args: Any
    ) -> Any:
        """Call the function in a greenlet, once the steps ahead of it have ended."""
        task = asyncio.current_task()
        if task is not self.handler:
            if step.kind != "step":
                self._refuse(
                    f"ctx.{step.kind}() acts on the whole job, so await it in the handler itself "
                    "and not under gather() or in another task. To run jobs side by side, use "
                    "ctx.map()"
                )
            assert task
            self._tasks.add(task)
        try:
            async with self._lock:
                outside = _inside.set(self)
                try:
                    return await greenlet_spawn(function, steps, step, *args)
                finally:
                    _inside.reset(outside)
        finally:
            del self._callers[step]
            self._tasks.discard(task)

    def refuse_unfinished(self) -> None:
        """The completion would leave such a step out, or commit a part of its writes."""
        for step in self._callers:
            raise TransactionError(
                f"The handler returned before its step {step.name!r} had ended. Await each step"
            )

    async def close(self) -> None:
        """Cancel the steps that the handler has left behind, as when one of a `gather()` fails."""
        self.is_closing = True
        await cancel_and_wait(list(self._tasks))

    def _refuse_nested(self, step: Step) -> NoReturn:
        self._refuse(
            f"{step.name!r} comes up while another step is running, but steps commit one at a "
            "time, and a finished one is not entered again. Call it from the handler itself"
        )

    def _refuse(self, message: str) -> NoReturn:
        self._transaction.refuse(DefinitionError(message))
