"""Whatever row plain SQL writes is refused by the database or runs as meant, and can be read."""

import sys
from datetime import UTC, datetime

import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import IntegrityError

from sqla_queue import Context
from sqla_queue.db.settings import KEPT_PLANS, steered
from sqla_queue.jobs import adoption
from sqla_queue.monitoring import scrape
from sqla_queue.schema import columns_of
from sqla_queue.schema.checks import TIMES
from sqla_queue.testing import drain
from tests.cli.conftest import cli, shop  # noqa: F401
from tests.dashboard.conftest import client, mount  # noqa: F401
from tests.dashboard.support import PAGES
from tests.support.app import Email, Job
from tests.support.maintaining import examine
from tests.support.waiting import wait_until

TOO_LONG, TOO_DEEP = "1e5000", "[" * 12_000 + "]" * 12_000
ODD_JSON = [
    *("null", "7", '"text"', "[1, null]", '{"done": "half", "at": 1}', TOO_LONG, '{"done": 1e400}'),
    *("[" * 700 + "]" * 700, TOO_DEEP),
    *(
        f'[{{"attempt": 1, "at": "{at}", "error": "e", "traceback": null}}]'
        for at in ("soon", "2027-02-31T00:00:00+00:00", "2027-01-01T00:00:00", "infinity")
    ),
    '[{"attempt": 1, "at": "0001-01-01T00:00:00+14:00", "error": "e", "traceback": null}]',
]
ODD_VALUES = [
    *({"result": j, "errors": j, "progress": j, "headers": j} for j in ODD_JSON),
    *({"attempts": n} for n in (-(2**31), -1, 2**31 - 1)),
    *({"max_attempts": n} for n in (-1, 0)),
    {"priority": -(2**15)},
    dict.fromkeys(TIMES, "1970-01-01 00:00:00.000001+14"),
    dict.fromkeys(set(TIMES) - {"run_at"}, "9999-12-31 UTC"),
    {"claim_token": 1, "claimed_by": "", "last_error": ""},
]
ODD_FOR_JOBS = [{"lane_label": label} for label in ("made up", "t", "tl0")] + [
    *({"queue": name} for name in ("", "*")),
    {"parents_left": -1, "watched": True, "unique_until_finished": True},
]


def insert(app, table, **values):
    """A pending row, as a program in another language would write it."""
    if table == "emails":
        values = {f"queue_{name}": each for name, each in ({"status": "pending"} | values).items()}
    values = ({"task": "note"} if table == "jobs" else {"region": "eu", "status": "new"}) | values
    literals = ", ".join(f"$${each}$$".replace(":", r"\:") for each in values.values())
    return app.sql(f"INSERT INTO {table} ({', '.join(values)}) VALUES ({literals}) RETURNING id")[0]


@pytest.fixture
def ran(app):
    ran = {"jobs": [], "emails": []}

    @app.jobs.task
    def note(ctx: Context):
        ran["jobs"].append(ctx.job_id)

    @app.emails.handler
    def send(email: Email):
        ran["emails"].append(email.id)

    return ran


@pytest.mark.parametrize("table", ["jobs", "emails"])
def test_row_without_a_plain_meaning_is_refused_with_the_fix(app, table):
    times = ("infinity", "-infinity", "10000-01-01", "9999-12-31 23:59-05", "0001-01-01")
    statuses = ["Pending", "", *(["done", "cancelled"] if table == "jobs" else ["waiting"])]
    refused = [
        *(({name: time}, "times_must_be_after_1969") for name in TIMES for time in times),
        *(({"status": status}, "status_must_be_pending_") for status in statuses),
        ({"status": "processing"}, "processing_needs_.*lease_expires_at"),
    ]
    if table == "jobs":
        refused += [
            ({"status": "waiting"}, "waiting_needs_a_serial_key"),
            ({"hooked_death_at": "infinity"}, "times_must_be"),
            ({"expires_after": "9000 years"}, "times_must_be"),
        ]
    for values, name in refused:
        with pytest.raises(IntegrityError, match=name):
            insert(app, table, **values)


@pytest.mark.parametrize("table", ["jobs", "emails"])
def test_odd_rows_run_and_no_reader_crashes(shop, ran, cli, client, table):  # noqa: F811
    queue, is_jobs = getattr(shop, table), table == "jobs"
    odd = ODD_VALUES + (ODD_FOR_JOBS if is_jobs else [])
    runnable = [insert(shop, table, **values) for values in odd]
    misfits = [insert(shop, table, payload=each) for each in ODD_JSON[:9] if is_jobs]
    if not is_jobs:  # their handler's argument is the row, which Python cannot load
        # From 3.14 only the stack limits Python's depth, and it has more of that than PostgreSQL.
        unloadable = (TOO_LONG,) if sys.version_info >= (3, 14) else (TOO_DEEP, TOO_LONG)
        misfits = [runnable.pop(ODD_JSON.index(each)) for each in unloadable]
    others = [
        insert(shop, table, status="dead"),
        insert(shop, table, status="dead", errors=TOO_LONG, finished_at="9999-12-31 UTC"),
        insert(shop, table, status="processing", lease_expires_at="9999-12-31 UTC"),
        insert(shop, table, run_at="9999-12-31 UTC"),
        *([] if is_jobs else [insert(shop, table, status="done")]),
    ]

    def read(ids):
        for command in ("status", "list", "dead"):
            cli(command, f"shop:{table}")
            cli.json(command, f"shop:{table}")
        assert not any("Could not" in line for line in examine(shop, queue).unseen)
        assert scrape.read(queue)
        for page in PAGES if is_jobs else ("", "jobs", "dead", "doctor"):
            client.page(f"{table}/{page}")
        for job in ids:
            cli("show", f"shop:{table}", job)
            cli.json("show", f"shop:{table}", job)
            client.page(f"{table}/job", id=job)

    read(runnable + misfits + others)
    queue.worker(burst=True).run()
    assert sorted(ran[table]) == runnable
    with shop.Session() as session:
        assert {queue.get(session, job).status for job in runnable} == {"done"}
        assert all(queue.get(session, job).last_error for job in misfits)
    read(misfits[:1])


def test_datetime_min_and_max_stand_for_first_and_never(app, ran):
    with app.Session.begin() as session:
        for run_at in (datetime.max, datetime.min):
            session.enqueue(app.jobs.tasks["note"].using(run_at=run_at.replace(tzinfo=UTC)))
            session.enqueue(Email(), run_at=run_at.replace(tzinfo=UTC))
        drain(session, app.jobs, app.emails)
    assert ran == {"jobs": [2], "emails": [2]}


def test_row_that_is_only_given_its_status_runs(app, ran):
    with app.emails.worker():
        first = insert(app, "emails")
        wait_until(lambda: ran["emails"] == [first])
    second = insert(app, "emails")
    with app.Session.begin() as session:
        assert [email.id for email in session.claim(Email)] == [second]


def test_burst_runs_a_row_that_plain_sql_inserts_meanwhile(app, ran):
    app.jobs.task(name="add")(lambda: insert(app, "jobs", serial_key="a"))
    first = app.enqueue(app.jobs.tasks["add"])
    app.work()
    assert ran["jobs"] == [first + 1]


def test_job_with_a_serial_key_keeps_its_turn(app, ran):
    def claim():
        with app.Session.begin() as session:
            return [job.id for job in session.claim(Job, limit=10)]

    def make_dead(job):
        app.sql("UPDATE jobs SET status = 'dead', finished_at = now() WHERE id = :id", id=job)

    revived = insert(app, "jobs", serial_key="a", watched=True)
    make_dead(revived)
    first = app.enqueue(app.jobs.tasks["note"].using(serial="a"))
    assert claim() == [first]
    later = [insert(app, "jobs", serial_key="a", priority=n) for n in range(3)]
    app.sql("UPDATE jobs SET status = 'pending' WHERE id = :id", id=revived)
    assert claim() == []
    with app.jobs.worker():
        later.append(insert(app, "jobs", serial_key="a", priority=9))
        free = insert(app, "jobs", serial_key="b")
        wait_until(lambda: ran["jobs"] == [free])
        app.sql("UPDATE jobs SET lease_expires_at = now() WHERE id = :id", id=first)
        wait_until(lambda: len(ran["jobs"]) == 7)
    assert ran["jobs"] == [free, first, revived, *later]


@pytest.mark.parametrize("model", [Job, Email])
def test_rows_to_adopt_are_looked_for_in_their_own_index(app, model):
    looking = select(adoption.has_unadopted(columns_of(model))).compile(app.engine)
    with app.engine.connect() as connection, steered(connection, KEPT_PLANS):
        assert "_unadopted on" in "".join(connection.scalars(text(f"EXPLAIN {looking}")))
