"""Which events the application listens to. That decides what a job can share with others."""

from collections.abc import Iterable, Sized
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy.orm import Session

from sqla_queue.internals import sessions as internals

_TRANSACTION = {"after_begin", "after_transaction_create", "after_transaction_end"}
LOAD = frozenset(
    _TRANSACTION
    | {"do_orm_execute", "loaded_as_persistent", "execute"}
    | {"before_attach", "after_attach", "detached_to_persistent"}
)
"""What a session of its own does to load a row, and a shared load cannot."""
FLUSH = frozenset(
    _TRANSACTION
    | {"after_flush", "after_flush_postexec", "flush"}
    | {"pending_to_persistent", "persistent_to_deleted"}
)
"""What comes in the middle of a flush, and so needs the session to do its own."""
COMMIT = frozenset({"before_commit", "before_flush", "after_commit", "commit"})
"""What comes before or after all statements, and so can go with a shared transaction."""

END = frozenset({"get_bind", "close", "persistent_to_detached", "deleted_to_detached"})
"""What else runs after the handler has returned, and so has to run in the handler's thread."""

_METHODS = ("execute", "flush", "commit", "get_bind", "close")
_EVENTS = sorted((LOAD | FLUSH | COMMIT | END).difference(_METHODS))
_own_listeners = internals.own_listeners(_EVENTS)
# SQLModel overrides execute() only to deprecate it.
_OUR_CLASSES = ("sqlalchemy.", "sqla_queue.", "sqlmodel.")
_HARMLESS = ("sqla_queue.", "sqlalchemy.ext.mutable", "sqlalchemy.orm.descriptor_props")


def has_listeners(dispatch: Any, events: Iterable[str]) -> bool:
    """Does the application listen for one of these events?"""
    for name in events:
        for listener in getattr(dispatch, name):
            if not (getattr(listener, "__module__", None) or "").startswith(_HARMLESS):
                return True
    return False


def observed(session: Session) -> frozenset[str]:
    """The events above that the application listens to, and the methods that it overrides."""
    if any(_own_listeners(session)):
        return _observed(session)
    known = _known.get(type(session)) or _known.setdefault(type(session), _Known())
    if not known.listeners:
        known.listeners = internals.class_listeners(session, _EVENTS)
    # Every job asks, and a listener may be added at any time. Counting them is quick.
    if (counts := list(map(len, known.listeners))) != known.counts:
        known.observed, known.counts = _observed(session), counts
    return known.observed


class _Known:
    def __init__(self) -> None:
        self.listeners: list[Sized] = []
        self.counts: list[int] = []
        self.observed = frozenset[str]()


_known: WeakKeyDictionary[type, _Known] = WeakKeyDictionary()


def _observed(session: Session) -> frozenset[str]:
    classes = [
        each for each in type(session).__mro__ if not each.__module__.startswith(_OUR_CLASSES)
    ]
    overridden = {name for name in _METHODS for each in classes if name in vars(each)}
    return frozenset(
        overridden | {name for name in _EVENTS if has_listeners(session.dispatch, [name])}
    )
