"""`enqueue_many()`: any number of jobs, in linear time and bounded memory.

The calls are encoded and inserted a chunk at a time. A chunk's payloads travel as one text
parameter, a line each, and the values that all its jobs share are sent once.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice, repeat, tee
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    Connection,
    Double,
    Text,
    bindparam,
    case,
    cast,
    delete,
    func,
    select,
)
from sqlalchemy.dialects.postgresql import JSONB, insert
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from sqla_queue.codec.arguments import ArgumentCodec, Snapshot
from sqla_queue.db.arrays import unnest
from sqla_queue.db.chains import Chain
from sqla_queue.db.expressions import AnySelect, constant, from_now
from sqla_queue.db.keys import labelled_keys, looks_up
from sqla_queue.db.sessions import connection_for
from sqla_queue.db.transactions import in_transaction
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import dependencies, enqueue, history_period, large_arguments, signals
from sqla_queue.jobs.belongings import forgetting
from sqla_queue.jobs.debounce import DEBOUNCE_MAX
from sqla_queue.jobs.finish import after_leaving, flow_columns
from sqla_queue.jobs.handles import JobBatch, JobHandle
from sqla_queue.jobs.insert import DELAY, notifying
from sqla_queue.jobs.key_function import KeyOf
from sqla_queue.jobs.multirow import (
    MOST_BYTES,
    chunks,
    shared_parameter,
    shared_parameters,
    shared_value,
)
from sqla_queue.jobs.notify import Announcement, announcement_of
from sqla_queue.jobs.options import JobTemplate
from sqla_queue.schema.columns import JobColumns, per_model

_FIRST_SLICE = 16

Arguments = Mapping[str, object]


def enqueue_many(
    session: Session,
    template: JobTemplate,
    codec: ArgumentCodec,
    calls: Iterable[Arguments],
    snapshot: Callable[[Arguments], Snapshot],
    headers: dict[str, str] | None,
    key_of: KeyOf | None,
) -> JobBatch:
    """Insert all the jobs or, if one is refused, none."""
    session.flush()
    c = template.columns
    connection = connection_for(session, c)
    history_period.record_now_and_then(connection, c)
    # Unique keys and Python defaults differ from job to job, so such jobs can't share their values.
    needs_own_rows = template.is_unique or c.computes_defaults(beside=template.values)
    batch, parents = JobBatch(), template.parent_ids()
    inserted = array("q")
    if not isinstance(calls, Sequence):  # a generator may yield the same dict again and again
        calls = (call.copy() if type(call) is dict else call for call in calls)
    keys: Iterator[str | None] = repeat(None)
    if key_of:
        calls, again = tee(calls)
        keys = map(key_of, again)
    payloads: Iterable[bytearray] = _payload_chunks(_slices(session, codec, calls, snapshot))
    if DEBOUNCE_MAX in template.values:
        # Arguments that were replaced cannot be taken back, so every call is checked first.
        payloads = list(payloads)
        keys = iter(list(keys)) if key_of else keys
    try:
        for chunk in payloads:
            announcement = announcement_of(session, connection, c)
            if needs_own_rows:
                jobs = _new_jobs(template, codec, chunk, headers, keys)
                enqueue.insert(connection, c, jobs, announcement)
                handles = [job.handle for job in jobs]
                batch.ids.extend(each.id for each in handles if each.id)
                inserted.extend(each.id for each in handles if each.id and not each.duplicate)
            else:
                ids = _insert_together(connection, template, chunk, parents, headers, announcement)
                batch.ids.extend(ids)
                inserted.extend(ids)
    except Exception as error:
        # Earlier chunks are inserted already, so they are deleted again. Rolling back to a
        # SAVEPOINT would also undo whatever the `calls` generator did with the session.
        if inserted and session.is_active and not isinstance(error, DBAPIError):
            _take_back(c).execute(connection, {"inserted_id": inserted})
        raise
    return batch


def _slices(
    session: Session,
    codec: ArgumentCodec,
    calls: Iterable[Arguments],
    snapshot: Callable[[Arguments], Snapshot],
) -> Iterator[tuple[int, bytes]]:
    """Encode the calls a slice at a time, and yield each slice's count and payloads, one a line.

    Payloads may be large, so slices start short, and grow as far as the sizes seen allow.
    """
    remaining, size, seen = iter(calls), _FIRST_SLICE, 0
    while some := list(islice(remaining, size)):
        lines = codec.encode_plain(some)
        if lines is None:
            snapshots = []
            for index, call in enumerate(some, seen):
                try:
                    snapshots.append(snapshot(call))
                except ArgumentError as error:
                    raise ArgumentError(f"Item {index}: {error}. No job was enqueued") from None
            if codec.references:
                session.flush()
            lines = b"".join(each.payload().replace(b"\n", b" ") + b"\n" for each in snapshots)
        yield len(some), lines
        seen += len(some)
        size = max(1, min(size * 4, 1_000, MOST_BYTES * len(some) // len(lines)))


def _payload_chunks(slices: Iterable[tuple[int, bytes]]) -> Iterator[bytearray]:
    """The payloads of one statement each, with line breaks only between them."""
    for chunk in chunks(slices, lambda each: (each[0], len(each[1]))):
        payloads = bytearray().join(lines for _, lines in chunk)
        chunk.clear()  # frees the slices before the statement runs
        del payloads[-1]
        yield payloads


def _new_jobs(
    template: JobTemplate,
    codec: ArgumentCodec,
    payloads: bytearray,
    headers: dict[str, str] | None,
    keys: Iterator[str | None],
) -> list[enqueue.NewJob]:
    task = template.values["task"]
    return [
        enqueue.NewJob(template, Snapshot(codec, payload, {}), JobHandle(task), headers, next(keys))
        for payload in bytes(payloads).split(b"\n")
    ]


def _insert_together(
    connection: Connection,
    template: JobTemplate,
    payloads: bytearray,
    parents: list[int],
    headers: dict[str, str] | None,
    announcement: Announcement,
) -> Sequence[int]:
    """Insert one chunk with one statement, and return the new ids in order."""
    c = template.columns
    shared = {**template.values, **dependencies.waiting_for(parents)}
    if headers:
        shared["headers"] = headers
    parameters = shared_parameters(shared)
    own, large = large_arguments.split_lines(c, payloads)
    parameters["payload_lines"] = own.decode()
    statement = _insert_lines(c, tuple(shared), notifies=announcement.take())
    with in_transaction(connection) if large else nullcontext():
        first, last, listed, *_ = connection.execute(statement, parameters).one()
        ids = msgspec.json.decode(listed, type=list[int]) if listed else range(first, last + 1)
        if large and len(ids) != len(large):
            _take_back(c).execute(connection, {"inserted_id": ids})
            raise ArgumentError(
                f"A trigger on {c.table.name} has skipped some of the jobs, so the others cannot "
                "be matched with their large arguments. No job was enqueued"
            )
        large_arguments.store(connection, c, zip(ids, large, strict=False))
    serial_keys = [shared["serial_key"]] if "serial_key" in shared else []
    signals.hold_back(connection, c, ids, parents, serial_keys)
    return ids


@per_model
def _insert_lines(c: JobColumns, shared: tuple[str, ...], *, notifies: bool) -> AnySelect:
    """One job per line of `payload_lines`, all with the same values in the `shared` columns.

    Returns the first and the last new id, and all of them as JSON if they are not consecutive.
    """
    lines = func.string_to_array(bindparam("payload_lines", type_=Text), constant("\n"))
    values: dict[str, Any] = {"payload": cast(func.unnest(lines), JSONB)}
    for key in shared:
        if key == DELAY:
            values["run_at"] = from_now(shared_parameter(key, Double()))
        else:
            values[key] = shared_value(c.table.c[key])
    inserted = insert(c.table).from_select(list(values), select(*values.values())).returning(c.id)
    new_id = inserted.cte("_inserted").c.id
    first, last = func.min(new_id), func.max(new_id)
    listed = select(cast(func.json_agg(new_id), Text)).correlate(None).scalar_subquery()
    return select(
        first, last, case((last - first >= func.count(), listed)), *notifying(c, notifies)
    )


@per_model
def _take_back(c: JobColumns) -> Chain:
    """Delete jobs that this transaction has inserted."""
    jobs = delete(c.table).where(looks_up(c.id, unnest("inserted", {"id": BigInteger()}).c.id))
    deleted = jobs.returning(*labelled_keys(c), *flow_columns(c)).cte("_taken_back")
    writes = (*after_leaving(c, deleted), *forgetting(deleted.c.key0, [c.arguments]))
    return Chain(select(func.count()).select_from(deleted), *writes)
