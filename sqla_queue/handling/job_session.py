"""What makes `ctx.session` differ from the application's other sessions."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from sqlalchemy import Connection, event
from sqlalchemy.orm import InstanceState, Session, SessionTransaction

from sqla_queue.errors import TransactionError
from sqla_queue.internals import sessions as internals

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction


class JobSession(Session):
    """Comes first among the bases of a handler's session class, before the application's class."""

    job_transaction: "JobTransaction"

    def close(self) -> None:
        """Leaves the work to commit with the job, as `with ctx.session:` does too."""

    def reset(self) -> None:
        """Like `close()`."""

    def begin(self, nested: bool = False) -> SessionTransaction:
        if not nested:
            self.job_transaction.make_way_for_begin()
        return super().begin(nested)

    def commit(self) -> None:
        self.job_transaction.prepare_commit()
        super().commit()

    def flush(self, *args: Any, **kwargs: Any) -> None:
        self.job_transaction.flush(partial(super().flush, *args, **kwargs))

    def connection(self, *args: Any, **kwargs: Any) -> Connection:
        is_for_queue = self.job_transaction.is_for_queue(kwargs.get("bind_arguments"))
        connection = super().connection(*args, **kwargs)
        if is_for_queue:
            self.job_transaction.keep_queue_in_sight(connection)
        return connection

    def refuse_use(self) -> Callable[[], None]:
        """Until the function that this returns is called."""
        return internals.override(self, _REFUSALS)

    def end(self) -> None:
        """Really close it. Whoever still holds it gets an error, rather than lose their work."""
        try:
            super().close()
        finally:
            vars(self).update(_REFUSALS)
        del self.job_transaction  # so that both are freed without the cycle collector

    def listen_last(self, name: str) -> None:
        """Have the job's transaction hear of this event after all the application's listeners."""
        for_class, for_instance = _LAST[name]
        if _last_listener(self, name) not in (for_class, for_instance):
            if event.contains(self, name, for_instance):
                event.remove(self, name, for_instance)
            event.listen(self, name, for_instance)


def refuse_use(*_: object, **__: object) -> NoReturn:
    raise TransactionError(
        "The job has ended, and its ctx.session with it. Await or join whatever uses the session "
        "before the handler returns, or give that a session of its own"
    )


_REFUSALS = dict.fromkeys(
    ("add", "add_all", "begin", "commit", "connection", "delete", "flush", "get_bind", "merge"),
    refuse_use,
)


def check_claim_before_delete(_: object, connection: Connection, state: InstanceState[Any]) -> None:
    """A listener on queued rows, for a handler that deletes the row that is its own job."""
    if isinstance(state.session, JobSession):
        state.session.job_transaction.claims.note_deleting(connection, state)


def job_session_class(application_class: type[Session]) -> type[JobSession]:
    made: Any = type(application_class.__name__, (JobSession, application_class), {})
    for name, listener in _FIRST.items():
        event.listen(made, name, listener, insert=True)
    for name, (for_class, _) in _LAST.items():
        event.listen(made, name, for_class)
    return made  # type: ignore[no-any-return]


def _last_listener(session: Session, name: str) -> object:
    return list(getattr(session.dispatch, name))[-1]


def _telling(name: str) -> Callable[..., None]:
    def tell(session: JobSession, *arguments: Any) -> None:
        getattr(session.job_transaction, name)(*arguments)

    return tell


def _telling_last(name: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """A listener for the class, and one to add to a session if others have come after that."""
    for_instance = _telling(name)

    def for_class(session: JobSession, *arguments: Any) -> None:
        if _last_listener(session, name) is for_class:
            for_instance(session, *arguments)

    return for_class, for_instance


_FIRST = {
    "before_commit": _telling("refuse_early_commit"),
    **{
        name: _telling(name)
        for name in ("after_begin", "after_commit", "after_soft_rollback", "after_transaction_end")
    },
}
_LAST = {name: _telling_last(name) for name in ("before_flush", "after_flush", "before_commit")}
