"""Serial keys: the jobs of one key run one at a time, in order.

Such a job is inserted as `waiting`, which claims ignore. Both its insertion and its end leave a
signal (see `signals.py`), on which the key's oldest job is released. Dead jobs hold nobody up.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Text,
    Update,
    and_,
    case,
    func,
    literal_column,
    select,
    true,
    tuple_,
)
from sqlalchemy.sql.selectable import LateralFromClause

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    still_has_status,
    update_queue,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.precompiled import fetch
from sqla_queue.jobs import bookmarks
from sqla_queue.schema.columns import JobColumns, per_model


class Line(NamedTuple):
    """The unfinished jobs of one key."""

    key: str
    lowest: int | None
    """The lowest of their ids, if the key has a bookmark or no active job."""
    next_job: int | None
    """The waiting job whose turn has come, if there is one."""
    is_ours: bool
    """False if somebody else has that job locked."""
    bookmark: int | None
    bookmarked_job: int | None


def lines(
    connection: Connection, c: JobColumns, signalled: Mapping[str, int], *, locks_all: bool
) -> list[Line]:
    """Look at the lines of these keys, and lock each job whose turn has come. Never waits.

    With each key comes an id from which jobs may have joined its line, whatever its bookmark says.
    Unless `locks_all`, a job that nobody has ever locked is left to its UPDATE to lock. That is
    cheaper, but the UPDATE waits if somebody gets in between, so it needs a lock timeout.
    """
    parameters = {"keys_key": list(signalled), "keys_from_id": list(signalled.values())}
    return list(map(Line._make, fetch(connection, _lines(c, locks_all), parameters)))


@per_model
def _lines(c: JobColumns, locks_all: bool) -> AnySelect:
    keys = unnest("keys", {"key": Text(), "from_id": BigInteger()})
    bookmark = bookmarks.of_key(c, keys.c.key).lateral("_bookmark")
    start = func.least(keys.c.from_id, func.coalesce(bookmark.c.job_id, constant(0)))

    is_bookmarked = bookmark.c.id.is_not(None)

    def first(name: str, least: ColumnElement[str], *where: Condition) -> LateralFromClause:
        # The status is given as a range, so that no other index can serve the search.
        job = c.table.alias(f"_{name}_job").c
        locker = literal_column(f"_{name}_job.xmax", BigInteger).label("locker")
        return (
            select(job.id, job.status, job.parents_left, locker)
            .where(job.serial_key == keys.c.key, job.status != constant("dead"), *where)
            .where(tuple_(job.status, job.id) >= tuple_(least, start), job.status <= constant(name))
            .order_by(job.status, job.id)
            .limit(constant(1))
            .correlate(keys, bookmark)
            .lateral(f"_{name}")
        )

    # The index orders a key's jobs by status, so it takes a search for each to start at a bookmark.
    # Without one, a single search finds the active job or else the first that waits.
    pending, processing = (
        first(status, constant(status), is_bookmarked) for status in ("pending", "processing")
    )
    waiting = first("waiting", case((is_bookmarked, constant("waiting")), else_=constant("")))
    has_turn = and_(
        pending.c.id.is_(None),
        processing.c.id.is_(None),
        waiting.c.status == constant("waiting"),
        func.coalesce(waiting.c.parents_left, constant(0)) == constant(0),
    )
    next_job = case((has_turn, waiting.c.id))
    needs_lock = true() if locks_all else ~(waiting.c.locker == constant(0))
    locked = (
        select(c.id)
        .where(has_turn, needs_lock, looks_up(c.id, waiting.c.id), still_has_status(c, "waiting"))
        .with_for_update(of=c.table, key_share=True, skip_locked=True)
        .correlate(pending, processing, waiting)
        .lateral("_locked")
    )
    lowest = func.least(pending.c.id, processing.c.id, waiting.c.id)
    found = select(
        keys.c.key, lowest, next_job, locked.c.id.is_not(None) | ~needs_lock, *bookmark.c
    )
    for each in (bookmark, pending, processing, waiting, locked):
        found = found.outerjoin_from(keys, each, true())
    return found


def release(connection: Connection, c: JobColumns, ids: Sequence[int]) -> None:
    """Make jobs pending whose turn `lines()` has found to have come."""
    fetch(connection, _release(c), {"released_id": ids})


@per_model
def _release(c: JobColumns) -> Update:
    released = unnest("released", {"id": BigInteger()})
    values = {c.status: constant("pending"), c.run_at: func.greatest(c.run_at, NOW)}
    chosen = (looks_up(c.id, released.c.id), still_has_status(c, "waiting"))
    return update_queue(c, values).where(*chosen).returning(c.id)
