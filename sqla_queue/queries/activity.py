"""Throughput, waiting times and failures over time, from the jobs' own rows."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    DateTime,
    FromClause,
    Integer,
    Table,
    Text,
    case,
    cast,
    func,
    literal_column,
    select,
    true,
)

from sqla_queue.db.expressions import NOW, AnySelect, constant, epoch, one_of
from sqla_queue.db.settings import FRESH_PLANS, steered
from sqla_queue.errors import ArgumentError
from sqla_queue.queries import depths, filters, sampling
from sqla_queue.queries.filters import JobFilter
from sqla_queue.queries.sampling import BlockSample
from sqla_queue.schema.columns import QueueColumns

READ_WHOLE_UP_TO = 300_000
BLOCKS_READ = 2_500
ERROR_LISTS_READ = 5_000
"""The most `errors` values that a chart unpacks. They hold tracebacks, so each is slow to read."""

_PROBES = 500
_MOST_BUCKETS = 2_000
_ISO_TIME = (
    "^2[0-9]{3}-(0[1-9]|1[0-2])-[0-3][0-9]T([01][0-9]|2[0-3])(:[0-5][0-9]){2}([.][0-9]{1,6})?"
    "[+-](0[0-9]|1[0-5]):[0-5][0-9]$"
)


@dataclass
class Bucket:
    start: datetime
    done: int = 0
    cancelled: int = 0
    dead: int = 0
    """Jobs that died then, and are still dead."""
    failed: int = 0
    """Attempts that ended in an error, last ones included."""
    mean_wait: float | None = None
    """Seconds from due to started, for the last attempts of the jobs that were done."""
    longest_wait: float | None = None
    mean_duration: float | None = None
    """Seconds from started to done."""


@dataclass
class Activity:
    step: float
    """Seconds from one bucket to the next. The last one ends now."""
    buckets: list[Bucket] = field(default_factory=list)
    is_estimate: bool = False


def activity(
    connection: Connection, c: QueueColumns, period: float, buckets: int, wanted: JobFilter
) -> Activity:
    if buckets > _MOST_BUCKETS:
        raise ArgumentError(f"buckets can be at most {_MOST_BUCKETS}, not {buckets}")
    now = connection.execute(select(NOW)).scalar_one().timestamp()
    chart = _Chart(connection, c, wanted, now - period, period / buckets, buckets)
    live = sampling.sample_of(connection, c.table, whole_up_to=READ_WHOLE_UP_TO)
    if (finished := c.finished_table) is c.table:
        chart.add_finished(c.table, live)
    else:
        recent = _recent_blocks(connection, finished, chart.since)
        chart.add_finished(finished, recent)
        chart.add_failures(finished, recent)
    chart.add_failures(c.table, live)
    chart.add_dead()
    return chart.activity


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


def _time_or_null(text: ColumnElement[str]) -> ColumnElement[Any]:
    """A cast that cannot fail, whatever plain SQL has put in an error's entry.

    No pattern knows the length of each month, so the days are added to the month's first.
    """
    first = func.left(text, constant(8)).concat(constant("01"))
    month = cast(first.concat(func.substr(text, constant(11))), DateTime(timezone=True))
    days = cast(func.substr(text, constant(9), constant(2)), Integer) - constant(1)
    time = month + literal_column("interval '24 hours'").op("*", precedence=8)(days)
    return case((text.regexp_match(constant(_ISO_TIME)), time))


class _Chart:
    def __init__(
        self,
        connection: Connection,
        c: QueueColumns,
        wanted: JobFilter,
        start: float,
        step: float,
        buckets: int,
    ) -> None:
        self._connection, self._columns, self._wanted = connection, c, wanted
        starts = [datetime.fromtimestamp(start + step * index, UTC) for index in range(buckets)]
        self.since = starts[0]
        self.activity = Activity(step, [Bucket(each) for each in starts])

    def add_finished(self, table: Table, sample: BlockSample) -> None:
        c = self._columns
        status, due, started, finished = (
            table.c[column.key] for column in (c.status, c.run_at, c.started_at, c.finished_at)
        )
        rows = select(
            self._index(finished).label("bucket"),
            status.label("status"),
            func.greatest(epoch(started - due), constant(0)).label("wait"),
            epoch(finished - started).label("duration"),
        ).where(finished >= self.since, one_of(status, ["done", "cancelled"]), *self._where(table))

        def summary(seen: FromClause) -> AnySelect:
            group, wait = (seen.c.bucket, seen.c.status), seen.c.wait
            times = (func.avg(wait), func.max(wait), func.avg(seen.c.duration))
            return select(*group, func.count(), *times).group_by(*group)

        for index, outcome, jobs, *times in sample.read(self._connection, rows, summary):
            bucket = self.activity.buckets[index]
            setattr(bucket, outcome, jobs * sample.weight)
            if outcome == "done":
                bucket.mean_wait, bucket.longest_wait, bucket.mean_duration = times
        self.activity.is_estimate |= sample.is_partial

    def add_failures(self, table: Table, sample: BlockSample) -> None:
        c = self._columns
        errors, finished = table.c[c.errors.key], table.c[c.finished_at.key]
        is_recent: Any = finished >= self.since
        rows = select(errors.label("errors")).where(
            func.jsonb_typeof(errors) == constant("array"),
            finished.is_(None) | is_recent if table is c.table else is_recent,
            *self._where(table),
        )
        for index, failures, step in sample.read(self._connection, rows, self._failures):
            self.activity.buckets[index].failed += failures * step * sample.weight
            self.activity.is_estimate |= step > 1
        self.activity.is_estimate |= sample.is_partial

    def add_dead(self) -> None:
        c, most = self._columns, depths.EXACT_UP_TO
        where = filters.conditions(c, c.table, {**self._wanted, "status": "dead"})
        dead = select(self._index(c.finished_at).label("bucket")).where(*where)
        dead = dead.where(c.finished_at >= self.since).order_by(c.finished_at.desc())
        index = dead.limit(constant(most + 1)).subquery("dead").c.bucket
        with steered(self._connection, FRESH_PLANS):
            tally = self._connection.execute(select(index, func.count()).group_by(index)).all()
        for number, jobs in tally:
            self.activity.buckets[number].dead = jobs
        self.activity.is_estimate |= sum(jobs for _, jobs in tally) > most

    def _failures(self, seen: FromClause) -> AnySelect:
        """Count failed attempts per bucket. Of many rows, only every `step`th is unpacked."""
        share = func.ceil(func.count().over() / constant(ERROR_LISTS_READ))
        numbered = select(
            seen.c.errors, func.row_number().over().label("row"), cast(share, Integer).label("step")
        ).subquery("numbered")
        entry = func.jsonb_array_elements(numbered.c.errors).table_valued("value").lateral("entry")
        at = _time_or_null(entry.c.value.op("->>", return_type=Text)(constant("at")))
        failures = (
            select(self._index(at).label("bucket"), numbered.c.step)
            .select_from(numbered.join(entry, true()))
            .where(numbered.c.row % numbered.c.step == constant(0), at >= self.since)
            .subquery("failures")
        )
        bucket, step = failures.c
        return select(bucket, func.count(), step).group_by(bucket, step)

    def _index(self, time: ColumnElement[Any]) -> ColumnElement[int]:
        """The number of the bucket that `time` falls in."""
        steps = func.floor(epoch(time - self.since).op("/")(self.activity.step))
        return cast(func.least(steps, constant(len(self.activity.buckets) - 1)), Integer)

    def _where(self, table: Table) -> list[Any]:
        return filters.conditions(self._columns, table, self._wanted)
