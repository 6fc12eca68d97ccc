"""A flush of many unlike jobs, and changes to many jobs by their ids."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import DateTime, event
from sqlalchemy.orm import DeclarativeBase, mapped_column

from sqla_queue import JobMixin, JobQueue
from tests.claims.test_plans import nodes

ODD = ['a "b", {c}', "\\", "NULL", " ", "Ünï\n%s :x"]
STORED = (
    "SELECT (task, payload, queue, priority, max_attempts, headers, unique_key, serial_key, status,"
    " tenant_id, expires_after, unique_until_finished, CASE WHEN run_at > '2090-01-01' THEN run_at"
    " END, CASE WHEN run_at < '2090-01-01' THEN run_at - enqueued_at END)::text FROM jobs"
    " WHERE id = :id"
)


@pytest.mark.parametrize(
    "options",
    [
        lambda n: {"queue": f"{ODD[0]}{n}", "priority": -n, "delay": n + 0.5, "expires": 99 + n},
        lambda n: {"run_at": datetime(2099, 1, 1, n, tzinfo=UTC), "serial": f"{ODD[n]}s"},
        lambda n: {"unique": f"{ODD[n]}u", "unique_until": "finished"},
        lambda n: {"unique": n, "debounce": n + 1, "columns": {"tenant_id": n or None}},
    ],
)
def test_jobs_of_one_flush_are_stored_as_each_would_be_alone(app, options):
    note = app.jobs.task(name="note")(lambda text: None)
    app.jobs.on_enqueue(lambda task, queue, headers: headers.update(odd=ODD[0] + queue))
    statements, stored = [], []
    event.listen(app.engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    for is_alone in (True, False):
        with app.Session.begin() as session:
            handles = []
            for n, text in enumerate(ODD):
                handles.append(session.enqueue(note.using(**options(n)), text))
                if is_alone:
                    session.flush()
        stored.append([app.sql(STORED, id=handle.id)[0] for handle in handles])
        app.sql("DELETE FROM jobs")
    assert stored[0] == stored[1]
    inserts = [each for each in statements if each.startswith("INSERT INTO jobs ")]
    assert ["unnest" in each for each in inserts] == [False] * len(ODD) + [True]


@pytest.mark.parametrize("step", [1, -1])
def test_a_naive_time_does_not_take_the_offset_from_another_jobs(app, step):
    class Own(DeclarativeBase):
        pass

    class Timed(JobMixin, Own):
        __tablename__ = "timed"
        seen_at = mapped_column(DateTime(timezone=True))

    Own.metadata.create_all(app.engine)
    noop = JobQueue(Timed, app.engine).task(name="noop")(lambda: None)
    aware = datetime(2030, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    with app.Session.begin() as session:
        for time in [datetime(2020, 1, 1), aware][::step]:
            session.enqueue(noop.using(columns={"seen_at": time}))
    assert app.sql("SELECT max(seen_at) FROM timed") == [aware]


def test_changing_jobs_by_id_does_not_compare_each_job_with_every_id(app):
    app.sql("ALTER TABLE jobs SET (autovacuum_enabled = false)")
    ids = app.enqueue_many(app.jobs.task(name="noop")(lambda: None), [{}] * 1000)
    sent = []
    event.listen(app.engine, "before_cursor_execute", lambda *given: sent.append(given[2:4]))
    with app.Session() as session:
        assert app.jobs.reschedule(session, ids, delay=60) == 1000
        [(sql, parameters)] = (each for each in sent if each[0].startswith("UPDATE"))
        explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}"
        plan = session.connection().exec_driver_sql(explain, parameters).scalar()[0]["Plan"]
    assert sum(node.get("Rows Removed by Join Filter", 0) for node in nodes(plan)) < 1000
