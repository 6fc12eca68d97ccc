"""Debounce, keys made by a function, and duplicates that bring a job forward."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event

from sqla_queue import ArgumentError, Context, QueueSession
from sqla_queue.testing import assert_enqueued, drain
from tests.support.app import Job, Order
from tests.support.waiting import lock_waits, wait_until

HOUR = 3600


@pytest.fixture
def ran():
    return []


@pytest.fixture
def index(app, ran):
    @app.jobs.task(unique=lambda document: document, debounce=HOUR)
    def index(ctx: Context, version: int, document: str = "a") -> None:
        ran.append(version)

    return index


def waiting(app):
    """The versions that wait, in the order in which they are due."""
    return app.sql(
        "SELECT payload['version'] FROM jobs WHERE status IN ('pending', 'waiting') "
        "ORDER BY run_at, id"
    )


def wait_of(job):
    return (job.run_at - job.enqueued_at).total_seconds()


def test_runs_once_it_is_quiet_with_the_latest_arguments(app, index, ran):
    with app.Session() as session:
        first = session.enqueue(index, 1)
        assert drain(session, app.jobs, advance=0.75 * HOUR) == []
        second = session.enqueue(index, 2)
        assert assert_enqueued(session, index, version=2).id == first.id == second.id
        assert (first.duplicate, second.duplicate) == (False, True)
        assert drain(session, app.jobs, advance=0.75 * HOUR) == []
        drain(session, app.jobs, advance=0.25 * HOUR)
    assert ran == [2]


def test_runs_no_later_than_debounce_max_after_the_first_request(app, index, ran):
    with app.Session() as session:
        for version in range(6):
            session.enqueue(index.using(debounce_max=2 * HOUR), version)
            drain(session, app.jobs, advance=0.75 * HOUR)
    assert ran == [2, 5]


def test_latest_request_brings_its_options_but_never_lowers_the_priority(app, index):
    app.jobs.on_enqueue(lambda task, queue, headers: headers.update(queue=queue))
    job = app.enqueue(index.using(priority=3, columns={"tenant_id": 1}), 1)
    app.enqueue(index.using(queue="b", max_attempts=2, columns={"tenant_id": 2}), 2)
    job = app.get(job)
    assert (job.priority, job.queue, job.max_attempts, job.tenant_id) == (3, "b", 2, 2)
    assert job.headers == {"queue": "b"}


def test_a_time_of_its_own_runs_the_latest_arguments_then(app, index, ran):
    app.enqueue(index, 1)
    app.enqueue(index.using(delay=0), 2)
    app.enqueue(index.using(unique=False), 3)
    app.work(concurrency=1)
    assert (ran, waiting(app)) == ([2, 3], [])


def test_last_of_one_flush_wins_whatever_its_options(app, index):
    variants = [index, index, index.using(priority=1), index.using(debounce_max=HOUR), index, index]
    with app.Session.begin() as session:
        handles = [session.enqueue(task, version) for version, task in enumerate(variants)]
    assert [each.duplicate for each in handles] == [False] + [True] * 5
    assert waiting(app) == [5]


def test_last_of_enqueue_many_wins_with_few_statements(app, index):
    call, statements = {}, []
    event.listen(app.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    calls = (call.update(version=n, document=str(n % 50)) or call for n in range(6000))
    ids = app.enqueue_many(index.using(debounce_max=HOUR), calls)
    assert len(statements) < 20
    assert ids == ids[:50] * 120
    assert sorted(waiting(app)) == list(range(5950, 6000))
    assert {wait_of(app.get(job)) for job in ids[:50]} == {HOUR}


def test_refused_enqueue_many_leaves_the_waiting_arguments(app, index):
    app.enqueue(index, 1)
    with app.Session.begin() as session, pytest.raises(ArgumentError, match="Item 7000"):
        session.enqueue_many(index, [{"version": 2}] * 7000 + [{"version": "x"}])
    assert waiting(app) == [1]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_request_takes_its_turn_after_another_producer(app, index, is_first, end):
    if not is_first:
        app.enqueue(index, 1)
    with app.Session() as other, ThreadPoolExecutor() as pool:
        other.enqueue(index, 2)
        other.flush()
        last = pool.submit(app.enqueue, index, 3)
        wait_until(lambda: lock_waits(app))
        getattr(other, end)()
        last.result()
    assert waiting(app) == [3]


def test_due_job_waits_for_an_open_request_and_outlasts_its_rollback(app, index, ran):
    app.enqueue(index.using(debounce=0), 1)
    with app.Session() as session:
        session.enqueue(index, 2)
        session.flush()
        app.work()
        assert ran == []
    app.work()
    assert ran == [1]


@pytest.mark.parametrize(("end", "left"), [("commit", [2]), ("rollback", [2]), ("fail", [1, 2])])
def test_request_that_races_the_claim_is_kept(app, index, end, left):
    first = app.enqueue(index.using(debounce=0), 1)
    with app.Session() as claimer, ThreadPoolExecutor() as pool:
        (job,) = claimer.claim(Job)
        second = pool.submit(app.enqueue, index, 2)
        wait_until(lambda: lock_waits(app))
        if end == "fail":
            claimer.fail(job, "no", backoff=0)
        claimer.rollback() if end == "rollback" else claimer.commit()
        assert (second.result() == first) is (end == "rollback")
    assert waiting(app) == left


def test_request_is_kept_beside_a_job_that_cannot_take_it(app, index):
    app.enqueue(index.using(debounce=None, unique_until="finished"), 1)
    with app.Session.begin() as session:
        session.claim(Job)
    app.enqueue(index, 2)
    app.enqueue(index.using(serial="x"), 3, "b")
    app.enqueue(index.using(serial="y"), 4, "b")
    assert waiting(app) == [2, 3, 4]


def test_last_request_of_a_transaction_with_an_old_snapshot_is_kept(app, index):
    with QueueSession(app.engine.execution_options(isolation_level="REPEATABLE READ")) as session:
        session.get(Order, 1)
        app.enqueue(index, 1)
        session.enqueue(index, 2)
        session.enqueue(index, 3)
        session.commit()
    assert waiting(app) == [1, 3]


def test_requests_in_opposite_orders_fail_neither_transaction(app, index):
    both_hold_one = threading.Barrier(2)

    def request(documents, versions):
        with app.Session.begin() as session:
            session.enqueue(index, versions[0], documents[0])
            session.flush()
            both_hold_one.wait()
            session.enqueue(index, versions[1], documents[1])

    with ThreadPoolExecutor() as pool:
        list(pool.map(request, ["ab", "ba"], [(1, 2), (3, 4)]))
    assert {2, 4} < set(waiting(app))


def test_overdue_job_takes_no_more_requests_only_if_they_hold_it_back(app, index):
    capped = index.using(debounce_max=HOUR)
    jobs = [app.enqueue(capped, 1, document) for document in "ab"]
    app.sql("UPDATE jobs SET enqueued_at = (SELECT run_at - interval '3h')")
    app.sql("UPDATE jobs SET run_at = (SELECT run_at - interval '2h')")
    assert [app.enqueue(capped, 2, document) for document in "abab"] == jobs * 2
    with app.Session.begin() as session:
        app.jobs.pause(session)
    with app.jobs.worker():
        wait_until(lambda: app.sql("SELECT 1 FROM jobs_registry WHERE kind = 'worker'"))
        again = [app.enqueue(capped, 3, document) in jobs for document in "abab"]
    assert again == [True, True, False, True]


async def test_async_session_and_handler(app, async_app, ran):
    @async_app.jobs.task(unique=lambda: "all", debounce=HOUR, debounce_max=HOUR)
    async def index(version: int) -> None:
        ran.append(version)

    async with async_app.Session() as session:
        session.enqueue(index, 1)
        await session.enqueue_many(index.using(unique=True), [{"version": 7}, {"version": 8}])
        await session.enqueue_many(index, [{"version": 2}, {"version": 3}])
        for options in ({"delay": 9 * HOUR}, {"run_at": datetime.now(UTC)}):
            session.enqueue(index.using(unique="b", debounce=None, **options), 5)
        await drain(session, async_app.jobs, advance=HOUR)
    assert sorted(ran) == [3, 5, 7, 8]


def test_key_function_reads_the_id_of_a_new_row(app):
    @app.jobs.task(unique=lambda order, **_: order.id)
    def ship(order: Order, express: bool = False): ...

    with app.Session.begin() as session:
        session.add_all(orders := [Order(), Order()])
        handles = [session.enqueue(ship, order) for order in orders * 2]
        assert list(session.enqueue_many(ship, [{"order": orders[1]}])) == [handles[1].id]
    assert [each.duplicate for each in handles] == [False, False, True, True]


@dataclass
class Price:
    product: int
    cents: int


def test_key_function_of_a_batch_task_takes_the_item(app, ran):
    @app.jobs.batch_task(unique=lambda price: price.product, debounce=0)
    def store(prices: list[Price]):
        ran.extend(prices)

    app.enqueue(store, Price(1, 10))
    app.enqueue_many(store, [{"product": 1, "cents": 11}, {"product": 2, "cents": 20}])
    app.work()
    assert ran == [Price(1, 11), Price(2, 20)]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"debounce": 5}, "needs unique="),
        ({"unique": True, "debounce_max": 5}, "goes with debounce="),
        ({"unique": True, "debounce": 5, "debounce_max": 4}, "at least debounce"),
        ({"unique": True, "debounce": True}, "timedelta or a number"),
        ({"unique": True, "debounce": 5, "unique_until": "finished"}, "use serial="),
        ({"unique": lambda acount: acount}, "lambda account: account"),
        ({"unique": str}, "by name"),
    ],
)
def test_bad_options_are_refused_at_definition(app, options, fix):
    with pytest.raises(ArgumentError, match=fix):
        app.jobs.task(name="bad", **options)(lambda account: None)
    with pytest.raises(ArgumentError, match=fix):
        app.jobs.task(name="good")(lambda account: None).using(**options)


def test_bad_key_or_two_times_are_refused_at_the_call(app, index):
    with pytest.raises(ArgumentError, match="without delay"):
        index.using(debounce=5, delay=5)
    with app.Session() as session, pytest.raises(ArgumentError, match="not None"):
        session.enqueue(index.using(unique=lambda: None), 1)


@pytest.mark.parametrize("flushes", [True, False])
@pytest.mark.parametrize(
    ("first", "duplicate", "wait", "priority"),
    [
        ({"delay": 9 * HOUR}, {}, 0, 0),
        ({"delay": 9 * HOUR}, {"delay": HOUR}, HOUR, 0),
        ({"delay": 9 * HOUR}, {"run_at": datetime(2000, 1, 1, tzinfo=UTC)}, 0, 0),
        ({"delay": HOUR, "priority": 1}, {"delay": 9 * HOUR, "priority": 2}, HOUR, 2),
        ({"priority": -1}, {}, 0, 0),
        ({"priority": 2}, {"delay": HOUR, "priority": 1}, 0, 2),
    ],
)
def test_duplicate_brings_the_job_forward_and_never_back(
    app, index, flushes, first, duplicate, wait, priority
):
    once = index.using(debounce=None)
    with app.Session.begin() as session:
        handle = session.enqueue(once.using(**first), 1)
        if flushes:
            session.flush()
        session.enqueue(once.using(**duplicate), 2)
    job = app.get(handle.id)
    assert (job.priority, waiting(app)) == (priority, [1])
    assert wait <= wait_of(job) < wait + HOUR / 2


def test_duplicate_does_not_cut_a_backoff_short(app, index):
    once = index.using(debounce=None, unique_until="finished")
    job = app.enqueue(once, 1)
    with app.Session.begin() as session:
        session.fail(session.claim(Job), "no", backoff=timedelta(hours=1))
    assert app.enqueue(once, 2) == job
    assert wait_of(app.get(job)) >= HOUR
