"""A model with `QueueMixin`, worked by a handler."""

from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, Unpack, overload

from sqla_queue import options as check
from sqla_queue.base_queue import BaseQueue
from sqla_queue.binds import Bind, Binds
from sqla_queue.db.tenancy import Schemas
from sqla_queue.durations import Duration
from sqla_queue.errors import DefinitionError
from sqla_queue.handling.handler import HandlerOptions, RowHandler
from sqla_queue.jobs.headers import row_enqueue_hooks
from sqla_queue.schema import QueueMixin, RowColumns, columns_of
from sqla_queue.worker.definition import QueueDefinition

M = TypeVar("M", bound=QueueMixin)
F = TypeVar("F", bound=Callable[..., Any])


class RowQueue(BaseQueue, Generic[M]):
    """The queue of a `QueueMixin` model. Its options are as for `JobQueue`."""

    model: type[M]

    def __init__(
        self,
        model: type[M],
        bind: Bind | None = None,
        *other_binds: Bind,
        aging: Duration | None = None,
        commits: bool = False,
        scoped: bool = False,
        schemas: Schemas | None = None,
    ) -> None:
        c = columns_of(model)
        if not isinstance(c, RowColumns):
            raise DefinitionError(f"{model.__name__} uses JobMixin, so it needs a JobQueue")
        binds = Binds(c.mapper, other_binds if bind is None else [bind, *other_binds])
        super().__init__(
            QueueDefinition(c, binds), row_enqueue_hooks(c), aging, commits, scoped, schemas
        )

    @overload
    def handler(self, function: F, /) -> F: ...
    @overload
    def handler(self, /, **options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...
    def handler(self, function: Any = None, /, **options: Unpack[HandlerOptions]) -> Any:
        """Make a function the queue's handler. It takes an optional context, then the row."""
        check.known(options, HandlerOptions, "handler")

        def register(function: F) -> F:
            if self._definition.handlers:
                raise DefinitionError(f"The queue of {self.model.__name__} has a handler already")
            handler = RowHandler(function, self._columns.mapper, options)
            self._definition.handlers[handler.name] = handler
            return function

        return register if function is None else register(function)

    def on_dead(self, *_: object, **__: object) -> NoReturn:
        """Only a `JobQueue` has dead hooks."""
        raise DefinitionError(
            f"A dead hook is a job, and {self.table.name} has no place for one beside its rows. "
            f"Read {self.model.__name__}.queue_status, which says 'dead', or do this work in a "
            "task of a JobQueue that takes the row, and use @task.on_dead"
        )
