"""Enqueueing by name, and what a job gets from its task when its row names no queue or priority."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID, uuid4

import pytest

from sqla_queue import ArgumentError, Context, JobQueue, Limit
from sqla_queue.testing import assert_enqueued, drain
from tests.support.app import Job, Order
from tests.support.waiting import wait_until


@pytest.fixture
def elsewhere(app):
    """The queue of a process that lacks the tasks' code."""
    return JobQueue(Job, app.engine)


@pytest.fixture
def train(app):
    @app.jobs.task(name="ml.train", queue="ml", priority=5, max_attempts=3)
    def train(ctx: Context) -> str:
        return ctx.queue

    return train


def place(job):
    return job.status, job.queue, job.priority


def insert(app, columns="", values=""):
    return app.sql(f"INSERT INTO jobs (task{columns}) VALUES ('ml.train'{values}) RETURNING id")[0]


@pytest.mark.parametrize("way", ["named", "enqueue_many", "sql", "add"])
def test_job_gets_what_it_does_not_name_from_its_task(app, elsewhere, train, way):
    def enqueue(**options):
        task = elsewhere.named("ml.train").using(**options)
        if way == "sql":
            names, values = ("".join(f", {each}" for each in options), options.values())
            return insert(app, names, "".join(f", {each!r}" for each in values))
        if way == "add":
            with app.Session.begin() as session:
                session.add(job := Job(task="ml.train", **options))
                session.flush()
                return job.id
        return app.enqueue(task) if way == "named" else app.enqueue_many(task, [{}])[0]

    ids = [enqueue(), enqueue(priority=0), enqueue(queue="ml"), enqueue(queue="default")]
    with app.Session.begin() as session:
        app.jobs.pause(session, "default")
    app.work(queues=["ml"])
    assert [place(app.get(job)) for job in ids[:3]] == [("done", "ml", p) for p in (5, 0, 5)]
    assert (app.get(ids[0]).result, app.get(ids[0]).max_attempts) == ("ml", 3)
    assert place(app.get(ids[3]))[:2] == ("pending", "default")


def test_ordinary_enqueue_names_the_defaults(app, train):
    job = app.enqueue(train.using(queue="default", priority=0))
    app.work()
    assert place(app.get(job)) == ("done", "default", 0)


def test_priority_and_pause_of_its_task_hold_from_the_start(app, train):
    plain = app.enqueue(app.jobs.task(name="plain", priority=4)(lambda: None))
    job = insert(app)
    app.work(concurrency=1)
    assert app.get(job).started_at < app.get(plain).started_at
    with app.Session.begin() as session:
        app.jobs.pause(session, "ml")
    job = insert(app)
    app.work()
    assert place(app.get(job)) == ("pending", "ml", 5)


def test_worker_of_another_queue_passes_it_on(app, elsewhere):
    app.jobs.task(name="ml.train", queue="ml", limit=Limit(running=1))(lambda: None)
    named = elsewhere.named("ml.train")
    parent = app.enqueue(named.using(delay=0.001))
    child = app.enqueue(named.using(after=parent, serial="a"))
    with app.jobs.worker(queues=["default"]):
        wait_until(lambda: app.get(parent).queue == "ml")
        assert app.get(parent).status == "pending"
        with app.jobs.worker(queues=["ml"]):
            wait_until(lambda: place(app.get(child)) == ("done", "ml", 0))


def test_it_is_not_run_where_its_task_is_not_defined(app, elsewhere, train):
    elsewhere.task(name="other")(lambda: None)
    named = elsewhere.named("ml.train")
    job = app.enqueue(named)
    elsewhere.worker(burst=True).run()
    with app.Session() as session:
        assert drain(session, elsewhere) == []
        assert place(assert_enqueued(session, named)) == ("pending", "default", 0)
        assert [each.queue for each in elsewhere.depths(session)] == ["default"]
        assert elsewhere.ids(session, queue="default") == [job]
        assert [place(each) for each in drain(session, app.jobs)] == [("done", "ml", 5)]
    assert list(elsewhere.tasks) == ["other"]


def test_claim_api_takes_such_a_row_as_one_of_the_default_queue(app):
    low, unnamed = insert(app, ", queue, priority", ", 'default', -1"), insert(app)
    with app.Session() as session:
        app.jobs.pause(session, "default")
        assert session.claim(Job) == []
        session.rollback()
        assert [job.id for job in session.claim(Job)] == [unnamed]
        session.rollback()
        jobs = session.claim(Job, limit=2, where=(Job.queue == "default") & (Job.priority > -2))
        assert [(job.id, job.queue, job.priority) for job in jobs] == [
            (unnamed, "default", 0),
            (low, "default", -1),
        ]


@pytest.mark.parametrize("is_defined_here", [False, True])
def test_same_calls_work_with_and_without_the_code(app, elsewhere, is_defined_here):
    named, got = (app.jobs if is_defined_here else elsewhere).named("bill"), []

    @app.jobs.task
    def bill(order: Order, token: UUID, amount: Decimal, at: datetime, tags: tuple[str, ...]):
        got.append((order.id, token, amount, at, tags))

    rest = {"token": uuid4(), "amount": Decimal("1.10"), "at": datetime.now(UTC), "tags": ("a",)}
    with app.Session() as session:
        session.add(order := Order())
        with pytest.raises(ArgumentError, match="flush"):
            session.enqueue(named, order=order, **rest)
        with pytest.raises(ArgumentError, match="by keyword"):
            session.enqueue(named, 1)
        with pytest.raises(ArgumentError, match="'token'"):
            session.enqueue(named, **rest | {"order": 1, "token": object()})
        session.flush()
        session.enqueue(named, order=order, **rest)
        session.enqueue_many(named, [{"order": order.id, **rest}])
        assert_enqueued(session, named, order=order.id, token=rest["token"])
        drain(session, app.jobs)
        assert got == [(order.id, *rest.values())] * 2


def test_task_that_is_defined_here_lends_its_options_and_checks(app):
    named = app.jobs.named("old").using(priority=2)

    @app.jobs.task(aliases=["old"], queue="b", unique=lambda order: order.id, debounce=60)
    def index(order: Order, version: int): ...

    job = app.enqueue(named, order=7, version=1)
    assert app.enqueue(named, order="7", version=2) == job
    job = app.get(job)
    assert (job.task, job.payload["version"], job.queue, job.priority) == ("index", 2, "b", 2)
    with pytest.raises(ArgumentError, match="'version' of task 'index' is missing"):
        app.enqueue(named, order=7)


async def test_debounced_by_name_on_an_async_session(app, async_app):
    app.jobs.task(name="index", queue="b")(lambda key, version: version)
    named = async_app.jobs.named("index").using(unique=lambda key: key, debounce=0)
    async with async_app.Session.begin() as session:
        job = session.enqueue(named, key=1, version=1)
        await session.enqueue_many(named, [{"key": 1, "version": 2}])
    app.work(queues=["b"])
    assert (app.get(job.id).result, app.counts()) == (2, {"done": 1})


def test_bad_name_is_refused(app, train):
    with pytest.raises(ArgumentError, match="printable"):
        app.jobs.named(train)
    with pytest.raises(ArgumentError, match=r"jobs\.named\("):
        app.enqueue("ml.train")
