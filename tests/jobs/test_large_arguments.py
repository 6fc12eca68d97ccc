"""Large arguments are stored once, beside their job, and every reader gets them whole."""

import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError

from sqla_queue import Abort, ArgumentError, Context, QueueSession
from sqla_queue.jobs import large_arguments
from sqla_queue.maintenance import gone_jobs, history, partitions
from sqla_queue.schema import columns_of
from sqla_queue.testing import drain, enqueued
from sqla_queue.worker import consumer, payload_budget
from tests.support.app import Job, Order
from tests.support.maintaining import a_maintainer, maintain, queue_keeping
from tests.support.roles import as_plain_role
from tests.support.tenants import Tenants
from tests.support.waiting import wait_until

BODY = 'Zoë said "hi"\n\\ ' + random.Random(0).randbytes(5000).hex()
STORED = "SELECT job_id FROM jobs_arguments ORDER BY 1"


@pytest.fixture
def seen():
    return []


@pytest.fixture
def mail(app, seen):
    @app.jobs.task
    def mail(to: str = "", body: str = "no body") -> None:
        seen.append((to, body))

    return mail


@pytest.mark.parametrize(
    "options", [{}, {"unique": True}, {"serial": "k"}, {"unique": True, "debounce": 0.001}]
)
@pytest.mark.parametrize("in_bulk", [False, True])
def test_each_job_gets_its_own_arguments(app, mail, seen, options, in_bulk):
    calls = [{"to": str(n), "body": BODY + str(n) if n % 3 else "short"} for n in range(7)]
    calls.append({"body": BODY})
    with app.Session.begin() as session:
        if in_bulk:
            session.enqueue_many(mail.using(**options), calls)
        else:
            for call in calls:
                session.enqueue(mail.using(**options), **call)
    with app.Session() as session:
        stored = [job.payload for job in enqueued(session, mail)]
    assert sorted(stored, key=lambda call: call.get("to", "last")) == calls
    app.sql("UPDATE jobs SET run_at = enqueued_at")
    app.work()
    assert sorted(seen) == sorted((call.get("to", ""), call["body"]) for call in calls)
    assert len(app.sql(STORED)) == (0 if "debounce" in options else 5)


def test_finishing_does_not_write_them_again_and_history_shows_them(app, mail):
    job = app.enqueue(mail, "a@example.com", f"{BODY} needle")
    app.work()
    assert app.sql("SELECT pg_column_size(payload) < 100 FROM jobs_history") == [True]
    assert app.sql("SELECT payload->>'to' FROM jobs_history") == ["a@example.com"]
    assert app.get(job).payload == {"to": "a@example.com", "body": f"{BODY} needle"}
    with app.Session() as session:
        assert [each.id for each in app.jobs.find(session, argument="NEEDLE")] == [job]


def test_rows_notes_and_structures_beside_them(app, seen):
    @app.jobs.task
    def report(order: Order, at: datetime, lines: list[tuple[int, str]]) -> None:
        seen.append((order.id, at, at.tzinfo, lines))

    at, lines = datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Paris")), [(1, "é" * 9)] * 900
    with app.Session.begin() as session:
        session.add(order := Order(id=4))
        session.enqueue(report, order, at, lines)
        drain(session, app.jobs)
    assert seen == [(4, at, at.tzinfo, lines)]
    assert len(app.sql(STORED)) == 1


def test_instances_are_whole(app, mail):
    job, whole = app.enqueue(mail, "a", BODY), {"to": "a", "body": BODY}
    with app.Session.begin() as session:
        found = session.get(Job, job)
        assert found.payload == whole
        session.expire(found)
        assert found.payload == whole
        assert not session.is_modified(found)
    with app.Session.begin() as session:
        assert [each.payload for each in session.claim(Job, limit=1)] == [whole]


def test_instances_are_completed_from_the_bind_that_they_came_from(app, mail):
    app.enqueue_many(mail, [{"body": BODY}] * 2)
    with QueueSession() as session:
        found = session.scalars(select(Job), bind_arguments={"bind": app.engine})
        assert [each.payload for each in found] == [{"body": BODY}] * 2


async def test_instances_are_whole_in_an_async_session(app, async_app, mail):
    job = app.enqueue(mail, "a", BODY)
    async with async_app.Session() as session:
        assert (await session.get(Job, job)).payload == {"to": "a", "body": BODY}


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ("""payload || '{"to": "b"}'""", ("b", BODY)),
        ("""payload || '{"body": "corrected"}'""", ("a", "corrected")),
        ("""'{"to": "b"}'""", ("b", "no body")),
    ],
    ids=["small", "large", "all"],
)
def test_a_correction_in_plain_sql_holds(app, mail, seen, payload, expected):
    job = app.enqueue(mail, "a", BODY)
    app.sql(f"UPDATE jobs SET payload = {payload}")
    app.work()
    assert seen == [expected]
    assert app.get(job).payload.get("body", "no body") == expected[1]


@pytest.mark.parametrize("size", ["5000", "1e400", "-1.5", '"text"'])
def test_a_copy_of_the_row_never_runs_without_them(app, mail, seen, size):
    lenient = app.jobs.task(name="lenient")(lambda **arguments: seen.append(arguments))
    for task in (mail, lenient):
        insert = "INSERT INTO jobs (task, payload) VALUES (:task, CAST(:payload AS jsonb))"
        app.sql(insert, task=task.name, payload=f'{{"$large_arguments": {size}}}')
    app.work()
    assert seen == []
    assert app.sql("SELECT last_error LIKE '%large arguments%are missing%' FROM jobs") == [True] * 2


def test_a_dead_hook_keeps_them_when_the_job_is_discarded(app, seen):
    @app.jobs.task(queue="doomed")
    def doomed(body: str) -> None:
        raise Abort

    @doomed.on_dead(queue="hooks")
    def give_up(ctx: Context, body: str) -> None:
        seen.append(body)

    job = app.enqueue(doomed, BODY)
    app.work(queues=["doomed"])
    with app.Session.begin() as session:
        app.jobs.discard(session, job)
    assert app.sql(STORED) == []
    app.work()
    assert seen == [BODY]


def test_a_keyword_cannot_pose_as_their_mark(app):
    hook = app.jobs.task(name="hook")(lambda **body: None)
    for enqueue in (lambda b: app.enqueue(hook, **b), lambda b: app.enqueue_many(hook, [b] * 600)):
        with pytest.raises(ArgumentError, match="reserved name"):
            enqueue({"$large_arguments": 1})


def test_a_duplicate_and_a_refused_call_leave_nothing(app, mail):
    first = app.enqueue(mail.using(unique="k"), "a", BODY)
    app.enqueue(mail.using(unique="k"), "b", BODY + "b")
    with app.Session.begin() as session, pytest.raises(ArgumentError):
        session.enqueue_many(mail, [{"body": BODY}] * 600 + [{"body": 1}])
    assert app.sql(STORED) == [first]
    assert app.get(first).payload["body"] == BODY


@pytest.mark.parametrize("in_bulk", [False, True])
def test_no_job_is_stored_without_them_in_autocommit_mode(app, mail, in_bulk):
    app.sql("ALTER TABLE jobs_arguments ADD CHECK (job_id < 0)")
    session = QueueSession(app.engine.execution_options(isolation_level="AUTOCOMMIT"))

    def enqueue():
        session.enqueue_many(mail, [{"body": BODY}]) if in_bulk else session.enqueue(mail, "", BODY)
        session.flush()

    with session, pytest.raises(DBAPIError):
        enqueue()
    assert app.counts() == {}


def test_no_job_gets_those_of_one_that_a_trigger_has_skipped(app, mail):
    app.sql("CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
    app.sql(
        "CREATE TRIGGER skip BEFORE INSERT ON jobs FOR EACH ROW "
        "WHEN (NEW.payload->>'to' = 'a') EXECUTE FUNCTION skip()"
    )
    with app.Session.begin() as session, pytest.raises(ArgumentError, match="trigger"):
        session.enqueue_many(mail, [{"to": to, "body": BODY + to} for to in "ab"])
    assert (app.counts(), app.sql(STORED)) == ({}, [])


def test_an_id_that_comes_up_again(app, mail, seen):
    app.enqueue(mail, BODY, BODY)
    app.sql("TRUNCATE jobs RESTART IDENTITY")
    app.enqueue(mail, body=BODY + "new")
    app.work()
    assert seen == [("", BODY + "new")]


def test_jobs_are_handed_back_if_the_read_fails(app, mail, seen, monkeypatch):
    def break_once(connection, *arguments):
        monkeypatch.undo()
        connection.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    monkeypatch.setattr(consumer.large_arguments, "restore", break_once)
    job = app.enqueue(mail, "a", BODY)
    app.work()
    assert (seen, app.get(job).attempts) == ([("a", BODY)], 1)


def test_claims_get_smaller_if_the_read_runs_out_of_time(app, mail, seen, monkeypatch):
    sizes, restore = [], large_arguments.restore

    def read_slowly(connection, c, jobs):
        sizes.append(len(jobs))
        if len(sizes) == 1:
            connection.execute(text("SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(9)"))
        restore(connection, c, jobs)

    monkeypatch.setattr(large_arguments, "restore", read_slowly)
    monkeypatch.setattr(payload_budget, "_LARGEST_CLAIM", 25 * len(BODY))
    app.enqueue_many(mail, [{"body": BODY}] * 20)
    app.work(concurrency=20)
    assert sizes[1] < sizes[0] == len(seen) == 20


@pytest.mark.parametrize("table", ["jobs", "jobs_history"])
@pytest.mark.parametrize(
    "policies",
    [[], ["USING (tenant_id = 7)"], ["USING (true)", "AS RESTRICTIVE USING (tenant_id = 7)"]],
    ids=["none", "permissive", "restrictive"],
)
def test_a_job_that_a_policy_hides_is_not_taken_for_gone(app, mail, table, policies):
    job, gone = app.enqueue_many(mail, [{"body": BODY}] * 2)
    app.sql("DELETE FROM jobs WHERE id = :id", id=gone)
    if table == "jobs_history":
        with app.Session.begin() as session:
            drain(session, app.jobs)
    app.sql(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
    app.sql(f"CREATE POLICY others ON {table} TO pg_monitor USING (true)")
    for number, policy in enumerate(policies):
        app.sql(f"CREATE POLICY p{number} ON {table} {policy}")
    with as_plain_role(app) as plain:
        refused = maintain(plain.jobs).refused
        assert app.sql(STORED) == [job, gone]
        assert any("row-level security" in line for line in refused)
        app.sql(f"DROP POLICY IF EXISTS p1 ON {table}")
        app.sql(f"CREATE POLICY workers ON {table} TO {plain.url.username} USING (true)")
        maintain(plain.jobs)
    assert app.sql(STORED) == [job]


def test_the_search_ends_at_jobs_whose_partition_is_not_due_yet(app, mail, monkeypatch):
    """On a busy queue it would never get through them, and so never come back for them."""
    monkeypatch.setattr(gone_jobs, "BATCH", 2)
    monkeypatch.setattr(columns_of(Job), "statements", {})
    app.enqueue_many(mail, [{"body": BODY}] * 5)
    app.work()
    with a_maintainer(app.jobs) as maintainer:
        with app.engine.connect() as connection:
            retention = partitions.read(connection, columns_of(Job)).retention
        then = f"now() - interval '{retention.period + retention.width / 2} s'"
        app.sql(f"UPDATE jobs_history SET enqueued_at = {then}")
        assert not history.delete_expired_rows(maintainer)


def test_they_go_with_history_a_bounded_amount_at_a_time(app, mail, monkeypatch):
    monkeypatch.setattr(gone_jobs, "MOST_BYTES", 2 * len(BODY) - 1000)
    ids = app.enqueue_many(mail, [{"body": BODY}] * 6)
    app.work()
    asleep = app.enqueue(mail.using(delay=3600), "", BODY)
    long_ago = "now() - interval '30 days'"
    app.sql(f"UPDATE jobs_history SET finished_at = {long_ago} WHERE id <> {ids[2]}")
    deleted = [line.split(" of ")[1] for line in maintain(app.jobs).done if "arguments" in line]
    assert deleted == ["2 old jobs", "2 old jobs", "1 old jobs"]
    assert app.sql(STORED) == [ids[2], asleep]


def test_tenants_with_the_same_ids_keep_their_own(app, seen):
    tenants = Tenants(app.url, "acme", "globex")
    mail = tenants.jobs.task(name="mail")(lambda body: seen.append(body))
    for schema in tenants.names:
        tenants.enqueue_many(schema, mail, [{"body": BODY + schema}] * 2)
        with tenants.session(schema) as session:
            assert session.get(Job, 1).payload == {"body": BODY + schema}
    tenants.sql("DELETE FROM acme.jobs WHERE id = 2")
    with tenants.jobs.worker():
        wait_until(lambda: len(seen) == 3)
        wait_until(lambda: tenants.sql("SELECT job_id FROM acme.jobs_arguments") == [1])
    assert sorted(each.removeprefix(BODY) for each in seen) == ["acme", "globex", "globex"]
    assert tenants.sql("SELECT count(*) FROM globex.jobs_arguments") == [2]
    tenants.engine.dispose()


def test_without_history_they_stay_in_the_row(app):
    jobs = queue_keeping(app.engine, False, "brief")
    app.enqueue(jobs.task(name="mail")(lambda body: None), BODY)
    assert app.sql("SELECT payload->>'body' FROM brief") == [BODY]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2040, 4080, 4094, 4095, 4096, 9000]), min_size=1))
def test_many_are_split_as_each_would_be(sizes):
    c, lines = columns_of(Job), [b'{"a":"%s"}' % (b"x" * size) for size in sizes]
    own, large = large_arguments.split_lines(c, bytearray(b"\n".join(lines)))
    together = list(zip(own.split(b"\n"), large or [None] * len(lines), strict=True))
    assert together == [large_arguments.split(c, line) for line in lines]
