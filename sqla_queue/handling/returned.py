"""What a handler returns. A value that stands for undone or failed work must not pass as done."""

import inspect
from collections.abc import Iterable, Iterator, Mapping

from sqla_queue.errors import DefinitionError

NOT_KEPT = "result_not_kept"
"""The only key of what is stored in place of a result that cannot be."""


def check_has_run(result: object, handler: str) -> None:
    """A wrapper hides a coroutine or a generator function from the checks at definition."""
    if inspect.iscoroutine(result):
        result.close()
        raise DefinitionError(
            f"Handler {handler!r} returned a coroutine, which nobody awaits. "
            "Declare it, and any wrapper around it, with `async def`"
        )
    # A generator expression is only a result that cannot be stored: the handler's body did run.
    if inspect.isasyncgen(result) or (
        inspect.isgenerator(result) and result.gi_code.co_name != "<genexpr>"
    ):
        raise DefinitionError(
            f"Handler {handler!r} returned a generator, whose body would never run. "
            "Remove the yield"
        )


def for_each_item(result: object, count: int, handler: str) -> list[object]:
    """The result or the exception of each job of a batch."""
    if isinstance(result, list) and len(result) == count:
        return result
    entries: Iterable[object] = ()
    if isinstance(result, list | tuple | set | Mapping):
        entries = result.values() if isinstance(result, Mapping) else result
    error = next((each for each in entries if isinstance(each, BaseException)), None)
    if error is None and not isinstance(result, Iterator):
        return [result] * count
    raise DefinitionError(
        f"Batch handler {handler!r} returned a {type(result).__name__} that doesn't say how each "
        f"of its {count} items ended. Return a list with one result or exception for each"
    ) from error
