"""Maintaining history: making partitions ahead, dropping expired ones, emptying the default."""

from collections.abc import Callable

from sqlalchemy import Connection

from sqla_queue.jobs import history_period
from sqla_queue.maintenance import expired_rows, partitions, partman
from sqla_queue.maintenance.maintainer import Maintainer
from sqla_queue.maintenance.partitions import History
from sqla_queue.maintenance.retention import Span
from sqla_queue.schema.columns import JobColumns

_ROWS_MOVED_PER_SECOND = 20_000

Change = Callable[[Maintainer, Connection, History], bool]
"""Makes at most one change, and says whether there may be another to make."""


def cover_now(maintainer: Maintainer) -> None:
    _record_period(maintainer)
    _apply(maintainer, "make the partition for now", _create_current)


def keep_partitions(maintainer: Maintainer) -> None:
    _record_period(maintainer)
    _take_back_published(maintainer)
    _lengthen_partman_period(maintainer)
    for what, change in [
        ("make partitions", _create_missing),
        ("drop expired partitions", _drop_expired),
        ("empty the default partition", _empty_default),
    ]:
        while _apply(maintainer, what, change):
            pass


def delete_expired_rows(maintainer: Maintainer) -> bool:
    """Delete one batch of expired rows or their belongings, and say whether there may be more."""
    has_more = _apply(maintainer, "delete expired rows", _delete_expired)
    return has_more or _delete_belongings(maintainer)


def _delete_belongings(maintainer: Maintainer) -> bool:
    """Delete one batch, and return whether to go straight on to the next.

    A worker does so only while it finds steps to delete. The rest of the table may hold a million
    jobs that sleep in a step, which it has time to go through.
    """
    if (c := maintainer.job_columns) and (search := maintainer.gone_jobs):
        with maintainer.attempt("clean up after old jobs"), maintainer.alone() as connection:
            has_more = search.step(connection, partitions.read(connection, c).retention)
            if search.is_unsure:
                maintainer.report.refused.append(
                    "Cannot delete the steps and large arguments of old jobs: row-level security "
                    "may only be hiding those jobs. Give this role BYPASSRLS, or a policy "
                    f"USING (true) on {c.table.name} and {c.history.name}"
                )
            if search.deleted:
                line = f"Deleted the steps and large arguments of {search.deleted:,} old jobs"
                maintainer.report.done.append(line)
            return has_more and (maintainer.on_request or search.deleted > 0)
    return False


def shorten(maintainer: Maintainer, c: JobColumns) -> None:
    """Make this model's period the table's, whatever longer one was chosen before."""
    with maintainer.attempt("shorten history"), maintainer.alone() as connection:
        history_period.replace(connection, c)
        history = partitions.read(connection, c)
        if partman.manages(connection, history):
            partman.set_period(connection, history)
        maintainer.report.done.append(f"{history.table.name} now has this model's period")


def hand_over_to_partman(maintainer: Maintainer, c: JobColumns) -> None:
    what = "hand history over to pg_partman"
    with maintainer.attempt(what), maintainer.alone() as connection:
        history = partitions.read(connection, c)
        if (names := history.publications.names) and not partman.manages(connection, history):
            maintainer.report.refused.append(
                f"Cannot {what}: that would stop the subscribers of publication {names[0]}"
            )
        elif maintainer.may_change(history.table, what, creates=True):
            partman.hand_over(connection, history)
            maintainer.report.done.append(f"pg_partman manages {history.table.name}")


def _record_period(maintainer: Maintainer) -> None:
    # This takes no maintenance lock, as whoever holds it may be about to drop what we keep.
    if c := maintainer.job_columns:
        what = "record how long history is kept"
        with maintainer.attempt(what), maintainer.database.transaction() as connection:
            history_period.record(connection, c)
            history_period.note_default(connection, c)


def _take_back_published(maintainer: Maintainer) -> None:
    """The next partition that pg_partman made would stop the subscribers of a new publication."""
    if c := maintainer.job_columns:
        what = "take published history back from pg_partman"
        with maintainer.attempt(what), maintainer.alone() as connection:
            history = partitions.read(connection, c)
            names = history.publications.by_partition
            if names and partman.is_listed(connection, history):
                partman.take_back(connection, history)
                maintainer.report.done.append(
                    f"Took {history.table.name} back from pg_partman, "
                    f"whose next partition would stop the subscribers of publication {names[0]}"
                )


def _lengthen_partman_period(maintainer: Maintainer) -> None:
    """Raise pg_partman's retention if a service has recorded a longer `__keep_history__`."""
    if c := maintainer.job_columns:
        with maintainer.attempt("lengthen pg_partman's period"), maintainer.alone() as connection:
            history = partitions.read(connection, c)
            if partman.drops_chosen_history(connection, history):
                partman.set_period(connection, history)
                maintainer.report.done.append(f"pg_partman now keeps {history.table.name} longer")


def _apply(maintainer: Maintainer, what: str, change: Change) -> bool:
    if c := maintainer.job_columns:
        with maintainer.attempt(what), maintainer.alone() as connection:
            history = partitions.read(connection, c)
            return not partman.manages(connection, history) and change(
                maintainer, connection, history
            )
    return False


def _create_current(maintainer: Maintainer, connection: Connection, history: History) -> bool:
    current = [span for span in history.missing if span.holds(history.now)]
    return _create_first(maintainer, connection, history, current)


def _create_missing(maintainer: Maintainer, connection: Connection, history: History) -> bool:
    return _create_first(maintainer, connection, history, history.missing)


def _empty_default(maintainer: Maintainer, connection: Connection, history: History) -> bool:
    if not history.table.is_ours or not history.retention.period or history.publications.names:
        return False
    spans = partitions.spans_in_default(connection, history, _most_moved(maintainer))
    return _create_first(maintainer, connection, history, spans)


def _create_first(
    maintainer: Maintainer, connection: Connection, history: History, spans: list[Span]
) -> bool:
    if not spans or history.publications.by_partition:
        return False
    if not maintainer.may_change(history.table, "make partitions", creates=True):
        return False
    name = partitions.create(connection, history, spans[0], most_moved=_most_moved(maintainer))
    if name:
        maintainer.report.done.append(f"Created partition {name}")
    return bool(name)


def _drop_expired(maintainer: Maintainer, connection: Connection, history: History) -> bool:
    if not history.expired or not maintainer.may_change(history.table, "drop expired partitions"):
        return False
    partitions.drop(connection, history, history.expired[0])
    maintainer.report.done.append(f"Dropped partition {history.expired[0].name}")
    return True


def _delete_expired(maintainer: Maintainer, connection: Connection, history: History) -> bool:
    if expired_rows.is_referenced(connection, history):
        maintainer.report.refused.append(
            f"Cannot delete expired rows: a foreign key points at {history.table.name}. Drop it"
        )
        return False
    if deleted := maintainer.expiry.delete_batch(connection, history):
        maintainer.report.done.append(f"Deleted {deleted:,} expired rows from {history.table.name}")
    return not maintainer.expiry.is_finished


def _most_moved(maintainer: Maintainer) -> int:
    return int(maintainer.statement_timeout * _ROWS_MOVED_PER_SECOND)
