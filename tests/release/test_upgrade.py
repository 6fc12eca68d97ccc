"""A database that a release filled is upgraded by autogenerate, and today's code carries on."""

import json
import os
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest

import sqla_queue
from sqla_queue import SchemaError, Status
from tests.migration.conftest import project  # noqa: F401
from tests.release import odd_rows
from tests.release.application import (
    ARGUMENTS,
    DAY,
    ID,
    KEYLESS_ARGUMENTS,
    KEYS,
    Application,
    Email,
    Job,
)
from tests.release.releases import FORMATS, ROOT, extract_library
from tests.support.waiting import wait_until

TABLES = """
SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
AND relkind IN ('r', 'p') AND NOT relispartition AND relname <> 'alembic_version'
"""
SECOND = timedelta(seconds=1)


class Database:
    """Filled in another process, which imports the library from the folder `library`."""

    def __init__(self, migrations, library, *options):
        self.migrations = migrations
        (migrations.folder / "models.py").write_text("from tests.release.application import Base")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(library), str(ROOT)]),
            "DATABASE_URL": migrations.url.render_as_string(hide_password=False),
        }
        command = [sys.executable, "-m", "tests.release.fill", *options]
        run = subprocess.run(
            command, cwd=migrations.folder, env=environment, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        filled = json.loads(run.stdout)
        self.ids, self.report = filled["ids"], filled["report"]
        # Otherwise today's code would be tested against itself, and always pass.
        assert {Path(file).is_relative_to(library) for file in filled["files"]} == {True}
        assert Path(sqla_queue.__file__).is_relative_to(ROOT)

    def upgrade(self):
        self.migrations.autogenerate()
        self.migrations.alembic("upgrade", "head")

    def columns(self):
        sql = self.migrations.sql
        query = "SELECT column_name FROM information_schema.columns WHERE table_name = '{}'"
        return {table: [name for (name,) in sql(query.format(table))] for (table,) in sql(TABLES)}

    def rows(self, columns):
        """Only these columns, since an upgrade may add others."""
        found = {}
        for table, names in columns.items():
            rows = self.migrations.sql(f"SELECT to_jsonb(t) FROM {table} t")
            kept = [{name: row.get(name, "<dropped>") for name in names} for (row,) in rows]
            found[table] = sorted(kept, key=repr)
        return found


@pytest.fixture(scope="session", params=FORMATS, ids="format {}".format)
def library(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    extract_library(FORMATS[request.param], folder)
    return folder


@pytest.fixture
def old(project, library):  # noqa: F811
    return Database(project, library)


@pytest.fixture
def start(old, url):
    """Upgrades the database. Call it to start the application on today's code."""
    old.upgrade()
    started = []

    def start(**options):
        started.append(Application(url, **options))
        return started[-1]

    yield start
    for app in started:
        app.engine.dispose()


@pytest.fixture
def app(start):
    return start()


def statuses(app, old, *names):
    return [app.ask(app.jobs.get, old.ids[name]).status for name in names]


def result(app, old, name):
    return app.ask(app.jobs.wait, old.ids[name], timeout=60)


def test_rows_are_kept(old):
    columns = old.columns()
    before = old.rows(columns)
    assert [table for table, rows in before.items() if not rows] == []
    assert {job["status"] for job in before["jobs"] + before["jobs_history"]} == set(Status)
    old.upgrade()
    assert old.rows(columns) == before
    old.migrations.alembic("check")
    # The filled database also has the partitions that its workers made.
    assert set(old.migrations.created_schema()) - set(old.migrations.schema()) == set()


def test_a_downgrade_puts_large_arguments_back(app, old):
    values = ["finished" * 1000, "pending" * 1000]
    with app.Session.begin() as session:
        ids = [session.enqueue(app.echo, value) for value in values]
    app.ask(app.jobs.cancel, ids[0].id)
    assert len(old.migrations.sql("SELECT job_id FROM jobs_arguments")) == 2
    old.migrations.alembic("downgrade", "-1")
    for table, job, value in zip(("jobs_history", "jobs"), ids, values, strict=True):
        stored = old.migrations.sql(f"SELECT payload FROM {table} WHERE id = {job.id}")
        assert stored == [({"value": value},)]


def test_odd_rows_are_put_right_and_none_is_lost(project, library, url):  # noqa: F811
    old = Database(project, library, "--odd-rows")
    everything = (
        "SELECT id::text, payload FROM jobs UNION ALL SELECT id::text, payload FROM jobs_history "
        "UNION ALL SELECT address, NULL FROM emails ORDER BY 1"
    )
    rows, schema = project.sql(everything), project.schema()
    old.upgrade()
    assert project.sql(everything) == rows
    project.alembic("check")
    project.alembic("downgrade", "-1")
    assert (project.sql(everything), project.schema()) == (rows, schema)
    project.alembic("upgrade", "head")
    project.sql("UPDATE jobs SET priority = priority; UPDATE emails SET address = address")

    app = Application(url)
    app.ask(app.emails.resume)
    jobs = {name: old.ids[f"odd {name}"] for name in odd_rows.JOBS}
    emails = {name: f"odd {name}" for name in odd_rows.EMAILS}
    with app.worker():
        for queue, ids, expected in (
            (app.jobs, jobs, odd_rows.JOBS),
            (app.emails, emails, odd_rows.EMAILS),
        ):
            for name, (_, status) in expected.items():
                wait_until(lambda: app.ask(queue.get, ids[name]).status == status)  # noqa: B023
            assert app.ask(queue.get, ids["made up"]).last_error.splitlines() == [
                "Its status was 'on hold', in which it could never have run",
                "earlier",
            ]
            assert app.ask(queue.get, ids["marked done"]).result == 5
    assert [each for each in app.received["echo"] if str(each).endswith(("turn", "done"))] == [
        "next turn",
        "last turn",
    ]
    assert statuses(app, old, "odd in history") == ["done"]
    app.engine.dispose()


def test_worker_refuses_to_start_before_the_upgrade(old, url):
    app = Application(url)
    with pytest.raises(SchemaError, match=r"behind the models: .* `alembic upgrade head`"):
        app.work()
    app.engine.dispose()


def test_upgrade_that_loses_a_column_is_noticed(old):
    # Autogenerate takes a renamed column for one to drop and one to add.
    old.migrations.sql("ALTER TABLE jobs RENAME headers TO former_name")
    columns = old.columns()
    before = old.rows(columns)
    old.upgrade()
    after = old.rows(columns)
    assert [table for table in before if after[table] != before[table]] == ["jobs"]


def test_today_s_code_is_refused_as_a_release(project, tmp_path):  # noqa: F811
    with pytest.raises(AssertionError, match=r"\{False\} == \{True\}"):
        Database(project, tmp_path / "empty")


def test_records_read_the_same(app, old):
    assert app.report(old.ids) == old.report


def test_waiting_jobs_run_with_equal_arguments(app, old):
    app.work()
    for name, (_, value) in (ARGUMENTS | KEYLESS_ARGUMENTS).items():
        assert [(each, type(each)) for each in app.received[name]] == [(value, type(value))], name
    assert result(app, old, "rows") == [7, [[str(ID), str(DAY)]], None]
    assert app.received["store"] == [DAY] * 3


def test_unique_keys_match_duplicates(app, old):
    again = app.enqueue_unique([old.ids["done"], old.ids["in backoff"]])
    assert {name: (handle.id, handle.duplicate) for name, handle in again.items()} == {
        name: (old.ids[name], True) for name in again
    }


def test_serial_keys_keep_their_order(app, old):
    def received():
        lists = [value for value in app.received["echo"] if isinstance(value, list)]
        return [[place for n, place in lists if n == number] for number in range(len(KEYS))]

    for number, key in enumerate(KEYS):
        app.enqueue(app.echo.using(serial=key), [number, "new"])
    app.work()
    assert received() == [[]] * len(KEYS)
    app.ask(app.jobs.cancel, [old.ids[f"serial {number}"] for number in range(len(KEYS))])
    app.work()
    assert received() == [["second", "third", "new"]] * len(KEYS)


def test_dependants_get_results_from_before_and_after(app, old):
    app.work()
    assert statuses(app, old, "child", "unique child", "orphan") == ["waiting", "waiting", "dead"]
    app.ask(app.jobs.retry, [old.ids[name] for name in ("in backoff", "dead", "orphan")])
    app.work()
    for child in ("child", "unique child"):
        assert result(app, old, child) == [[old.ids["done"], {"n": 1}], [old.ids["in backoff"], 1]]
    assert result(app, old, "orphan") == [[old.ids["dead"], 3]]


def test_leases_pauses_delays_and_limits_hold(app, old):
    with app.worker():
        assert result(app, old, "lapsed") == "lapsed"
    app.work()
    assert statuses(app, old, "claimed") == ["processing"]
    assert statuses(app, old, "paused", "delayed", "in backoff") == ["pending"] * 3
    app.ask(app.jobs.resume, "held")
    with app.worker():
        assert (result(app, old, "paused"), result(app, old, "other tenant")) == ("paused", 2)
    assert statuses(app, old, "over rate") == ["pending"]


def test_schedule_goes_on_without_a_gap_or_a_repeat(app, old):
    # A schedule that was forgotten would skip the ticks that passed with no worker.
    missed = datetime.fromisoformat(old.report["schedules"]["tick"]) + 2 * SECOND
    wait_until(lambda: old.migrations.sql("SELECT now()")[0][0] > missed)
    with app.worker():
        wait_until(lambda: app.ticks()[-1] > missed)
    app.work()
    ticks = app.ticks()
    assert ticks == [ticks[0] + n * SECOND for n in range(len(ticks))]


def test_groups_go_on_in_order(start):
    # Only the database can tell this publisher of the two groups, and that its own was removed.
    start(groups=["retired"]).publish(b"new")
    app = start()
    assert app.ask(app.jobs.ids, task="parcels:retired") == []
    app.work()
    assert [parcel.label for parcel in app.received["search"]] == [b"second", b"new"]
    assert app.received["mail"] == []  # behind the first event, which is in backoff
    app.ask(app.jobs.retry, where=Job.task == "parcels:mail")
    app.work()
    assert [parcel.label for parcel in app.received["mail"]] == [b"first", b"second", b"new"]


def test_queued_rows_go_on(app):
    app.work()
    assert app.received["emails"] == []
    app.ask(app.emails.resume)
    app.ask(app.emails.retry, where=Email.address.in_(["dead", "in backoff"]))
    with app.worker():
        wait_until(lambda: app.ask(app.emails.counts)[Status.DONE] == 5)
    assert sorted(app.received["emails"]) == ["dead", "in backoff", "lapsed", "pending"]
