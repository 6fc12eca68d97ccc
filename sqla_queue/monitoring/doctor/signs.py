"""The four signs of outgrowing PostgreSQL. One alone has a cure, but two together seldom do."""

import math
from collections import Counter
from dataclasses import asdict

from sqlalchemy import text

from sqla_queue.db import readings, registry
from sqla_queue.maintenance import server_stats
from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.monitoring.formatting import format_bytes, format_duration

# The fewest seconds over which a WAL rate counts. A shorter time may show only a burst.
_SHORTEST_RATE = 30
_GREEDIEST_SLOT = text("""
SELECT slot_name, CAST(:position AS bigint) - (restart_lsn - '0/0')::bigint
FROM pg_replication_slots WHERE restart_lsn IS NOT NULL ORDER BY 2 DESC LIMIT 1""")


def dead_tuples(exam: Examination) -> None:
    now, then, live = exam.tuples, exam.baseline, exam.tuples.live
    summary = f"{now.dead:,} dead, {live:,} live"
    lasting, change, window = now.dead, None, None
    if then:
        # A busy queue always has many fresh dead tuples. Only those that died before the baseline
        # sample count, because vacuum has had time to remove them.
        lasting -= now.died - then.died
        change, window = now.dead - then.dead, exam.present.at - then.at
        summary += f", {change:+,} in {format_duration(window)}"
    else:
        exam.cannot_see(
            "Trends need an earlier sample, which workers and `sqla-queue maintain` take"
        )
    holds = lasting >= max(exam.thresholds.dead_tuples, live / 5)
    values = {"dead": now.dead, "live": live, "change": change, "window": window}
    exam.add_reading("dead_tuples", "Dead tuples", summary, values, holds)
    if holds:
        exam.add_finding(
            "dead_tuples",
            f"Vacuum is not keeping up with {exam.table.name}: {summary}",
            "End whatever holds vacuum back. If nothing does, lower autovacuum_naptime or raise "
            f"autovacuum_max_workers, and run VACUUM {exam.table.sql}",
        )


def wal(exam: Examination) -> None:
    now, then = server_stats.wal(exam.connection), exam.baseline
    window = exam.present.at - then.at if then else 0
    rate = None
    if now.position is None:
        exam.cannot_see("This server does not tell how much WAL it writes")
    elif then and then.wal_position is not None:
        rate = (now.position - then.wal_position) / window
    is_fast = window >= _SHORTEST_RATE and (rate or 0) >= exam.thresholds.wal_rate
    is_large = (now.size or 0) > exam.thresholds.wal_overflow * (now.max_size or math.inf)
    summary = "size unknown" if now.size is None else f"{format_bytes(now.size)} on disk"
    if rate is not None:
        summary += f", {format_bytes(rate)} a second over {format_duration(window)}"
    if now.size is None:
        exam.cannot_see("The size of the WAL needs GRANT pg_monitor to this role")
    values = {"size": now.size, "rate": rate, "max_size": now.max_size}
    exam.add_reading("wal", "WAL", summary, values, is_fast or is_large)
    if is_large and now.max_size:
        slots = readings.read(exam.connection, _GREEDIEST_SLOT, {"position": now.position})
        slot, kept = slots[0] if slots else (None, None)
        exam.add_finding(
            "wal_size",
            f"The WAL is far past max_wal_size, {format_bytes(now.max_size)}: {summary}",
            f"Slot {slot} keeps {format_bytes(kept)} of it. Revive its consumer or drop it, "
            "and set max_slot_wal_keep_size"
            if kept and kept > now.max_size
            else "Check that archive_command succeeds, and look at wal_keep_size",
        )
    if is_fast:
        exam.add_finding(
            "wal_rate",
            f"The server writes a great deal of WAL: {summary}",
            "Pass keys in place of large payloads, use batch tasks, raise max_wal_size so that "
            "checkpoints are rarer, and set wal_compression",
        )


def connections(exam: Examination) -> None:
    if (now := server_stats.connections(exam.connection)) is None:
        exam.cannot_see("The number of connections needs GRANT SELECT ON pg_stat_activity")
        return
    holds = now.used >= exam.thresholds.connection_share * now.limit
    summary = f"{now.used} of {now.limit} in use"
    exam.add_reading("connections", "Connections", summary, asdict(now), holds)
    if holds:
        exam.add_finding(
            "connections",
            f"The server is running out of connections: {summary}",
            "Run fewer worker processes with more concurrency each, shrink the application's "
            "pools, or put PgBouncer in front",
        )


def consumer_groups(exam: Examination) -> None:
    entries = exam.connection.execute(registry.entries(exam.columns, registry.Kind.GROUP))
    groups = Counter(entry.data["topic"] for entry in entries).most_common()
    crowded = [(topic, n) for topic, n in groups if n > exam.thresholds.groups_per_topic]
    summary = ", ".join(f"{topic}: {count}" for topic, count in groups[:5]) or "no topics"
    exam.add_reading("consumer_groups", "Groups per topic", summary, dict(groups), bool(crowded))
    for topic, count in crowded:
        exam.add_finding(
            "consumer_groups",
            f"Topic {topic} has {count} consumer groups, so each event is written {count} times",
            "Remove groups that are no longer used, or relay the topic to a broker and let that "
            "fan it out",
        )


def advise(exam: Examination) -> None:
    if exam.diagnosis.advises_broker:
        signs = [reading.title for reading in exam.diagnosis.signs]
        exam.add_finding(
            "outgrown",
            f"{len(signs)} signs of outgrowing PostgreSQL hold together: {', '.join(signs)}",
            "If they outlast their own remedies, move the busiest traffic to a dedicated broker "
            "such as RabbitMQ or Kafka. A relay keeps publishing transactional",
        )
