"""Each death enqueues its hooks once, in its own transaction, whoever writes it."""

import uuid
from datetime import datetime
from decimal import Decimal

import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import (
    Abort,
    ArgumentError,
    AsyncContext,
    Context,
    DefinitionError,
    JobMixin,
    JobQueue,
    JobRecord,
)
from sqla_queue.testing import drain
from tests.support.app import Effect, Job, Order
from tests.support.waiting import wait_until

HOOK_JOBS = "SELECT task FROM jobs WHERE task LIKE '%on_dead%' ORDER BY task"
# What a version without hooks writes.
OLD_DEATH = "UPDATE jobs SET status = 'dead', finished_at = clock_timestamp() WHERE id = ANY(:ids)"


@pytest.fixture
def doomed(app):
    """A task that dies, and whose hook writes its number."""

    @app.jobs.task(max_attempts=2, backoff=0, retry_on=OSError)
    def doomed(number: int):
        raise [OSError, Abort, KeyError][number % 3]

    @doomed.on_dead
    def give_up(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    return doomed


def test_every_way_to_die_in_a_worker(app, doomed):
    app.sql("ALTER TABLE jobs_history ADD CHECK (tenant_id <> 13 OR task <> 'refused')")
    seen = []

    @app.jobs.on_dead
    async def report(ctx: AsyncContext, job: JobRecord):
        assert ctx.dead_job is job
        seen.append((job.id, job.status, job.last_error.split(":")[0]))

    @app.jobs.task(timeout=0.01, max_attempts=1)
    def slow(ctx: Context):
        assert ctx.dead_job is None
        wait_until(lambda: ctx.cancelled)

    refused = app.jobs.task(name="refused", max_attempts=1)(lambda: None)
    app.enqueue_many(doomed, [{"number": n} for n in range(3)])
    app.enqueue(slow)
    app.enqueue(refused.using(columns={"tenant_id": 13}))
    app.enqueue(doomed.using(after=1), 6)
    with app.jobs.worker():
        wait_until(lambda: app.counts() == {"dead": 6, "done": 10})
    assert app.effects() == [0, 1, 2, 6]
    errors = ["OSError", "Abort", "KeyError", "TimeoutError", "The database refused its outcome"]
    errors.append("Its parent, job 1, is dead")
    assert sorted(seen) == [(n, "dead", error) for n, error in enumerate(errors, 1)]


def test_a_process_without_the_code_enqueues_the_hook_with_the_death(app, doomed, caplog):
    """No worker has run yet, so only the producer has known of the hook."""
    with app.Session() as session:
        session.enqueue(doomed, 0)
        session.flush()  # and the rollback takes away the hook's entry
    parent, lapsed = app.enqueue(doomed, 1), app.enqueue(doomed.using(max_attempts=1), 2)
    app.enqueue(doomed.using(after=parent), 3)
    with app.Session() as session:
        claimed = session.claim(Job, limit=2)
        session.commit()
        session.fail(claimed[0], Abort())
        assert session.scalars(text(HOOK_JOBS)).all() == ["doomed.on_dead"]
        session.rollback()
        assert app.sql(HOOK_JOBS) == []
        session.fail(claimed[0], Abort())
        session.commit()
    app.sql("UPDATE jobs SET lease_expires_at = now() WHERE id = :id", id=lapsed)
    stranger = JobQueue(Job, app.engine)
    stranger.task(name="other", queue="other")(lambda: None)
    with stranger.worker(queues=["other"]):
        wait_until(lambda: app.counts().get("dead") == 3)
        assert app.sql(HOOK_JOBS) == ["doomed.on_dead"] * 3
    app.work()
    assert app.effects() == [1, 2, 3]
    assert all(f"Job {n} (doomed) is dead" in caplog.text for n in (parent, lapsed))


def test_deaths_that_an_older_version_wrote_are_found_once(app, doomed, monkeypatch):
    monkeypatch.setattr("sqla_queue.jobs.dead_hooks._SEARCH_BATCH", 2)
    app.sql("""INSERT INTO jobs (task, payload) VALUES ('doomed', '{"number": 99}')""")
    app.sql(OLD_DEATH, ids=[1])  # before the hook existed
    ids = app.enqueue_many(doomed.using(delay=3600), [{"number": n} for n in range(7)])
    app.sql(OLD_DEATH, ids=ids)
    with app.Session.begin() as session:
        app.jobs.discard(session, ids[0])
        app.jobs.retry(session, ids[1])
        app.jobs.cancel(session, ids[1])
    with app.jobs.worker(), app.jobs.worker():
        wait_until(lambda: app.counts().get("done") == 7)
    app.sql(OLD_DEATH, ids=[ids[2]])  # retried, and dead again
    app.work()
    assert app.effects() == [0, 1, 2, 2, 3, 4, 5, 6]


def test_each_death_has_its_own_record_which_outlasts_the_job(app):
    seen = []
    app.jobs.on_enqueue(lambda task, queue, headers: headers.update(tenant="7"))

    @app.jobs.task(queue="billing", priority=3)
    def charge(order: Order, amount: Decimal, note="none"):
        raise Abort(f"refusal {len(app.sql(HOOK_JOBS))}")

    @charge.on_dead(queue="later", max_attempts=1)
    def undo(ctx, order: Order | None, amount, note):
        order.receipts += 1
        job = ctx.dead_job
        seen.append((job.last_error, job.attempts, job.tenant_id, amount, note, ctx.headers))
        assert isinstance(job.finished_at, datetime)
        assert "raise Abort" in job.errors[-1].traceback

    with app.Session.begin() as session:
        session.add(order := Order())
        job = session.enqueue(charge.using(columns={"tenant_id": 7}), order, Decimal("1.50"))
    for manage in (app.jobs.retry, app.jobs.discard):
        app.work(queues=["billing"])
        with app.Session.begin() as session:
            assert manage(session, job) == 1
    assert app.sql("SELECT concat(queue, priority, tenant_id) FROM jobs") == ["later37"] * 2
    copied = {"id": job.id, "task": "charge", "payload": {"order": 1, "amount": "1.50"}}
    assert app.get(2).payload == {"$dead_job": copied}  # which is what `show` prints
    app.work(concurrency=1)
    rest = (1, 7, Decimal("1.50"), "none", {"tenant": "7"})
    assert seen == [("Abort: refusal 0", *rest), ("Abort: refusal 1", *rest)]
    assert app.sql("SELECT receipts FROM orders") == [2]


def test_arguments_that_cannot_be_had_and_hooks_that_die(app):
    seen, reported = [], []
    app.jobs.on_dead(lambda job: reported.append(job.payload))

    @app.jobs.task
    def send(order: Order, copies: int): ...

    @send.on_dead(name="lenient")
    def lenient(order: Order | None, copies):
        seen.append((order, copies))

    @send.on_dead
    def strict(order: Order, copies: int):
        seen.append("never")

    with app.Session.begin() as session:
        payloads = [{"order": 1, "copies": 1}, {"order": 1, "copies": "x"}, [1]]
        session.add_all(Job(task="send", payload=each) for each in payloads)
        drain(session, app.jobs, raise_errors=False)
    assert (seen, reported) == ([(None, 1), (None, "x")], payloads)
    dead = "SELECT task FROM jobs WHERE status = 'dead' ORDER BY task"
    assert app.sql(dead) == ["lenient", *["send"] * 3, *["send.on_dead"] * 2]
    assert app.counts() == {"dead": 6, "done": 6}


def test_hook_gets_the_rows_that_are_left_or_is_skipped(app, caplog):
    seen = []

    @app.jobs.task
    def ship(orders: list[Order]): ...

    @app.jobs.task
    def pack(order: Order): ...

    @app.jobs.batch_task
    def label(orders: list[Order]): ...

    ship.on_dead(lambda orders: seen.append([each.id for each in orders]))
    pack.on_dead(lambda order: seen.append("never"))

    @label.on_dead
    async def give_up(ctx: AsyncContext, orders: list[Order]):
        seen.append("never")

    with app.Session.begin() as session:
        session.add_all(orders := [Order(id=n) for n in (1, 2, 3)])
        session.enqueue(ship, orders[::-1])
        session.enqueue(pack, orders[1])
        session.enqueue(label, orders[1])
    app.sql("DELETE FROM orders WHERE id = 2")
    app.work()
    assert (seen, app.counts()) == ([[3, 1]], {"dead": 3, "done": 3})
    results = app.sql("SELECT result FROM jobs_history WHERE task <> 'ship.on_dead'")
    assert results == [{"skipped": "Order 2 no longer exists"}] * 2
    assert "Order | None" in caplog.text


async def test_batch_hook_takes_the_dead_item_in_an_async_application(async_app):
    seen = []

    @async_app.jobs.batch_task
    async def store(numbers: list[int]):
        return [Abort() if number == 1 else None for number in numbers]

    @store.on_dead
    async def give_up(ctx: AsyncContext, numbers: list[int]):
        seen.append((numbers, ctx.dead_job.id, ctx.dead_job.errors[0].error))

    async with async_app.Session.begin() as session:
        await session.enqueue_many(store, [{"item": n} for n in range(3)])
        await drain(session, async_app.jobs)
    assert seen == [([1], 2, "Abort")]


def test_own_columns_follow_and_a_refused_hook_holds_up_no_death(app, caplog):
    class Base(DeclarativeBase): ...

    class Own(JobMixin, Base):
        __tablename__ = "task"  # which is also a column's name
        public: Mapped[uuid.UUID] = mapped_column(default=uuid.uuid4, unique=True)
        shop: Mapped[str] = mapped_column("shop name")

    Base.metadata.create_all(app.engine)
    app.sql("""ALTER TABLE task ADD CONSTRAINT no CHECK (task = 'fail' OR "shop name" <> 'b')""")
    jobs, seen = JobQueue(Own, app.engine), []
    jobs.on_dead(lambda job: seen.append((job.shop, type(job.public))))
    fail = jobs.task(name="fail", max_attempts=1)(lambda: 1 / 0)
    for shop in "abc":
        app.enqueue(fail.using(columns={"shop": shop}))
    jobs.worker(burst=True).run()
    assert app.sql("SELECT status FROM task") == ["dead"] * 3
    assert sorted(seen) == [("a", uuid.UUID), ("c", uuid.UUID)]
    assert "The dead hooks of job 2 were refused" in caplog.text
    app.sql("ALTER TABLE task DROP CONSTRAINT no")
    jobs.worker(burst=True).run()
    assert seen[2:] == [("b", uuid.UUID)]


def test_hook_that_nobody_declares_any_more_is_forgotten_until_it_returns(app, doomed):
    app.enqueue(doomed, 1)
    app.sql("UPDATE jobs_registry SET updated_at = now() - interval '25 hours'")
    with app.Session.begin() as session:
        session.fail(session.claim(Job), Abort())
    assert app.sql(HOOK_JOBS) == []
    app.work()
    assert app.effects() == [1]
    assert app.sql("SELECT count(*) FROM jobs_registry WHERE kind = 'dead_hook'") == [1]


def test_bad_hooks_name_the_fix(app, doomed):
    mistakes = {
        r"own arguments \(number\)": lambda: doomed.on_dead(name="x")(lambda number, error: None),
        "ctx.dead_job": lambda: doomed.on_dead(name="x")(lambda ctx: None),
        r"on_dead\(name=": lambda: doomed.on_dead(lambda number: None),
        "JobRecord": lambda: app.jobs.on_dead(lambda: None),
        "plain function": lambda: app.jobs.on_dead(doomed),
        "Use max_attempts=": lambda: doomed.on_dead(max_retries=1),
        "Use @task.on_dead": lambda: app.jobs.task(name="x", on_failure=print)(lambda: None),
        "names a dead hook": lambda: app.jobs.task(name="doomed.on_dead")(lambda: None),
        "task of a JobQueue": lambda: app.emails.on_dead(print),
    }
    for fix, mistake in mistakes.items():
        with pytest.raises((DefinitionError, ArgumentError), match=fix):
            mistake()
