"""Enqueueing any number of jobs, in linear time and bounded memory."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

import msgspec
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from sqla_queue.codec.arguments import ArgumentCodec, Snapshot
from sqla_queue.errors import ArgumentError
from sqla_queue.operations import enqueue
from sqla_queue.operations.announce import Announcement, announcement_of
from sqla_queue.operations.handles import JobBatch, JobHandle
from sqla_queue.operations.sessions import connection_for
from sqla_queue.operations.templates import JobTemplate
from sqla_queue.sql import enqueue as enqueue_sql
from sqla_queue.sql.multirow import MOST_BYTES, chunks, shared_parameters

_FIRST_SLICE = 16

Arguments = Mapping[str, object]


def enqueue_many(
    session: Session,
    template: JobTemplate,
    codec: ArgumentCodec,
    calls: Iterable[Arguments],
    snapshot: Callable[[Arguments], Snapshot],
    headers: dict[str, str] | None,
) -> JobBatch:
    """Insert all the jobs or, if one is refused, none."""
    session.flush()
    c = template.columns
    connection = connection_for(session, c)
    # Unique keys and Python defaults differ from job to job, so such jobs can't share their values.
    needs_own_rows = template.is_unique or c.computes_defaults(beside=template.values)
    batch, parents = JobBatch(), template.parent_ids()
    inserted = array("q")
    try:
        for chunk in _payload_chunks(_slices(session, codec, calls, snapshot)):
            announcement = announcement_of(session, connection, c)
            if needs_own_rows:
                jobs = _new_jobs(template, codec, chunk, headers)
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
            connection.execute(enqueue_sql.take_back(c), {"rows_key0": inserted})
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
    if not isinstance(calls, Sequence):  # a generator may yield the same dict again and again
        remaining = (call.copy() if type(call) is dict else call for call in remaining)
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
) -> list[enqueue.NewJob]:
    task = template.values["task"]
    return [
        enqueue.NewJob(template, Snapshot(codec, payload, {}), JobHandle(task), headers)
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
    shared = {**template.values, **enqueue.waiting_for(parents)}
    if headers:
        shared["headers"] = headers
    parameters = shared_parameters(shared)
    parameters["payload_lines"] = payloads.decode()
    statement = enqueue_sql.insert_bulk(c, tuple(shared), notifies=announcement.take())
    first, last, listed, *_ = connection.execute(statement, parameters).one()
    ids = msgspec.json.decode(listed, type=list[int]) if listed else range(first, last + 1)
    serial_keys = [shared["serial_key"]] if "serial_key" in shared else []
    enqueue.hold_back(connection, c, ids, parents, serial_keys)
    return ids
