"""Fair shares between tenants, turns between queues, and aging."""

import threading
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from sqlalchemy import select

from sqla_queue import JobQueue, Limit
from tests.support.app import Job
from tests.support.waiting import wait_until


def noting(jobs, **options):
    seen = []

    @jobs.task(**options)
    def note(name: int | str):
        seen.append(name)

    return note, seen


@pytest.mark.parametrize("slots", [1, 10])
def test_big_tenant_does_not_delay_a_small_one(app, slots):
    jobs = JobQueue(Job, app.engine, fair_by=Job.tenant_id)
    note, seen = noting(jobs)
    app.enqueue_many(note.using(columns={"tenant_id": 1}), [{"name": 1}] * 300)
    app.enqueue_many(note.using(columns={"tenant_id": 2}), [{"name": 2}] * 10)
    jobs.worker(burst=True, concurrency=slots).run()
    assert seen[:40].count(2) == 10
    assert len(seen) == 310


def test_jobs_from_plain_sql_get_their_share(app):
    jobs = JobQueue(Job, app.engine, fair_by=Job.tenant_id)
    _, seen = noting(jobs)
    app.sql(
        "INSERT INTO jobs (task, tenant_id, payload) "
        "SELECT 'note', t, jsonb_build_object('name', t) "
        "FROM (SELECT 1 + (n > 12000)::int AS t FROM generate_series(1, 12010) AS n) AS tenants"
    )
    with jobs.worker(concurrency=10):
        wait_until(lambda: seen.count(2) == 10)
    assert seen[:200].count(2) == 10


def test_tenant_alone_gets_every_slot(app):
    jobs, everyone = JobQueue(Job, app.engine, fair_by=Job.tenant_id), threading.Barrier(8)

    @jobs.task(max_attempts=1)
    def meet():
        everyone.wait(timeout=30)

    app.enqueue_many(meet.using(columns={"tenant_id": 1}), [{}] * 16)
    jobs.worker(burst=True, concurrency=8).run()
    assert app.counts() == {"done": 16}


def test_more_tenants_than_slots_take_turns(app):
    jobs = JobQueue(Job, app.engine, fair_by=Job.tenant_id)
    note, seen = noting(jobs)
    for tenant in range(12):
        app.enqueue_many(note.using(columns={"tenant_id": tenant}), [{"name": tenant}] * 5)
    jobs.worker(burst=True, concurrency=1).run()
    assert seen == list(range(12)) * 5


def test_python_and_sql_agree_on_lanes(app):
    jobs = JobQueue(Job, app.engine, fair_by=Job.claimed_by)
    limited, _ = noting(jobs, limit=Limit(running=1, by=Job.tenant_id))
    labelling = jobs._definition.labelling
    for text, number in [("ü \\ 'x'", -7), (str(uuid4()), None), (None, 0)]:
        app.sql(
            "INSERT INTO jobs (task, claimed_by, tenant_id) VALUES ('note', :a, :b), ('x', :a, :b)",
            a=text,
            b=number,
        )
    with app.Session() as session:
        rows = session.execute(select(Job.__table__, labelling.expression().label("label"))).all()
    assert [labelling.label(row.task, row._mapping) for row in rows] == [row.label for row in rows]
    assert len({row.label for row in rows}) == 6
    assert limited.name == "note"


def test_flooded_queue_does_not_delay_another(app):
    note, seen = noting(app.jobs)
    app.enqueue_many(note, [{"name": "default"}] * 100)
    app.enqueue_many(note.using(queue="mail"), [{"name": "mail"}] * 3)
    app.work(concurrency=1)
    assert seen[:6].count("mail") == 3


@pytest.mark.parametrize(("aging", "position"), [(None, -1), (60, 0), (3600, -1)])
def test_waiting_raises_priority(app, aging, position):
    jobs = JobQueue(Job, app.engine, aging=aging)
    note, seen = noting(jobs)
    app.enqueue(note.using(run_at=datetime.now(UTC) - timedelta(minutes=10)), "old")
    app.enqueue_many(note.using(priority=5), [{"name": "urgent"}] * 20)
    jobs.worker(burst=True, concurrency=1).run()
    assert seen[position] == "old"


def test_low_priority_gets_through_a_steady_stream_of_high(app):
    jobs = JobQueue(Job, app.engine, aging=0.05)
    note, seen = noting(jobs)

    @jobs.task(priority=3)
    def stream(ctx):
        ctx.session.enqueue(stream)

    app.enqueue_many(stream, [{}] * 3)
    app.enqueue(note, "low")
    with jobs.worker(concurrency=1):
        wait_until(lambda: seen)
    assert seen == ["low"]


def test_aging_leaves_fair_shares_in_force(app):
    jobs = JobQueue(Job, app.engine, fair_by=Job.tenant_id, aging=60)
    note, seen = noting(jobs)
    app.enqueue_many(note.using(columns={"tenant_id": 1}), [{"name": 1}] * 50)
    app.sql("UPDATE jobs SET run_at = (SELECT run_at - interval '10 minutes')")
    app.enqueue_many(note.using(columns={"tenant_id": 2}), [{"name": 2}] * 3)
    jobs.worker(burst=True, concurrency=1).run()
    assert seen[:6].count(2) == 3
