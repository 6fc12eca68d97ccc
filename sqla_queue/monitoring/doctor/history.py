"""Whether history has its partitions, and loses them on time."""

import math

from sqlalchemy import exists, select

from sqla_queue.maintenance import partitions, partman
from sqla_queue.maintenance.partitions import History
from sqla_queue.maintenance.retention import DAY
from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.monitoring.formatting import format_bytes, format_duration
from sqla_queue.schema.columns import JobColumns


def partitioning(exam: Examination) -> None:
    c = exam.columns.as_jobs
    if c is None:
        return
    history = partitions.read(exam.connection, c)
    table, by_partman = history.table, partman.manages(exam.connection, history)
    manager = "pg_partman" if by_partman else "sqla_queue"
    size = sum(each.bytes for each in [*history.partitions, history.default] if each)
    count = len(history.partitions)
    summary = f"{format_bytes(size)} in {count} partitions, managed by {manager}"
    period = history.retention.period
    if not by_partman:
        summary += f", kept for {'ever' if math.isinf(period) else format_duration(period)}"
    if publishers := ", ".join(history.publications.by_partition):
        summary += f", published partition by partition in {publishers}"
    exam.add_reading(
        "history", "History", summary, {"size": size, "partitions": count, "by": manager}
    )
    remedy = (
        "Have pg_partman's run_maintenance_proc() run regularly, and move rows out of the default "
        "partition with its partition_data_proc()"
        if by_partman
        else f"Run `sqla-queue maintain` as {table.owner}, from cron if the workers' role does not "
        "own the table. If it runs out of time, give it a longer --statement-timeout"
    )
    is_uncovered = any(span.holds(history.now) for span in history.missing)
    if history.default is None and c.keeps_history:
        exam.add_finding(
            "missing_default_partition",
            f"{table.name} has no default partition, so jobs cannot finish without one for now",
            f"CREATE TABLE ... PARTITION OF {table.sql} DEFAULT",
            critical=is_uncovered,
        )
    if by_partman and publishers:
        exam.add_finding(
            "partitions_stop_replication",
            f"The next partition that pg_partman makes will stop the subscribers of {publishers}",
            "Run `sqla-queue maintain` as a role that may delete from pg_partman's part_config",
        )
    if partman.drops_chosen_history(exam.connection, history):
        exam.add_finding(
            "history_dropped_early",
            f"pg_partman keeps {table.name} for less time than a service chose",
            f"Run `sqla-queue maintain` as {table.owner}",
        )
    if is_uncovered and not publishers and _is_in_use(exam, c, history):
        exam.add_finding("missing_partition", f"{table.name} has no partition for now", remedy)
    if history.expired and not by_partman:
        overdue = history.retention.expired_before(history.now) - history.expired[0].span.upper
        if overdue > DAY:
            name, late = history.expired[0].name, format_duration(overdue)
            exam.add_finding(
                "expired_partition", f"{name} expired {late} ago and is still there", remedy
            )


def _is_in_use(exam: Examination, c: JobColumns, history: History) -> bool:
    """A queue that has just been created has no partitions yet, and needs none."""
    if history.partitions or exam.workers or exam.earlier:
        return True
    return bool(exam.connection.scalar(select(exists(select(c.history.c.id)))))
