"""Throughput, waiting times and failures over time, from the jobs' own rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Self

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Integer,
    Table,
    Text,
    cast,
    func,
    literal_column,
    select,
)

from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, one_of
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import failure_times
from sqla_queue.queries import depths, filters, sampling
from sqla_queue.queries.filters import JobFilter
from sqla_queue.queries.sampling import BlockSample
from sqla_queue.schema.columns import QueueColumns

READ_WHOLE_UP_TO = 300_000
BLOCKS_READ = 1_500
ERROR_LISTS_READ = 5_000
"""The most `errors` values that a chart unpacks. They hold tracebacks, so each is slow to read."""

_ALL_TASKS = ""
_FEWEST_READ = 50
_PROBES = 500
_MOST_BUCKETS = 2_000


@dataclass
class Bucket:
    start: datetime
    done: int = 0
    cancelled: int = 0
    dead: int = 0
    """Jobs that died then, and are still dead."""
    failed: int = 0
    """Attempts that ended in an error, last ones and those of discarded jobs included."""
    mean_wait: float | None = None
    """Seconds from due to started, for the last attempts of the jobs that were done."""
    longest_wait: float | None = None
    mean_duration: float | None = None
    """Seconds from started to done."""
    longest_duration: float | None = None


@dataclass
class Activity:
    step: float
    """Seconds from one bucket to the next. The last one ends now."""
    buckets: list[Bucket] = field(default_factory=list)
    is_estimate: bool = False

    def total(self, count: Literal["done", "cancelled", "dead", "failed"]) -> int:
        return sum(getattr(each, count) for each in self.buckets)

    def mean(self, of: Literal["mean_wait", "mean_duration"]) -> float | None:
        """The mean over all the jobs that were done."""
        known = [(b.done, value) for b in self.buckets if (value := getattr(b, of)) is not None]
        jobs = sum(done for done, _ in known)
        return sum(done * value for done, value in known) / jobs if jobs else None


def activity(
    connection: Connection, c: QueueColumns, period: float, buckets: int, wanted: JobFilter
) -> Activity:
    return _Chart(connection, c, wanted, period, buckets, by_task=False).read().of(_ALL_TASKS)


def by_task(
    connection: Connection, c: QueueColumns, period: float, buckets: int
) -> dict[str, Activity]:
    chart = _Chart(connection, c, {}, period, buckets, by_task=True).read()
    return {task: chart.of(task) for task in sorted(chart.buckets)}


def _recent_blocks(connection: Connection, history: Table, since: datetime) -> BlockSample:
    """A sample of the blocks of history that hold jobs finished after `since`.

    The finishing time has no index. But rows are appended, so recent ones lie together, and a few
    evenly spaced probes find them.
    """
    if not sampling.sample_of(connection, history, whole_up_to=READ_WHOLE_UP_TO).is_partial:
        return sampling.WHOLE
    lengths = sampling.sizes(connection, history)
    gap = math.ceil(sum(lengths) / _PROBES)
    hits = BlockSample(range(0, max(lengths), gap)).read(
        connection,
        select(literal_column("tableoid").label("part")).where(history.c.finished_at >= since),
        lambda seen: select(seen.c.part, seen.c.block_number).distinct(),
    )
    # Recent rows may lie on either side of a probe that found some. They may also lie at the end of
    # a partition, after its last probe.
    stretches = {near for _, block in hits for near in (block // gap - 1, block // gap)}
    stretches |= {length // gap - back for length in lengths for back in (0, 1)}
    blocks = [n for at in sorted(stretches) if at >= 0 for n in range(at * gap, (at + 1) * gap)]
    step = math.ceil((len(hits) + 2) * gap / BLOCKS_READ)
    return BlockSample(blocks[step // 2 :: step], step)


class _Chart:
    """Buckets for each task, or one row of them under `_ALL_TASKS`."""

    def __init__(
        self,
        connection: Connection,
        c: QueueColumns,
        wanted: JobFilter,
        period: float,
        buckets: int,
        *,
        by_task: bool,
    ) -> None:
        if buckets > _MOST_BUCKETS:
            raise ArgumentError(f"buckets can be at most {_MOST_BUCKETS}, not {buckets}")
        self._connection, self._columns, self._wanted = connection, c, wanted
        self._is_by_task, self._step, self._last = by_task, period / buckets, buckets - 1
        start = connection.execute(select(NOW)).scalar_one().timestamp() - period
        starts = [datetime.fromtimestamp(start + self._step * n, UTC) for n in range(buckets)]
        self._since, self._is_estimate = starts[0], False
        self.buckets = defaultdict[str, list[Bucket]](lambda: list(map(Bucket, starts)))

    def read(self) -> Self:
        connection, c = self._connection, self._columns
        live = sampling.sample_of(connection, c.table, whole_up_to=READ_WHOLE_UP_TO)
        if (finished := c.finished_table) is c.table:
            self._add_finished(c.table, live)
        else:
            recent = _recent_blocks(connection, finished, self._since)
            self._add_finished(finished, recent)
            self._add_failures(finished, recent)
        self._add_failures(c.table, live)
        self._add_discarded_failures()
        self._add_dead()
        return self

    def of(self, task: str) -> Activity:
        return Activity(self._step, self.buckets[task], self._is_estimate)

    def _add_finished(self, table: Table, sample: BlockSample) -> None:
        c = self._columns
        status, due, started, finished = (
            table.c[column.key] for column in (c.status, c.run_at, c.started_at, c.finished_at)
        )
        rows = select(
            self._task(table),
            self._index(finished).label("bucket"),
            status.label("status"),
            func.greatest(epoch(started - due), constant(0)).label("wait"),
            epoch(finished - started).label("duration"),
        ).where(finished >= self._since, one_of(status, ["done", "cancelled"]), *self._where(table))

        def summary(seen: FromClause) -> AnySelect:
            group = (seen.c.task, seen.c.bucket, seen.c.status)
            times = (f(of) for of in (seen.c.wait, seen.c.duration) for f in (func.avg, func.max))
            return select(*group, func.count(), *times).group_by(*group)

        for task, index, outcome, jobs, *times in sample.read(self._connection, rows, summary):
            bucket = self.buckets[task][index]
            setattr(bucket, outcome, jobs * sample.weight)
            if outcome == "done":
                bucket.mean_wait, bucket.longest_wait = times[:2]
                bucket.mean_duration, bucket.longest_duration = times[2:]
        self._is_estimate |= sample.is_partial

    def _add_failures(self, table: Table, sample: BlockSample) -> None:
        c = self._columns
        errors, finished = table.c[c.errors.key], table.c[c.finished_at.key]
        is_recent: Any = finished >= self._since
        rows = select(self._task(table), errors.label("errors")).where(
            func.jsonb_typeof(errors) == constant("array"),
            finished.is_(None) | is_recent if table is c.table else is_recent,
            *self._where(table),
        )
        for task, index, failures, step in sample.read(self._connection, rows, self._failures):
            self.buckets[task][index].failed += failures * step * sample.weight
            self._is_estimate |= step > 1
        self._is_estimate |= sample.is_partial

    def _add_discarded_failures(self) -> None:
        since, queue, task = (
            self._since.timestamp(),
            self._wanted.get("queue"),
            self._wanted.get("task"),
        )
        tasks = (task,) if isinstance(task, str) else task
        for each in failure_times.remembered(self._connection, self._columns):
            is_wanted = queue in (None, each.queue) and (tasks is None or each.task in tasks)
            if is_wanted and each.at >= since:
                index = min(int((each.at - since) / self._step), self._last)
                bucket = self.buckets[each.task if self._is_by_task else _ALL_TASKS][index]
                bucket.failed += each.attempts

    def _add_dead(self) -> None:
        c, most = self._columns, depths.EXACT_UP_TO
        where = filters.conditions(c, c.table, {**self._wanted, "status": "dead"})
        dead = select(self._task(c.table), self._index(c.finished_at).label("bucket")).where(*where)
        dead = dead.where(c.finished_at >= self._since).order_by(c.finished_at.desc())
        group = dead.limit(constant(most + 1)).subquery("dead").c
        with steered(self._connection, FRESH_PLANS):
            tally: Sequence[Any] = self._connection.execute(
                select(*group, func.count()).group_by(*group)
            ).all()
        for task, index, jobs in tally:
            self.buckets[task][index].dead = jobs
        self._is_estimate |= sum(jobs for *_, jobs in tally) > most

    def _failures(self, seen: FromClause) -> AnySelect:
        """Count failed attempts per bucket. Of a task's many rows, every `step`th is unpacked."""
        part = func.count().over(partition_by=seen.c.task)
        # The cap keeps a task with few failures from vanishing beside one with many.
        cap = func.ceil(part / constant(_FEWEST_READ))
        share = func.least(func.ceil(func.count().over() / constant(ERROR_LISTS_READ)), cap)
        numbered = select(
            seen.c.task,
            seen.c.errors,
            func.row_number().over(partition_by=seen.c.task).label("row"),
            cast(share, Integer).label("step"),
        ).subquery("numbered")
        entries, at = failure_times.unpacked(numbered)
        failures = (
            select(numbered.c.task, self._index(at).label("bucket"), numbered.c.step)
            .select_from(entries)
            .where(numbered.c.row % numbered.c.step == constant(0), at >= self._since)
            .subquery("failures")
        )
        task, bucket, step = failures.c
        return select(task, bucket, func.count(), step).group_by(task, bucket, step)

    def _task(self, table: Table) -> ColumnElement[str]:
        task = self._columns.task_in(table) if self._is_by_task else constant(_ALL_TASKS)
        return cast(task, Text).label("task")

    def _index(self, time: ColumnElement[Any]) -> ColumnElement[int]:
        """The number of the bucket that `time` falls in."""
        steps = func.floor(epoch(time - self._since).op("/")(self._step))
        return cast(func.least(steps, constant(self._last)), Integer)

    def _where(self, table: Table) -> list[Any]:
        """A discarded row has no status, but its failures still count."""
        return filters.conditions_beside_status(self._columns, table, self._wanted)
