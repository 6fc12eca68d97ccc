"""Releasing the jobs that wait for a serial key or for their parents, as signals ask.

One transaction at a time acts on a key or a parent, under an advisory lock. None of this waits: if
that lock is taken, or a job is locked, or the database refuses to write it, then its signal is left
in the table to be tried again, and all the other jobs go on.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from sqla_queue.db.citus import hold_in_place
from sqla_queue.db.narrowing import check_constraints_at_once
from sqla_queue.db.precompiled import command
from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sqlstate import is_about_a_row
from sqla_queue.jobs import (
    bookmarks,
    dead_hooks,
    dependencies,
    serial,
    signal_reader,
    stored_results,
    waking,
)
from sqla_queue.jobs.failure_log import log_deaths
from sqla_queue.jobs.fencing import Claim, HeldClaim
from sqla_queue.jobs.notify import announce_on
from sqla_queue.jobs.refusals import Refusals
from sqla_queue.jobs.serial import Line
from sqla_queue.jobs.signal_reader import Position, Signal
from sqla_queue.schema.columns import JobColumns, Key
from sqla_queue.status import Status

_FORGOTTEN_AFTER = 60.0
"""A refused job that has not been tried for this long has gone, or was released elsewhere."""
_LARGE = 25
"""After a batch that wrote this many jobs, more batches are likely to follow."""
_QUIET_FOR = 0.05
"""Seconds after a large batch's NOTIFY in which the polls of the woken workers have to do."""

_Subject = str | int | tuple[int | None] | None
"""A serial key, a parent's id, or a sleeper's id in a tuple."""


@dataclass
class Memory:
    """What a worker keeps from batch to batch. Without it, bookmarks cannot be relied on."""

    tally: bookmarks.Tally = field(default_factory=bookmarks.Tally)
    unheard: set[str] = field(default_factory=set)
    """Keys with a signal that was read but not acted on, and that may belie their bookmark."""
    cuts: int = 0
    """How many batches in a row had more children than they could tell."""
    quiet_until: float = -math.inf


class Batch:
    """One batch of signals, acted on in one transaction."""

    def __init__(
        self,
        connection: Connection,
        c: JobColumns,
        position: Position,
        refusals: Refusals[Claim],
        memory: Memory | None,
        *,
        narrows: bool,
    ) -> None:
        self._connection, self._columns = connection, c
        self._memory, self._narrows = memory, narrows
        self.position = position
        """Where the next batch starts."""
        self.had_turn = self.is_full = self.has_progressed = False
        self.is_cut = False
        """Whether children remain to be told, so that the same signals have to be read again."""
        self.left: dict[int, bool] = {}
        """The signals that are still in the table, and whether a refusal is the reason."""
        self.written: list[int] = []
        """The jobs that it wrote without narrowing, which a deferred constraint may yet refuse."""
        self.keys: set[str] = set()
        """The serial keys that it looked at."""
        self._refusals = refusals
        self._unfinished: dict[_Subject, bool] = {}
        """What needs another try, and whether a refusal is the reason."""

    @property
    def is_large(self) -> bool:
        return len(self.written) >= _LARGE

    def run(self, again: list[int] | None) -> None:
        connection, c, memory = self._connection, self._columns, self._memory
        hold_in_place(connection, c.signals)
        taken = signal_reader.take(connection, c, again or self.position, as_worker=bool(memory))
        if taken is None:
            return
        self.had_turn, (snapshot, batch), start = True, taken, self.position
        if not again:
            self.is_full = len(batch) == signal_reader.BATCH
            stopped_at = max(batch)[:2] if self.is_full else None
            self.position = self.position.after(snapshot, stopped_at)
        ours = [each for each in batch if each.is_ours]
        if memory:
            memory.unheard.update(s.serial_key for s in batch if s.serial_key and not s.is_ours)
        if parents := sorted({each.job_id for each in ours if each.job_id and each.is_parent}):
            # The first of many children can run while the rest are told. Each part passes over
            # those before it, so the parts double.
            most = signal_reader.BATCH << memory.cuts if memory and not again else None
            self._tell_children(parents, most)
        if keyed := [each for each in ours if each.serial_key is not None]:
            self._move_lines(keyed)
        if sleepers := {each.sleeper_id for each in ours if each.sleeper_id}:
            for job, is_ours in self._wake(sleepers).items():
                self._put_off((job,), job, is_ours)
        if self.is_cut:
            self.position = start
            return
        self._delete_or_leave(batch)
        if snapshot is None:
            self.position = self.position.passing(self.left, instead_of=again or ())

    def _delete_or_leave(self, batch: list[Signal]) -> None:
        """Delete the signals that were acted on, but keep one for each unfinished key or parent."""
        ours = [each for each in batch if each.is_ours]
        kept = {
            subject: each.id
            for each in (sorted(ours, reverse=True) if self._unfinished else ())
            for subject in (
                each.serial_key,
                each.job_id if each.is_parent else None,
                (each.sleeper_id,),
            )
            if subject in self._unfinished
        }
        spent = {each.id for each in ours} - set(kept.values())
        deleted = signal_reader.delete(self._connection, self._columns, list(spent))
        self.has_progressed |= bool(deleted)
        self.left = {each.id: False for each in batch if each.id not in deleted}
        self.left |= {each: self._unfinished[subject] for subject, each in kept.items()}

    def _tell_children(self, parents: list[int], most: int | None) -> None:
        connection, c = self._connection, self._columns
        unwatched = dependencies.lock_unwatched(connection, c, parents)
        self._write(unwatched, partial(dependencies.watch, connection, c))
        links = dependencies.links(connection, c, parents, most)
        self.is_cut = most is not None and len(links) >= most
        stored_results.store(connection, c, {e.parent for e in links if e.is_done and e.is_large})
        died: list[int] = []
        self._write(
            sorted({each.job for each in links if each.is_ours}),
            lambda ids: died.extend(dependencies.update_children(connection, c, parents, ids)),
        )
        deaths: dict[Key, Status] = {(job_id,): Status.DEAD for job_id in died}
        log_deaths(connection, c, deaths)
        dead_hooks.died(connection, c, deaths)
        untold = [each for each in links if self._put_off(each.parent, each.job, each.is_ours)]
        # History may have dropped the parent by the time that these children can be told.
        stored_results.store(connection, c, {each.parent for each in untold if each.is_done})
        if told := [each for each in links if each.is_in_step and each.is_ours]:
            ready = self._wake({each.job for each in told})
            if left := [job for job in ready if self._put_off((job,), job, ready[job])]:
                waking.signal(connection, c, left)

    def _wake(self, sleepers: set[int]) -> dict[int, bool]:
        """Wake those that are ready. Return these, and whether each could be locked."""
        ready = waking.lock_ready(self._connection, self._columns, sorted(sleepers))
        ours = [job for job, is_ours in ready.items() if is_ours]
        self._write(ours, partial(waking.wake, self._connection, self._columns))
        return ready

    def _move_lines(self, keyed: list[Signal]) -> None:
        connection, c, memory = self._connection, self._columns, self._memory
        lines = self._lines(keyed)
        self.keys = {line.key for line in lines}
        ready = [line.next_job for line in lines if line.next_job and line.is_ours]
        self._write(ready, partial(serial.release, connection, c))
        moved, due = [], []
        for line in lines:
            is_released = line.next_job and not self._put_off(line.key, line.next_job, line.is_ours)
            if line.lowest and line.lowest < (line.bookmarked_job or 0):
                moved.append(line)
            elif is_released and memory and memory.tally.is_due(line.key):
                due.append(line)
        if due and bookmarks.are_needed(connection):
            moved += due
        if moved:
            new = {line.key: line.lowest for line in moved if line.lowest}
            bookmarks.replace(connection, c, [line.bookmark for line in moved], new)

    def _lines(self, keyed: list[Signal]) -> list[Line]:
        """Look at the signalled lines, from their bookmarks unless a signal says otherwise."""
        connection, c, memory = self._connection, self._columns, self._memory
        starts: dict[str, int] = {}
        for each in keyed:
            key = each.serial_key or ""
            start = (each.job_id or 0) if memory and key not in memory.unheard else 0
            starts[key] = min(start, starts.get(key, start))
        look = partial(serial.lines, connection, c, locks_all=self._narrows or not memory)
        lines = {line.key: line for line in look(starts)}
        # A job below a bookmark may have a signal that is yet to be read, and must not be passed.
        skipped = {
            key: min(line.bookmarked_job, starts[key])
            for key, line in lines.items()
            if line.next_job and line.bookmarked_job and starts[key]
        }
        if skipped:
            later = signal_reader.peek(connection, c, self.position)
            doubted = skipped if later is None else [k for k, j in later if j < skipped.get(k, 0)]
            if doubted:
                whole = look(dict.fromkeys(doubted, 0))
                lines |= {line.key: line for line in whole}
        return list(lines.values())

    def _write(self, jobs: list[int], write: Callable[[list[int]], object]) -> None:
        def write_or_undo(part: list[Claim]) -> int:
            with savepoint(self._connection):
                write([claim.key[0] for claim in part])
            return len(part)

        refused = 0
        if self._narrows:
            refused = self._refusals.attempt(list(map(_as_claim, jobs)), write_or_undo)
        elif jobs:
            write(jobs)
            self.written += jobs
        self.has_progressed |= len(jobs) > refused

    def _put_off(self, subject: _Subject, job: int, is_ours: bool) -> bool:
        """If the job could not be written, note that its key or parent needs another try."""
        is_refused = self._narrows and _as_claim(job) in self._refusals
        if is_refused or not is_ours:
            self._unfinished[subject] = is_refused and self._unfinished.get(subject, True)
        return is_refused or not is_ours


def release_batch(
    transaction: Callable[[], AbstractContextManager[Connection]],
    c: JobColumns,
    position: Position,
    refusals: Refusals[Claim],
    memory: Memory | None = None,
    again: list[int] | None = None,
) -> Batch:
    """Act on the next signals after `position`, or try those `again` that were left earlier.

    Savepoints would slow every batch down, so only a batch that has been refused is narrowed.
    """

    def attempt(*, narrows: bool) -> Batch:
        with transaction() as connection:
            if narrows and memory:  # an application's transaction keeps its own settings
                command(connection, "SET LOCAL lock_timeout = '25ms'")
                check_constraints_at_once(connection)
            batch = Batch(connection, c, position, refusals, memory, narrows=narrows)
            batch.run(again)
            if memory and batch.has_progressed and (now := time.monotonic()) > memory.quiet_until:
                announce_on(connection, c)
                memory.quiet_until = now + _QUIET_FOR * batch.is_large
        for job in batch.written if refusals else ():
            refusals.forget(_as_claim(job))
        if memory:
            memory.unheard -= batch.keys
            # Other tries must not shrink the parts, or locked children would fill every one.
            if batch.had_turn and not again:
                memory.cuts = memory.cuts + 1 if batch.is_cut else 0
        return batch

    for each in refusals.rows:
        if time.monotonic() > each.retry_at + _FORGOTTEN_AFTER:
            refusals.forget(each.claim)
    try:
        return attempt(narrows=bool(again))
    except DBAPIError as error:
        if not is_about_a_row(error):
            raise
    return attempt(narrows=True)


def _as_claim(job: int) -> Claim:
    return HeldClaim((job,), 0)
