"""The application's context managers, which are its `around` hooks and its lifespan.

Each may be sync or async, or a plain generator function of either kind.
"""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import Context, Token, copy_context
from typing import Any

from sqla_queue.errors import DefinitionError
from sqla_queue.handling.waiting import wait_for

Manager = (
    AbstractContextManager[object]
    | AbstractAsyncContextManager[object]
    | Iterator[object]
    | AsyncIterator[object]
)

_UNSET = object()


def check_function(function: Any, what: str, *parameters: str) -> None:
    """Refuse a function that cannot give a context manager when called with these arguments."""
    example = f"def {what}({', '.join(parameters)})"
    fix = f"Write `{example}` or `async {example}` with a `yield` between set-up and clean-up"
    if not callable(function):
        raise DefinitionError(f"{what} takes a function, not {type(function).__name__}. {fix}")
    if inspect.iscoroutinefunction(function):
        raise DefinitionError(f"{name_of(function)} never yields. {fix}")
    if not can_call(function, *parameters):
        takes = "the job's context" if parameters else "no arguments"
        raise DefinitionError(f"{name_of(function)} must take {takes}. {fix}")


def can_call(function: Any, *arguments: object) -> bool:
    # `@contextmanager` passes its arguments on. Other decorators may add some of their own.
    passes_on = _is_generator(getattr(function, "__wrapped__", None))
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(function, follow_wrapped=passes_on).bind(*arguments)
    except TypeError:
        return False
    return True


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def manager_from(function: Callable[..., Manager], *arguments: object) -> Any:
    """Call the function for its context manager, which is sync if it has `__enter__`."""
    result: Any = function(*arguments)
    if hasattr(result, "__enter__") or hasattr(result, "__aenter__"):
        return result
    if inspect.isgenerator(result):
        return contextmanager(lambda: result)()
    if inspect.isasyncgen(result):
        return asynccontextmanager(lambda: result)()
    if inspect.iscoroutine(result):
        result.close()
    raise DefinitionError(
        f"{name_of(function)} returned {type(result).__name__}, which is no context manager. "
        "Give the function a `yield` between set-up and clean-up"
    )


class OnLoop(AbstractContextManager[object]):
    """An async context manager for sync code, which waits while it is entered and left on `loop`.

    One task does both, as task groups and cancel scopes require. The context variables that it
    sets are set for the sync code too.
    """

    def __init__(
        self, manager: AbstractAsyncContextManager[object], loop: asyncio.AbstractEventLoop | None
    ) -> None:
        assert loop  # a queue that has hooks or a lifespan is always given one
        self.left: Future[None] = Future()
        """Ends early if something cancels the task, as a task group does when a member fails."""
        self._manager = manager
        self._loop = loop
        self._entered: Future[tuple[object, Context]] = Future()
        self._may_leave = asyncio.Event()
        self._details: tuple[Any, ...] = ()
        self._tokens: list[Token[Any]] = []
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> object:
        self._loop.call_soon_threadsafe(self._start)
        value, variables = self._result(self._entered)
        changed = (each for each in variables if variables[each] is not each.get(_UNSET))
        self._tokens = [each.set(variables[each]) for each in changed]
        return value

    def __exit__(self, *details: Any) -> None:
        for token in self._tokens:
            token.var.reset(token)
        if not self.left.done():
            self._details = details
            self._loop.call_soon_threadsafe(self._may_leave.set)
        self._result(self.left)

    def cancel(self) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def _start(self) -> None:
        self._task = self._loop.create_task(self._hold())

    async def _hold(self) -> None:
        try:
            self._entered.set_result((await self._manager.__aenter__(), copy_context()))
            try:
                await self._may_leave.wait()
            except asyncio.CancelledError:
                self._details = sys.exc_info()
            await self._manager.__aexit__(*self._details)
        except BaseException as error:
            (self.left if self._entered.done() else self._entered).set_exception(error)
        else:
            self.left.set_result(None)

    def _result(self, future: Future[Any]) -> Any:
        # On an async session, `drain()` runs sync code in a greenlet of the loop's own thread.
        is_in_loop = False
        with suppress(RuntimeError):
            is_in_loop = asyncio.get_running_loop() is self._loop
        wait_for(future, is_async=is_in_loop)
        return future.result()
