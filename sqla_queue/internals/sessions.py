"""A session has no public way to be told of work to flush, or of work that was written for it."""

from collections.abc import Callable, Iterable, Sized
from operator import attrgetter
from typing import Any

from sqlalchemy.orm import InstanceState, Session

IS_CLEAN = "_is_clean"
"""The method by which a session's commit asks whether there is anything left to flush."""


def is_clean(session: Session) -> bool:
    return session._is_clean()


def own_listeners(events: Iterable[str]) -> Callable[[Session], Iterable[Sized]]:
    """A function that finds the listeners on one session, as opposed to those on its class."""
    of_dispatch = attrgetter(*(f"{name}.listeners" for name in events))
    return lambda session: of_dispatch(session.dispatch)


def class_listeners(session: Session, events: Iterable[str]) -> list[Sized]:
    """The collections to which listeners on the session's class, or on its bases, are added."""
    return [getattr(session.dispatch, name).parent_listeners for name in events]


def override(session: Session, methods: dict[str, Any]) -> Callable[[], None]:
    """Replace methods of one session, and return a function that puts them back."""
    attributes = vars(session)
    earlier = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)

    def restore() -> None:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(earlier)

    return restore


def shards_in_use(session: Any) -> set[Any]:
    """The shards to which a `ShardedSession`'s transaction has a connection."""
    used = session.get_transaction()._connections
    return {name for name, bind in session._ShardedSession__shards.items() if bind in used}


def locks_rows(statement: object) -> bool:
    """Is it a SELECT with `with_for_update()`?"""
    return getattr(statement, "_for_update_arg", None) is not None


def mark_flushed(
    session: Session, saved: set[InstanceState[Any]], deleted: Iterable[InstanceState[Any]]
) -> None:
    """Do the bookkeeping that ends a flush, for objects that were written by other means."""
    session._remove_newly_deleted(deleted)
    session._register_persistent(saved)


def mark_committed(session: Session) -> None:
    """Keep a rollback from undoing what `mark_flushed()` did, more cheaply than a commit."""
    if transaction := session.get_transaction():
        for states in filter(None, (transaction._new, transaction._dirty, transaction._deleted)):
            states.clear()
