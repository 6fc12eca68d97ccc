from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import create_engine

from sqla_queue import JobQueue
from sqla_queue.maintenance import expired_rows
from sqla_queue.maintenance.history import delete_expired_rows
from sqla_queue.maintenance.retention import Span, gaps
from tests.support.maintaining import (
    a_maintainer,
    count,
    finished,
    maintain,
    old_partition,
    open_transaction,
    partitions,
    queue_keeping,
)
from tests.support.roles import as_plain_role
from tests.support.waiting import wait_until


def quick(app):
    return app.jobs.task(name="quick")(lambda: None)


def test_burst_worker_makes_partitions_before_its_first_job_and_drops_expired_ones(app):
    expired, kept = old_partition(app, days_ago=8), old_partition(app, days_ago=7)
    seen = []
    app.enqueue(app.jobs.task(name="look")(lambda: seen.extend(partitions(app))))
    app.work()
    (home,) = app.sql("SELECT tableoid::regclass::text FROM jobs_history WHERE task = 'look'")
    assert home in seen
    assert home != "jobs_history_default"
    wait_until(lambda: app.work() or expired not in partitions(app))
    assert kept in partitions(app)


async def test_worker_on_an_async_engine_makes_partitions(app, async_app):
    quick(async_app)
    async with async_app.jobs.worker():
        assert len(partitions(app)) > 1


def test_second_round_has_nothing_to_do(app):
    assert len(maintain(app.jobs).done) == 4
    report = maintain(app.jobs)
    assert report.done == report.put_off == report.refused == []


def test_rounds_at_once_make_each_partition_once(app):
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: maintain(app.jobs, on_request=False), range(4)))
    reports.append(maintain(app.jobs))
    assert sum(len(each.done) for each in reports) == len(partitions(app)) - 1 == 4
    assert [each.refused for each in reports] == [[]] * 5


def test_strays_of_weeks_are_moved_into_partitions_or_expire(app):
    for days in (0, 1, 5, 9, 30):
        finished(app, days_ago=days, count=10)
    maintain(app.jobs)
    assert count(app, "jobs_history_default") == 0
    assert count(app, "jobs_history") == 30


def test_too_many_strays_stay_put_while_new_jobs_get_a_partition(app):
    finished(app, days_ago=0, count=20_001)
    finished(app, days_ago=9, count=12_000)
    wait_until(lambda: not maintain(app.jobs, statement_timeout=1).put_off)
    assert count(app, "jobs_history_default") == 20_001
    finished(app, days_ago=0)
    assert count(app, "jobs_history_default") == 20_001
    maintain(app.jobs, statement_timeout=20)
    assert (count(app, "jobs_history_default"), count(app, "jobs_history")) == (0, 20_002)


def test_expiry_reaches_the_end_of_a_large_default_partition_a_few_pages_at_a_time(
    app, monkeypatch
):
    monkeypatch.setattr(expired_rows, "PAGES_PER_BATCH", 10)
    finished(app, days_ago=1, count=5000)
    finished(app, days_ago=20, count=10)
    with a_maintainer(app.jobs) as maintainer:
        assert delete_expired_rows(maintainer)
        assert count(app, "jobs_history") == 5010
        wait_until(lambda: not delete_expired_rows(maintainer))
        assert count(app, "jobs_history") == 5000
        assert not delete_expired_rows(maintainer)


def test_ddl_gives_way_to_a_long_reader_and_jobs_finish_meanwhile(app):
    expired = old_partition(app, days_ago=20)
    with open_transaction(app.engine, "SELECT count(*) FROM jobs_history"):
        report = maintain(app.jobs)
        assert "Did not make partitions: another transaction is in the way" in report.put_off
        job = app.enqueue(quick(app))
        app.work()
        assert app.get(job).status == "done"
        assert expired in partitions(app)
    assert maintain(app.jobs).put_off == []
    assert expired not in partitions(app)
    assert (count(app, "jobs_history_default"), count(app, "jobs_history")) == (0, 1)


def test_first_partition_is_made_under_a_busy_writer_without_failing_it(app):
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [finished(app, days_ago=0) for _ in range(300)])
        wait_until(lambda: count(app, "jobs_history"))
        wait_until(lambda: not maintain(app.jobs).put_off)
        writing.result()
    assert (count(app, "jobs_history_default"), count(app, "jobs_history")) == (0, 300)


def test_role_without_ddl_rights_finishes_jobs_and_still_expires_them(app, caplog):
    finished(app, days_ago=9)
    awaits_drop = old_partition(app, days_ago=8)
    with as_plain_role(app) as plain:
        job = plain.enqueue(quick(plain))
        plain.work()
        assert plain.get(job).status == "done"
        assert "Cannot make partitions: only" in caplog.text
        assert maintain(plain.jobs).refused
        assert (count(app, "jobs_history_default"), count(app, awaits_drop)) == (1, 1)

        maintain(app.jobs)
        second = plain.enqueue(plain.jobs.tasks["quick"])
        plain.work()
        assert plain.get(job).status == plain.get(second).status == "done"
    assert (count(app, "jobs_history_default"), count(app, "jobs_history")) == (0, 2)


def test_partitions_belong_to_the_owner_of_history_whoever_makes_them(app):
    with as_plain_role(app) as plain:
        app.sql(f"ALTER TABLE jobs_history OWNER TO {plain.url.username}")
        maintain(app.jobs)
        owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE tablename ~ 'history_2'"
        assert app.sql(owners) == [plain.url.username]


def test_unfinished_and_dead_jobs_and_rows_of_the_application_never_expire(app):
    long_ago = "now() - interval '1 year'"
    app.sql(
        "INSERT INTO jobs (task, status, serial_key, lease_expires_at, run_at, finished_at) "
        f"SELECT 'a', s, s, now(), {long_ago}, {long_ago} "
        "FROM unnest(ARRAY['pending', 'waiting', 'processing', 'dead']) s"
    )
    app.sql(
        "INSERT INTO emails (region, status, queue_status, queue_finished_at) "
        f"VALUES ('eu', 'sent', 'done', {long_ago})"
    )
    maintain(app.jobs)
    maintain(app.emails)
    assert (count(app, "jobs"), count(app, "emails")) == (4, 1)


def test_expiry_never_cascades_to_a_table_that_points_at_history(app):
    old_partition(app, days_ago=20)
    finished(app, days_ago=30)
    app.sql("CREATE TABLE audit AS SELECT id, finished_at FROM jobs_history")
    app.sql(
        "ALTER TABLE audit ADD FOREIGN KEY (id, finished_at) REFERENCES jobs_history "
        "ON DELETE CASCADE"
    )
    assert any("foreign key" in line for line in maintain(app.jobs).refused)
    assert count(app, "audit") == count(app, "jobs_history") == 2


@pytest.mark.parametrize(("period", "left"), [(True, 3), (timedelta(days=2), 1), (False, 0)])
def test_period_is_the_models(app, period, left):
    old_partition(app, days_ago=1)
    old_partition(app, days_ago=4)
    finished(app, days_ago=4000)
    assert maintain(queue_keeping(app.engine, period)).refused == []
    assert count(app, "jobs_history") == left
    assert (partitions(app) == ["jobs_history_default"]) == (period is False)


def test_subclass_does_not_expire_the_history_that_its_parent_keeps(app):
    class Fleeting(queue_keeping(app.engine, True).model):
        __keep_history__ = 60

    old_partition(app, days_ago=20)
    maintain(JobQueue(Fleeting, app.engine))
    assert count(app, "jobs_history") == 1


def test_period_can_change_under_existing_partitions(app):
    for period in (3600, timedelta(days=7), True, 60):
        app.sql("DELETE FROM jobs_registry")
        assert maintain(queue_keeping(app.engine, period)).refused == []
    for days in (0, -0.01, -0.5, -3, -6.9):
        finished(app, days_ago=days)
    assert count(app, "jobs_history_default") == 0


def test_odd_names_schemas_and_time_zones(app):
    app.sql('CREATE SCHEMA "Odd Schema"')
    engine = create_engine(app.url, connect_args={"options": "-c timezone=Asia/Kathmandu"})
    translated = engine.execution_options(schema_translate_map={"tenant": "Odd Schema"})
    jobs = queue_keeping(translated, 86_400, 'Jöb"s: ' + "é" * 24, schema="tenant")
    report = maintain(jobs)
    assert (len(report.done), report.refused) == (4, [])
    assert maintain(jobs).done == []
    engine.dispose()


@given(st.lists(st.integers(0, 30), unique=True).map(sorted))
def test_gaps_are_exactly_what_is_free(edges):
    taken = [Span(*pair) for pair in zip(edges[::2], edges[1::2], strict=False)]
    free = list(gaps(Span(10, 20), taken))
    for moment in range(31):
        is_wanted = 10 <= moment < 20 and not any(span.holds(moment) for span in taken)
        assert sum(span.holds(moment) for span in free) == is_wanted


def test_large_payload_is_compressed_with_lz4_live_and_in_every_partition(app):
    methods = "SELECT unnest(enumvals) FROM pg_settings WHERE name = 'default_toast_compression'"
    if "lz4" not in app.sql(methods):
        pytest.skip("this server was built without lz4")
    task = app.jobs.task(name="large")(lambda small, large: None)
    app.enqueue(task, "ten chars." * 400, "ten chars." * 5000)
    for table in ("jobs", "jobs_arguments"):
        assert app.sql(f"SELECT pg_column_compression(payload) FROM {table}") == ["lz4"]
    app.work()
    methods = app.sql(
        "SELECT attcompression::text FROM pg_attribute JOIN pg_inherits ON inhrelid = attrelid "
        "WHERE attname = 'payload'"
    )
    assert methods == ["l"] * len(partitions(app))
