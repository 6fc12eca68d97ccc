"""The real pg_partman and pg_repack."""

import subprocess
from datetime import timedelta

import pytest
from sqlalchemy import text

from sqla_queue import Context, SchemaError
from sqla_queue.maintenance.history import hand_over_to_partman, shorten
from sqla_queue.schema import columns_of
from tests.support.app import Effect
from tests.support.maintaining import (
    a_maintainer,
    bloat,
    count,
    examine,
    findings,
    finished,
    maintain,
    old_partition,
    partitions,
    queue_keeping,
    size,
)
from tests.support.roles import as_plain_role
from tests.support.waiting import wait_until


def hand_over(app):
    with a_maintainer(app.jobs) as maintainer:
        hand_over_to_partman(maintainer, columns_of(app.jobs.model))
    assert maintainer.report.put_off == maintainer.report.refused == []


@pytest.mark.parametrize("zone", ["UTC", "America/New_York"])
def test_partman_takes_over_history_with_all_its_rows(app, install, zone):
    install("pg_partman", "partman")
    app.sql(f"ALTER DATABASE {app.url.database} SET timezone = '{zone}'")
    app.engine.dispose()
    old_partition(app, days_ago=6)
    maintain(app.jobs)
    finished(app, days_ago=0)
    finished(app, days_ago=2)
    old_partition(app, days_ago=12)
    hand_over(app)
    assert (count(app, "jobs_history"), count(app, "jobs_history_default")) == (4, 0)

    app.sql("SELECT partman.run_maintenance()")
    assert count(app, "jobs_history") == 3
    theirs = partitions(app)
    job = app.enqueue(app.jobs.task(name="quick")(lambda: None))
    app.work()
    assert app.get(job).status == "done"
    assert (partitions(app), count(app, "jobs_history_default")) == (theirs, 0)
    diagnosis = examine(app)
    assert diagnosis.findings == []
    assert "managed by pg_partman" in diagnosis.readings[-1].summary


def test_nothing_that_partman_keeps_is_touched_even_by_a_role_that_cannot_ask_it(app, install):
    install("pg_partman", "partman")
    finished(app, days_ago=20)
    hand_over(app)
    app.sql("UPDATE partman.part_config SET retention = '30 days'")
    app.sql(f"DROP TABLE {partitions(app)[-1]}")
    before = partitions(app)
    with as_plain_role(app) as plain:
        reports = [maintain(app.jobs), maintain(plain.jobs)]
    assert [each.done + each.refused for each in reports] == [[], []]
    assert (partitions(app), count(app, "jobs_history")) == (before, 1)

    hand_over(app)
    assert app.sql("SELECT retention::interval FROM partman.part_config") == [timedelta(days=30)]
    with a_maintainer(app.jobs) as maintainer:
        shorten(maintainer, columns_of(app.jobs.model))
    assert app.sql("SELECT retention::interval FROM partman.part_config") == [timedelta(days=7)]


@pytest.mark.parametrize("chooses_first", [True, False])
def test_partman_keeps_the_history_that_another_service_chose(app, install, chooses_first):
    install("pg_partman", "partman")
    finished(app, days_ago=20)
    if not chooses_first:
        hand_over(app)
    queue_keeping(app.engine, True)
    if chooses_first:
        hand_over(app)
    else:
        assert "history_dropped_early" in findings(app)
        maintain(app.jobs)
    app.sql("SELECT partman.run_maintenance()")
    assert count(app, "jobs_history") == 1


def test_published_history_is_not_handed_to_partman(app, install):
    install("pg_partman", "partman")
    app.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    with a_maintainer(app.jobs) as maintainer:
        hand_over_to_partman(maintainer, columns_of(app.jobs.model))
    assert "subscribers of publication everything" in maintainer.report.refused[0]
    assert partitions(app) == ["jobs_history_default"]


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        ("retention = retention", 0),
        ("retention = '30 days'", 1),
        ("retention_keep_table = true", 2),
    ],
)
def test_history_that_is_published_later_is_taken_back_and_kept_as_long(
    app, install, setting, kept
):
    install("pg_partman", "partman")
    for days in (20, 40):
        finished(app, days_ago=days)
    hand_over(app)
    app.sql(f"UPDATE partman.part_config SET {setting}")
    app.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    assert "partitions_stop_replication" in findings(app)
    assert maintain(app.jobs).refused == []
    assert (count(app, "partman.part_config"), count(app, "jobs_history")) == (0, kept)
    assert findings(app) == {}


def test_partman_keeps_history_that_is_published_through_its_root(app, install):
    install("pg_partman", "partman")
    hand_over(app)
    app.sql("CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_via_partition_root)")
    maintain(app.jobs)
    assert count(app, "partman.part_config") == 1


def test_workers_take_history_back_once_partman_forgets_it(app, install):
    install("pg_partman", "partman")
    finished(app, days_ago=10)
    hand_over(app)
    app.sql("DELETE FROM partman.part_config")
    assert maintain(app.jobs).refused == []
    assert count(app, "jobs_history") == 0


def test_handing_over_without_the_extension_says_how_to_get_it(app):
    with pytest.raises(SchemaError, match="CREATE EXTENSION pg_partman"):
        hand_over(app)


def test_working_jobs_survive_pg_repack(app, install):
    install("pg_repack")
    bloat(app, keep="queue = 'default'")
    assert "pg_repack" in findings(app)["table_bloat"].remedy
    app.sql("UPDATE jobs SET run_at = now() + interval '1 day'")

    @app.jobs.task
    def record(ctx: Context, number: int) -> None:
        ctx.session.add(Effect(number=number))
        ctx.session.execute(text("SELECT pg_sleep(0.01)"))

    (folder,) = app.sql("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    _, server = app.engine.dialect.create_connect_args(app.url)  # it takes no URL
    address = [f"--{name}={server[name]}" for name in ("host", "port", "dbname")]
    command = [f"{folder}/pg_repack", "--no-kill-backend", "--table=jobs", *address]
    login = {"PGUSER": app.url.username, "PGPASSWORD": app.url.password or ""}
    sent = 0
    with app.jobs.worker(concurrency=4):
        wait_until(lambda: size(app, "jobs_claim") < 2**20)  # pg_repack is for the table
        with subprocess.Popen(command, env=login) as repack:
            while repack.poll() is None:
                app.enqueue_many(record, [{"number": n} for n in range(sent, sent + 20)])
                sent += 20
                wait_until(lambda sent=sent: count(app, "effects") >= sent - 10)
        assert repack.returncode == 0
        app.enqueue(record, sent)
        wait_until(lambda: count(app, "jobs_history") == sent + 1)
    assert app.effects() == list(range(sent + 1))
    assert app.sql("SELECT DISTINCT attempts FROM jobs_history") == [1]
    assert size(app, "jobs") < 2**20
    assert findings(app).keys() <= {"unknown_task"}
