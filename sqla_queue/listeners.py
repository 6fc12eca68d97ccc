"""The listeners that importing the package puts on every `Session` and on the two mixins.

Listeners for one event run in the order in which they are registered here, and before any that the
application adds to `Session` later. Those on sessions do nothing until a session uses a queue.
"""

from sqlalchemy import event
from sqlalchemy.orm import Session

from sqla_queue.claims import held
from sqla_queue.db import citus_commits
from sqla_queue.handling import job_session
from sqla_queue.jobs import buffer, large_arguments, notify
from sqla_queue.schema.mixins import JobMixin, QueueMixin, install_job_table, install_row_queue


def register() -> None:
    _listen_to_models()
    _listen_to_sessions()


def _listen_to_models() -> None:
    # A model's own `__table_args__` would replace a mixin's, so a listener adds the indexes.
    event.listen(JobMixin, "after_mapper_constructed", install_job_table, propagate=True)
    event.listen(QueueMixin, "after_mapper_constructed", install_row_queue, propagate=True)

    event.listen(JobMixin, "after_insert", notify.announce_added_job, propagate=True)
    for name in ("load", "refresh"):
        event.listen(JobMixin, name, large_arguments.complete_instance, propagate=True, raw=True)

    # A worker tells our listeners from the application's by their module. With these options,
    # SQLAlchemy registers the function itself, and not a wrapper from a module of its own.
    unwrapped = {"propagate": True, "raw": True, "retval": True}
    event.listen(QueueMixin, "before_delete", job_session.check_claim_before_delete, **unwrapped)
    for name in ("after_insert", "after_update"):
        event.listen(QueueMixin, name, citus_commits.commit_queued_row_as_one, **unwrapped)
    for mixin in (JobMixin, QueueMixin):
        event.listen(mixin, "before_update", held.ignore_merged_claim, **unwrapped)
        for name in ("load", "refresh"):
            event.listen(mixin, name, held.remember_loaded, propagate=True, raw=True)


def _listen_to_sessions() -> None:
    # First, claimed instances learn whether the transaction that claimed or ended them committed.
    event.listen(Session, "after_commit", held.note_commit)
    event.listen(Session, "after_transaction_end", held.note_transaction_end)

    # Second, workers are told of new jobs, at most once in a transaction.
    event.listen(Session, "before_commit", notify.announce_at_commit)
    event.listen(Session, "after_transaction_end", notify.reset_at_transaction_end)

    # Last, what was enqueued is written with a flush, or dropped with its transaction.
    event.listen(Session, "after_flush_postexec", buffer.write_after_flush)
    event.listen(Session, "after_transaction_create", buffer.write_before_savepoint)
    event.listen(Session, "after_rollback", buffer.discard)
    event.listen(Session, "after_transaction_end", buffer.discard_at_transaction_end)
