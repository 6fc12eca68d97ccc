"""Stored schedules: changed with the application's transaction, and each tick once."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped

from sqla_queue import ArgumentError, AsyncContext, Context, JobMixin, JobQueue
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.monitoring.doctor import diagnose
from sqla_queue.schedules import ticker
from sqla_queue.testing import drain
from tests.support.app import Job, Order
from tests.support.waiting import wait_until

HOUR = timedelta(hours=1)


@pytest.fixture
def note(app):
    return app.jobs.task(name="note", queue="notes", priority=3, max_attempts=2)(lambda n=0: None)


@pytest.fixture
def database(app):
    database = ServiceConnection(app.engine, "test")
    yield database
    database.close()


def ticker_of(jobs):
    return ticker.Ticker(jobs._columns, jobs.tasks)


def schedule(app, name, task, **options):
    with app.Session.begin() as session:
        app.jobs.schedule(session, name, task, **options)


def listed(app, **wanted):
    with app.Session() as session:
        return app.jobs.schedules(session, **wanted)


def let_pass(app, interval):
    app.sql(
        "UPDATE jobs_schedules SET next_tick = (SELECT next_tick - :by), "
        "due_at = (SELECT due_at - :by), last_tick = (SELECT last_tick - :by)",
        by=interval,
    )


def numbers(app):
    return app.sql("SELECT (payload->>'n')::int FROM jobs ORDER BY 1")


def test_each_tick_runs_once_across_workers_however_often_it_is_scheduled(app):
    ticks = {"every": [], "cron": []}

    @app.jobs.task
    def remind(ctx: Context, order: Order, kind: str, amount: Decimal):
        assert amount == Decimal("1.50")
        order.receipts += 1
        ticks[kind].append(ctx.tick)

    def start_application():
        with app.Session.begin() as session:
            session.add(order := session.get(Order, 1) or Order())
            for kind, timing in (("every", 0.25), ("cron", "* * * * * *")):
                arguments = {"order": order, "kind": kind, "amount": Decimal("1.50")}
                app.jobs.schedule(session, kind, remind, arguments=arguments, **{kind: timing})
        return len(ticks["cron"]) >= 2

    with app.jobs.worker(), app.jobs.worker(), app.jobs.worker():
        wait_until(start_application)
    for kind, step in (("every", 0.25), ("cron", 1)):
        seen = sorted(set(ticks[kind]))
        assert seen == [seen[0] + timedelta(seconds=n * step) for n in range(len(seen))]
    assert app.sql("SELECT receipts FROM orders") == [sum(len(set(t)) for t in ticks.values())]


async def test_changes_belong_to_an_async_transaction(app, async_app):
    jobs, ticks = async_app.jobs, []

    @jobs.task
    async def greet(ctx: AsyncContext, order: Order):
        ticks.append(ctx.tick)

    async with async_app.Session() as session:
        for name, end in (("dropped", session.rollback), ("kept", session.commit)):
            session.add(order := Order())
            await jobs.schedule(session, name, greet, every=HOUR, arguments={"order": order})
            await end()
        assert await jobs.unschedule(session, "kept")
        assert not await jobs.unschedule(session, "dropped")
        await session.rollback()
    let_pass(app, HOUR)
    async with jobs.worker(burst=True):
        while not ticks:
            await asyncio.sleep(0.01)
    assert [(each.name, each.last_tick) for each in listed(app)] == [("kept", ticks[0])]


def test_only_a_new_timing_moves_the_next_tick(app, note):
    schedule(app, "a", note, every=HOUR)
    let_pass(app, 2 * HOUR)
    [before], version = listed(app), app.sql("SELECT xmin || ' ' || xmax::text FROM jobs_schedules")
    assert before.is_overdue
    schedule(app, "a", note, every=3600)
    assert app.sql("SELECT xmin || ' ' || xmax::text FROM jobs_schedules") == version  # nor locked
    schedule(app, "a", note, every=HOUR, arguments={"n": 1})
    assert [(e.next_tick, e.arguments) for e in listed(app)] == [(before.next_tick, {"n": 1})]
    schedule(app, "a", note, cron="@Daily", timezone="asia/tokyo")
    [after] = listed(app)
    assert (after.is_overdue, after.every, after.next_tick.astimezone(UTC).hour) == (
        False,
        None,
        15,
    )


def test_a_change_that_waited_for_a_tick_does_not_repeat_it(app, note, database):
    schedule(app, "a", note, every=HOUR)
    let_pass(app, HOUR)
    app.sql("UPDATE jobs_schedules SET last_tick = next_tick")
    ticker_of(app.jobs)(database)
    assert numbers(app) == []
    assert listed(app)[0].next_tick > datetime.now(UTC)


def test_downtime_is_caught_up_with_one_tick_that_keeps_the_phase(app, note, database):
    schedule(app, "a", note, every=HOUR)
    [before] = listed(app)
    let_pass(app, 100.5 * HOUR)
    ticker_of(app.jobs)(database)
    assert app.sql("SELECT run_at FROM jobs") == [before.next_tick - 1.5 * HOUR]
    assert listed(app)[0].next_tick == before.next_tick - 0.5 * HOUR


@pytest.mark.parametrize("count", [1, 12], ids=["one by one", "in bulk"])
def test_ticks_get_the_deployed_options_and_what_the_call_added(app, note, database, count):
    headers = {"tenant": "a'\"\\", "traceparent": "stale"}
    app.jobs.on_enqueue(lambda _, __, given: given.update(headers))
    for n in range(count):
        task = note.using(priority=7, columns={"tenant_id": 5})
        schedule(app, f"s{n}", task, every=HOUR, arguments={"n": n})
    let_pass(app, HOUR)
    deployed = JobQueue(Job, app.engine)
    deployed.task(name="note", queue="moved", priority=1, max_attempts=4)(lambda n=0: None)
    ticker_of(deployed)(database)
    assert numbers(app) == list(range(count))
    job = app.get(1)
    assert (job.queue, job.priority, job.max_attempts, job.tenant_id) == ("moved", 7, 4, 5)
    tick = job.run_at.astimezone(UTC).isoformat()
    assert job.headers == {"tenant": headers["tenant"], "cron_tick": tick}


def test_keys_and_typed_columns_are_kept(app, database):
    class Base(DeclarativeBase):
        pass

    class Work(JobMixin, Base):
        __tablename__ = "work"
        account: Mapped[UUID]

    Base.metadata.create_all(app.engine)
    jobs, account = JobQueue(Work, app.engine), uuid4()
    task = jobs.task(name="sync")(lambda: None)
    with app.Session.begin() as session:
        with pytest.raises(ArgumentError, match="'account' of work needs a value"):
            jobs.schedule(session, "a", task, every=1)
        with pytest.raises(ArgumentError, match="cannot store 3 for column 'account'"):
            jobs.schedule(session, "a", task.using(columns={"account": 3}), every=1)
        keyed = task.using(columns={"account": account}, unique=(account, 1))
        jobs.schedule(session, "a", keyed, every=1)
        first = session.enqueue(keyed)
        session.flush()
        assert jobs.run_schedule(session, "a").id == first.id
        jobs.cancel(session, first)
        assert jobs.get(session, jobs.run_schedule(session, "a")).account == account


@pytest.mark.parametrize(
    "obstacle",
    [
        "ALTER TABLE jobs ADD CONSTRAINT obstacle CHECK (tenant_id <> 7)",
        "ALTER TABLE jobs ADD CONSTRAINT obstacle FOREIGN KEY (tenant_id) REFERENCES orders "
        "INITIALLY DEFERRED",
    ],
    ids=["at once", "at commit"],
)
def test_unknown_locked_and_refused_schedules_delay_no_others(
    app, note, database, obstacle, caplog
):
    stranger = JobQueue(Job, app.engine).task(name="stranger")(lambda n=0: None)
    app.sql(obstacle)
    for n in range(30):
        task = {3: stranger, 7: note.using(columns={"tenant_id": 7})}.get(n, note)
        schedule(app, f"s{n}", task, every=HOUR, arguments={"n": n})
    app.jobs.task(name="cron", cron="0 0 1 1 *")(lambda: None)
    let_pass(app, 1.5 * HOUR)
    look = ticker_of(app.jobs)
    with app.Session() as session:
        app.jobs.unschedule(session, "s0")
        look(database)
        assert numbers(app) == [n for n in range(30) if n not in (0, 3, 7)]
    assert "Could not enqueue the schedule 's7'" in caplog.text
    overdue = {each.name: each.last_error for each in listed(app, overdue=True)}
    assert overdue.keys() == {"s0", "s3", "s7"}
    assert "obstacle" in overdue["s7"]

    app.sql("ALTER TABLE jobs DROP CONSTRAINT obstacle")
    app.sql("UPDATE jobs_schedules SET due_at = now() WHERE name = 's7'")
    wait_until(lambda: look(database) is not None and len(numbers(app)) == 29)
    assert [each.name for each in listed(app) if each.is_overdue or each.last_error] == ["s3"]


def test_a_key_held_by_an_open_transaction_delays_no_other_schedule(app, note, database):
    for n in range(3):
        schedule(app, f"s{n}", note.using(unique=n), every=HOUR, arguments={"n": n})
    let_pass(app, HOUR)
    look = ticker_of(app.jobs)
    with app.Session() as session:
        session.enqueue(note.using(unique=1))
        session.flush()
        wait_until(lambda: look(database) is not None and numbers(app) == [0, 2])
    wait_until(lambda: look(database) is not None and numbers(app) == [0, 1, 2])


def test_a_renamed_task_keeps_its_schedules_and_its_key_function_reads_rows(app, database):
    def sync(order: Order): ...

    old = app.jobs.task(name="old", unique=lambda order: (order.id, order.email))(sync)
    with app.Session.begin() as session:
        session.add(order := Order(email="e"))
        app.jobs.schedule(session, "a", old, every=HOUR, arguments={"order": order})
    let_pass(app, HOUR)
    deployed = JobQueue(Job, app.engine)
    deployed.task(aliases=["old"])(sync)
    ticker_of(deployed)(database)
    assert app.sql("SELECT task || unique_key FROM jobs") == ["sync['1', 'e']"]


def test_many_on_one_moment_and_an_idle_look_behind_an_old_snapshot(
    app, note, database, monkeypatch
):
    schedule(app, "s", note, every=HOUR)
    app.sql(
        "INSERT INTO jobs_schedules (name, task, every, payload, timed_at, next_tick, due_at) "
        "SELECT n, task, every, jsonb_build_object('n', n), timed_at, next_tick - interval '90m', "
        "due_at - interval '90m' FROM jobs_schedules, generate_series(1, 6000) n"
    )
    monkeypatch.setattr(ticker, "_SWEEP_SPACING", 1e9)
    monkeypatch.setattr(ticker, "_SWEEP_SPACING_WHILE_BEHIND", 1e9)
    with app.engine.connect().execution_options(isolation_level="REPEATABLE READ") as old:
        old.execute(text("SELECT 1"))
        look = ticker_of(app.jobs)
        look(database)
        assert numbers(app) == list(range(1, 6001))
        read = text("SELECT pg_stat_get_xact_tuples_returned('jobs_schedules_due'::regclass)")
        with database.transaction() as connection:
            before = connection.scalar(read)
            look(database)
            assert connection.scalar(read) - before < 10


def test_a_schedule_whose_task_is_elsewhere_is_diagnosed_and_not_run(app, note):
    schedule(app, "a", note, every=HOUR)
    let_pass(app, 2 * HOUR)
    other = JobQueue(Job, app.engine)
    with app.Session() as session:
        summaries = [finding.summary for finding in diagnose(session, other).findings]
        assert "Schedule a is overdue: no live worker knows task note" in summaries


def test_listing_pages_through_both_kinds(app, note):
    app.jobs.task(name="b", cron="@daily")(lambda: None)
    for name in ("é", "c", "B", "a"):
        schedule(app, name, note, every=HOUR)
    assert [each.name for each in listed(app, limit=3)] == ["B", "a", "b"]
    assert [each.name for each in listed(app, after="b")] == ["c", "é"]
    assert [each.queue for each in listed(app, task="note", limit=1)] == ["notes"]
    let_pass(app, 2 * HOUR)
    with app.Session() as session:
        counts = app.jobs.overview(session).schedules
    assert [(e.task, e.schedules, e.overdue) for e in counts] == [("b", 1, 0), ("note", 4, 4)]


def test_bad_options_name_the_fix_and_leave_the_transaction_usable(app, note):
    class crontab:  # as Celery's
        pass

    app.jobs.task(name="nightly", cron="@daily")(lambda: None)
    mistakes = [
        ({}, "either cron=.* or every="),
        ({"cron": "@daily", "every": 5}, "not both"),
        ({"cron": crontab()}, "takes a string.*'0 3 \\* \\* \\*'"),
        ({"cron": HOUR}, "every="),
        ({"cron": "@every 5m"}, "every="),
        ({"cron": "0 24 * * *"}, "Bad hour"),
        ({"every": crontab()}, "use cron="),
        ({"every": "5m"}, "a timedelta or a number of seconds"),
        ({"every": 0}, "more than zero"),
        ({"every": 1e-9}, "0.01 seconds or more"),
        ({"hour": 3, "minute": 0}, "The options are cron, every"),
        ({"cron": "@daily", "timezone": "Berlin"}, "such as 'Europe/Berlin'"),
        ({"every": 5, "timezone": "UTC"}, "goes with cron="),
        ({"every": 5, "arguments": (1,)}, "by name"),
        ({"every": 5, "arguments": {"m": 1}}, "'m' of task 'note' does not exist"),
        ({"every": 5, "arguments": {"n": object()}}, "'n' of task 'note'"),
        ({"every": 5, "task": "note"}, "jobs.named"),
        ({"every": 5, "task": note.using(delay=5)}, "remove delay="),
        ({"every": 5, "name": "a\0"}, "printable"),
        ({"every": 5, "name": "nightly"}, "declared in code"),
    ]
    with app.Session() as session:
        for options, message in mistakes:
            with pytest.raises(ArgumentError, match=message):
                app.jobs.schedule(session, **{"name": "a", "task": note} | options)
        with pytest.raises(ArgumentError, match="Remove cron="):
            app.jobs.unschedule(session, "nightly")
        assert [each.name for each in app.jobs.schedules(session)] == ["nightly"]


@pytest.mark.parametrize("has_code", [False, True])
def test_task_that_is_known_by_name_is_scheduled_and_run(app, has_code):
    @app.jobs.task(aliases=["old"], queue="ml", priority=4, unique=lambda order: order.id)
    def train(order: Order, rate: Decimal):
        return [order.id, str(rate)]

    jobs = app.jobs if has_code else JobQueue(Job, app.engine)
    with app.Session.begin() as session:
        session.add(Order(id=7))
        for name, task in (("a", jobs.named("train")), ("b", jobs.named("old").using(priority=0))):
            jobs.schedule(session, name, task, every=HOUR, arguments={"order": 7, "rate": "1.5"})
        jobs.run_schedule(session, "a")
        ran = drain(session, app.jobs)
        jobs.run_schedule(session, "b")
        ran += drain(session, app.jobs)
        jobs.unschedule(session, "a")
        ran += drain(session, app.jobs, advance=1.5 * HOUR)
    assert [(job.queue, job.priority) for job in ran] == [("ml", 4), ("ml", 0), ("ml", 0)]
    assert [job.result for job in ran] == [[7, "1.5"]] * 3
    assert app.sql("SELECT options -> 'queue' FROM jobs_schedules") == [None]  # it follows the code
