"""Entering and leaving a job's `around` hooks. Either kind of hook suits either kind of handler.

No hook can suppress the handler's error, as that would make the job done.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from sqla_queue.handling.context import JobContext
from sqla_queue.handling.managers import Manager, OnLoop, manager_from

AroundHook = Callable[[JobContext[Any]], Manager]
"""Entered before the handler and left after its commit. It sees what the handler raises."""


class Around:
    """For `with` around a `def` handler, and for `async with` around an `async def` one."""

    def __init__(self, hooks: Sequence[AroundHook], context: JobContext[Any]) -> None:
        self._hooks = hooks
        self._context = context
        self._stack: Any = None

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for hook in self._hooks:
                manager = manager_from(hook, self._context)
                if not hasattr(manager, "__enter__"):
                    manager = _AroundSyncHandler(manager, self._context)
                manager.__enter__()
                stack.push(partial(_leave, manager))
            self._stack = stack.pop_all()

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    async def __aenter__(self) -> None:
        async with AsyncExitStack() as stack:
            for hook in self._hooks:
                manager = manager_from(hook, self._context)
                if hasattr(manager, "__enter__"):
                    manager.__enter__()
                    stack.push(partial(_leave, manager))
                else:
                    await manager.__aenter__()
                    stack.push_async_exit(partial(_leave_async, manager))
            self._stack = stack.pop_all()

    async def __aexit__(self, *details: Any) -> None:
        await self._stack.__aexit__(*details)


class _AroundSyncHandler(OnLoop):
    """An async hook, which must keep off the sync session.

    Waiting for a connection would block the loop that other jobs need to leave their hooks on.
    """

    def __init__(self, manager: Any, context: JobContext[Any]) -> None:
        super().__init__(manager, context._transaction.environment.host.loop)
        self._context = context

    def _result(self, future: Future[Any]) -> Any:
        try:
            return super()._result(future)
        finally:
            self._context._is_in_async_hook = False

    def __enter__(self) -> object:
        self._context._is_in_async_hook = True
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        self._context._is_in_async_hook = True
        super().__exit__(*details)


def _leave(manager: Any, *details: Any) -> None:
    manager.__exit__(*details)


async def _leave_async(manager: Any, *details: Any) -> None:
    await manager.__aexit__(*details)
