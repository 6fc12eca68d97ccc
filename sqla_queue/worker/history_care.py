"""Maintenance of history: partitions ahead, expired ones dropped, and strays tidied."""

from collections.abc import Callable

from sqlalchemy import Connection

from sqla_queue.operations import partitions, partman, strays
from sqla_queue.operations.partitions import History
from sqla_queue.operations.retention import Span
from sqla_queue.schema.columns import JobColumns
from sqla_queue.worker.rounds import Round

_STRAYS_PER_SECOND = 20_000

Change = Callable[[Round, Connection, History], bool]
"""Makes at most one change, and says whether there may be another to make."""


def cover_now(round_: Round) -> None:
    _apply(round_, "make the partition for now", _create_current)


def keep_partitions(round_: Round) -> None:
    for what, change in [
        ("make partitions", _create_missing),
        ("drop expired partitions", _drop_expired),
        ("move strays into partitions", _house_strays),
    ]:
        while _apply(round_, what, change):
            pass


def delete_expired_rows(round_: Round) -> bool:
    """Delete one batch. Might there be more?"""
    return _apply(round_, "delete expired rows", _delete_expired)


def hand_over_to_partman(round_: Round, c: JobColumns) -> None:
    what = "hand history over to pg_partman"
    with round_.attempt(what), round_.alone() as connection:
        history = partitions.read(connection, c)
        if round_.may_change(history.table, what, creates=True):
            partman.hand_over(connection, history)
            round_.report.done.append(f"pg_partman manages {history.table.name}")


def _apply(round_: Round, what: str, change: Change) -> bool:
    if isinstance(c := round_.columns, JobColumns):
        with round_.attempt(what), round_.alone() as connection:
            history = partitions.read(connection, c)
            return not partman.manages(connection, history) and change(round_, connection, history)
    return False


def _create_current(round_: Round, connection: Connection, history: History) -> bool:
    current = [span for span in history.missing if span.holds(history.now)]
    return _create_first(round_, connection, history, current)


def _create_missing(round_: Round, connection: Connection, history: History) -> bool:
    return _create_first(round_, connection, history, history.missing)


def _house_strays(round_: Round, connection: Connection, history: History) -> bool:
    if not history.table.is_ours or not history.retention.period:
        return False
    spans = strays.spans(connection, history, _most_strays(round_))
    return _create_first(round_, connection, history, spans)


def _create_first(
    round_: Round, connection: Connection, history: History, spans: list[Span]
) -> bool:
    if not spans or not round_.may_change(history.table, "make partitions", creates=True):
        return False
    name = partitions.create(connection, history, spans[0], most_strays=_most_strays(round_))
    if name:
        round_.report.done.append(f"Created partition {name}")
    return bool(name)


def _drop_expired(round_: Round, connection: Connection, history: History) -> bool:
    if not history.expired or not round_.may_change(history.table, "drop expired partitions"):
        return False
    partitions.drop(connection, history.expired[0])
    round_.report.done.append(f"Dropped partition {history.expired[0].name}")
    return True


def _delete_expired(round_: Round, connection: Connection, history: History) -> bool:
    c = round_.columns
    assert isinstance(c, JobColumns)
    if strays.is_referenced(connection, history):
        round_.report.refused.append(
            f"Cannot delete expired rows: a foreign key points at {history.table.name}. Drop it"
        )
        return False
    if deleted := strays.delete_expired(connection, c, history):
        round_.report.done.append(f"Deleted {deleted:,} expired rows from {history.table.name}")
    return deleted >= strays.DELETE_BATCH


def _most_strays(round_: Round) -> int:
    return int(round_.patience * _STRAYS_PER_SECOND)
