"""`@jobs.lifespan`: what an application sets up before a worker's first claim, for `ctx.state`."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

from sqlalchemy.orm import scoped_session

from sqla_queue.errors import DefinitionError
from sqla_queue.handling.managers import OnLoop, check_function, manager_from, name_of
from sqla_queue.worker.definition import Lifespan, QueueDefinition
from sqla_queue.worker.service import logger

_LEAST_TIME_TO_LEAVE = 3.0
_LOOK_EVERY = 0.05


def declare(definition: QueueDefinition, lifespan: Lifespan) -> None:
    check_function(lifespan, "lifespan")
    # An application factory defines the same function anew each time that it is called.
    if (taken := definition.lifespan) and _origin(taken) != _origin(lifespan):
        raise DefinitionError(
            f"The queue has a lifespan already, {name_of(taken)}. Set everything up in that one, "
            "and yield it together, such as in a dataclass"
        )
    definition.lifespan = lifespan


def _origin(function: object) -> object:
    return getattr(function, "__module__", None), getattr(function, "__qualname__", function)


class Lifespans:
    """The lifespans of one worker or one `drain()`. One that queues share is entered once.

    `on_end` is called if an async one ends by itself.
    """

    def __init__(
        self, definitions: Sequence[QueueDefinition], on_end: Callable[[], None] = lambda: None
    ) -> None:
        self._definitions = definitions
        self._on_end = on_end
        self._stack = ExitStack()
        self._on_loop: list[OnLoop] = []
        # Jobs must not inherit these variables: they would all share one Flask context, for one.
        self._variables = copy_context()

    def __enter__(self) -> None:
        self._variables.run(self._enter_all)

    def __exit__(self, *_: object) -> None:
        """No error is thrown in, so the clean-up after a bare `yield` runs too."""
        self._variables.run(self._stack.close)

    @contextmanager
    def in_thread(
        self, give_up_at: Callable[[], float], on_error: Callable[[BaseException], None]
    ) -> Iterator[bool]:
        """For a worker, which must be able to stop while a lifespan hangs.

        Yields whether they were entered before the monotonic time `give_up_at()`.
        """
        entered, left, may_leave = Future[None](), Future[None](), threading.Event()

        def hold() -> None:
            try:
                with self:
                    entered.set_result(None)
                    may_leave.wait()
            except BaseException as error:
                (left if entered.done() else entered).set_exception(error)
            else:
                left.set_result(None)

        def finishes(step: str, future: Future[None], least: float) -> bool:
            earliest = time.monotonic() + least
            while not wait([future], _LOOK_EVERY).done:
                if time.monotonic() > max(earliest, give_up_at()):
                    logger.warning("Stopping without waiting for the lifespan's %s", step)
                    for each in self._on_loop:
                        each.cancel()
                    return False
            if error := future.exception():
                logger.error("The lifespan's %s has failed", step, exc_info=error)
                on_error(error)
                raise error
            return True

        threading.Thread(target=hold, name="sqla_queue lifespan", daemon=True).start()
        is_entered = False
        try:
            yield (is_entered := finishes("set-up", entered, 0))
        finally:
            may_leave.set()
            if is_entered:
                finishes("clean-up", left, _LEAST_TIME_TO_LEAVE)

    def _enter_all(self) -> None:
        states: dict[Lifespan, object] = {}
        try:
            for definition in self._definitions:
                if lifespan := definition.lifespan:
                    if lifespan not in states:
                        states[lifespan] = self._enter(definition, lifespan)
                    definition.host.state = states[lifespan]
        except BaseException:
            self._stack.close()
            raise

    def _enter(self, definition: QueueDefinition, lifespan: Lifespan) -> object:
        binds = definition.binds
        unopened = []
        if binds.application:
            self._stack.enter_context(binds.application())
            unopened = [each for each in binds.scoped if not each.registry.has()]
        manager = manager_from(lifespan)
        if not hasattr(manager, "__enter__"):
            self._on_loop.append(manager := OnLoop(manager, definition.host.loop))
            manager.left.add_done_callback(lambda _: self._on_end())
        state = self._stack.enter_context(manager)
        # The application's context lasts as long as the worker, but its transaction must not.
        for each in unopened:
            if isinstance(each, scoped_session):
                each.remove()
        return state
