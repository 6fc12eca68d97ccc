"""Finding the items that make a batch fail, so that they hold up no others."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sqlalchemy import Connection

from sqla_queue.db.settings import run_on_nodes_too

T = TypeVar("T")


def narrow(
    batch: Sequence[T],
    action: Callable[[list[T]], object],
    is_refusal: Callable[[Exception], bool],
    *,
    is_atomic: bool = True,
) -> list[tuple[T, Exception]]:
    """Apply `action` to the batch, and to both halves of whatever is refused, in order.

    Return the items that were refused on their own, each with its error. One such item among n
    costs about 2 log n calls. `action` has to undo its work when it fails, as a transaction or a
    savepoint does. An error that is no refusal is raised at once, and the parts that have succeeded
    by then stay done.

    An action that may leave part of its work done is not `is_atomic`. Halving would repeat that
    work at every level, so a refused batch is tried item by item, which repeats it once at most.
    """
    if not batch:
        return []
    try:
        action(list(batch))
    except Exception as error:
        if not is_refusal(error):
            raise
        if len(batch) == 1:
            return [(batch[0], error)]
    else:
        return []
    half = len(batch) // 2
    parts = [batch[:half], batch[half:]] if is_atomic else [[item] for item in batch]
    return [refused for part in parts for refused in narrow(part, action, is_refusal)]


def check_constraints_at_once(connection: Connection) -> None:
    """A deferred constraint would fail only the commit, which cannot be narrowed down to a row."""
    run_on_nodes_too(connection, "SET CONSTRAINTS ALL IMMEDIATE")
