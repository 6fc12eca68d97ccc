"""A job never overwrites a change that it hasn't seen to a row that it was handed."""

import copy
import pickle
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from sqlalchemy import create_engine, event, select, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import DeclarativeBase, Mapped, composite, mapped_column, object_session
from sqlalchemy.orm.attributes import flag_modified

from sqla_queue import DefinitionError, JobQueue, Locked, RowQueue
from tests.support.app import Effect, Email, Job, Order
from tests.support.waiting import lock_waits, wait_until

IN_TRANSACTION = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND state = 'idle in transaction'
    AND application_name NOT IN ('sqla_queue coordinator', 'sqla_queue maintenance')
    AND state_change < now() - interval '50 ms'
"""


@dataclass
class Span:
    low: int
    high: int


class Base(DeclarativeBase):
    pass


class Basket(Base):
    __tablename__ = "baskets"
    id: Mapped[int] = mapped_column(primary_key=True)
    plain: Mapped[dict] = mapped_column(JSONB, default=lambda: {"n": 0})
    tracked: Mapped[dict] = mapped_column(MutableDict.as_mutable(JSONB), default=lambda: {"n": 0})
    late: Mapped[int] = mapped_column(default=0, deferred=True)
    span: Mapped[Span] = composite(
        mapped_column("low", default=0), mapped_column("high", default=0)
    )


class Ledger(Base):
    __tablename__ = "ledgers"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int] = mapped_column(default=0)
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Page(Base):
    __tablename__ = "pages"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(default="")
    edits: Mapped[int] = mapped_column(default=0)


@event.listens_for(Page, "before_update")
def count_edit(_, __, page):
    page.edits += 1


def saved(app, instance):
    Base.metadata.create_all(app.engine)
    with app.Session(expire_on_commit=False) as session:
        session.add(instance)
        session.commit()
    return instance


@pytest.mark.parametrize("flushes", [False, True])
def test_increments_of_one_row_add_up(shop, flushes):
    runs = []

    @shop.task(max_attempts=1)
    def refund(ctx, order: Order):
        runs.append(ctx.job_id)
        shop.pause_until(lambda: len(runs) >= 10)
        order.receipts += 1
        ctx.session.add(Effect(number=ctx.job_id))
        if flushes:
            ctx.session.flush()

    ids = shop.enqueue_many(refund, [{"order": shop.orders()[0]}] * 100)
    shop.work()
    assert (shop.receipts(), shop.effects(), shop.counts()) == ([100], ids, {"done": 100})
    assert 109 <= len(runs) <= 120


def test_readers_and_overwriters_run_once_and_side_by_side(shop):
    runs = []

    @shop.task
    def visit(ctx, order: Order, email: str | None):
        runs.append(order.receipts)
        shop.pause_until(lambda: len(runs) >= 10)
        if email:
            order.email = email

    [order] = shop.orders()
    shop.enqueue_many(visit, [{"order": order, "email": e} for e in [None, "a", None, "b"] * 5])
    shop.work()
    assert (len(runs), shop.counts()) == (20, {"done": 20})
    assert shop.sql("SELECT email FROM orders") in (["a"], ["b"])


def test_many_jobs_wait_outside_and_hold_no_connection(shop):
    runs, held = [], []

    @shop.task
    def call(ctx, order: Order):
        runs.append(order.id)
        shop.pause_until(lambda: held)
        order.receipts += 1

    shop.enqueue_many(call, [{"order": order} for order in shop.orders(60)])
    with shop.jobs.worker(concurrency=60, burst=True):
        wait_until(lambda: len(runs) == 60)
        held += shop.sql(IN_TRANSACTION)
    assert (held, shop.receipts()) == ([0], [1] * 60)


def test_jobs_that_end_together_commit_together(app):
    @app.jobs.task
    def refund(order: Order):
        order.receipts += 1

    with app.Session.begin() as session:
        session.add_all(orders := [Order() for _ in range(200)])
        session.enqueue_many(refund, [{"order": order} for order in orders])
    app.work(concurrency=50)
    assert app.sql("SELECT DISTINCT receipts FROM orders") == [1]
    assert app.sql("SELECT count(DISTINCT xmin::text) FROM orders")[0] < 100


def test_a_locked_row_or_a_bad_flush_holds_up_no_other_job(shop):
    @shop.task(max_attempts=1)
    def refund(ctx, order: Order):
        runs.append(order.id)
        shop.pause_until(lambda: len(runs) == 10)
        order.receipts += 1
        if order.id == 2:
            order.email = None

    runs = []
    shop.enqueue_many(refund, [{"order": order} for order in shop.orders(10)])
    with shop.Session() as session:
        session.get(Order, 1, with_for_update=True)
        with shop.jobs.worker(burst=True):
            wait_until(lambda: shop.counts() == {"done": 8, "dead": 1, "processing": 1})
            session.rollback()
    assert (shop.receipts(), len(runs)) == ([1, 0, *[1] * 8], 10)
    assert "IntegrityError" in shop.get(2).last_error


def add_in_place(basket):
    basket.plain["n"] += 1
    flag_modified(basket, "plain")


def add_after_flagging(basket):
    flag_modified(basket, "plain")
    basket.plain["n"] += 1


def add_while_detached(basket):
    (session := object_session(basket)).expunge(basket)
    basket.low += 1
    session.merge(basket)


def add_tracked(basket):
    basket.tracked["n"] += 1


def add_deferred(basket):
    basket.late += 1


def add_to_composite(basket):
    basket.span = Span(basket.span.low + 1, 0)


def add_from_a_copy(basket):
    basket.low = {**vars(basket)}["low"] + 1


@pytest.mark.parametrize(
    ("add", "change", "read"),
    [
        (add_in_place, """plain = '{"n": 10}'""", "(plain->'n')::int"),
        (add_after_flagging, """plain = '{"n": 10}'""", "(plain->'n')::int"),
        (add_while_detached, "low = 10", "low"),
        (add_tracked, """tracked = '{"n": 10}'""", "(tracked->'n')::int"),
        (add_deferred, "late = 10", "late"),
        (add_to_composite, "low = 10", "low"),
        (add_from_a_copy, "low = 10", "low"),
    ],
)
def test_every_way_to_read_and_change_a_column_is_checked(app, add, change, read):
    runs = []

    @app.jobs.task
    def work(basket: Basket):
        add(basket)
        if not runs:
            app.sql(f"UPDATE baskets SET {change}")
        runs.append(1)

    job = app.enqueue(work, saved(app, Basket()))
    app.work()
    assert (app.sql(f"SELECT {read} FROM baskets"), len(runs), app.get(job).attempts) == (
        [11],
        2,
        1,
    )


def test_a_change_to_another_column_causes_no_rerun(shop):
    runs = []

    @shop.task
    def refund(ctx, order: Order):
        runs.append(order.email)
        order.receipts += 1
        shop.sql("UPDATE orders SET email = 'new'")

    shop.enqueue(refund, shop.orders()[0])
    shop.work()
    assert (len(runs), shop.sql("SELECT email || receipts FROM orders")) == (1, ["new1"])


def test_what_a_listener_or_a_version_column_changes_is_checked_too(app):
    @app.jobs.task(max_attempts=1)
    def edit(ctx, page: Page, ledger: Ledger):
        page.text = f"by {ctx.job_id}"
        ledger.total = ctx.job_id

    app.enqueue_many(edit, [{"page": saved(app, Page()), "ledger": saved(app, Ledger())}] * 40)
    app.work()
    assert app.counts() == {"done": 40}
    assert app.sql("SELECT edits FROM pages UNION ALL SELECT version FROM ledgers") == [40, 41]


@pytest.mark.parametrize("undoes", ["savepoint", "transaction"])
def test_a_write_that_was_rolled_back_is_no_conflict(shop, undoes):
    runs = []

    @shop.task(max_attempts=1)
    def charge(ctx, order: Order):
        transaction = ctx.session.begin_nested() if undoes == "savepoint" else ctx.session
        order.email = "charging"
        ctx.session.flush()
        runs.append(order.email)
        transaction.rollback()
        order.email = "failed"

    shop.enqueue(charge, shop.orders()[0])
    shop.work()
    assert (runs, shop.sql("SELECT email FROM orders")) == (["charging"], ["failed"])


def test_jobs_that_wait_for_one_row_hold_one_connection_and_spend_no_timeout(shop):
    shop.connect(pool_size=2, max_overflow=0)
    runs = []

    @shop.task(timeout=1, max_attempts=1)
    def refund(ctx, order: Order):
        runs.append(1)
        order.receipts += 1

    other = shop.task(name="other")(lambda ctx: ctx.session.scalar(select(1)))
    shop.enqueue_many(refund, [{"order": shop.orders()[0]}] * 5)
    with shop.Session() as session:
        session.execute(text("UPDATE orders SET receipts = 10"))
        with shop.jobs.worker():
            wait_until(lambda: len(runs) == 5 and lock_waits(shop, longer_than=1.1))
            shop.enqueue(other)
            wait_until(lambda: shop.counts().get("done"))
            session.commit()
            wait_until(lambda: shop.counts() == {"done": 6})
    assert shop.receipts() == [15]


def test_jobs_that_hold_connections_never_wait_for_a_turn(app):
    jobs = JobQueue(Job, create_engine(app.url, pool_size=2, max_overflow=0))

    @jobs.around
    @contextmanager
    def connect(ctx):
        ctx.session.execute(select(1))
        yield

    @jobs.task(commits=True)
    def ship(ctx, order: Locked[Order]):
        ctx.session.commit()
        order.receipts += 1

    with app.Session.begin() as session:
        session.add(order := Order())
        session.enqueue_many(ship, [{"order": order}] * 10)
    jobs.worker(burst=True).run()
    assert app.sql("SELECT receipts FROM orders") == [10]


def test_a_handler_cannot_swallow_the_conflict(app):
    runs = []

    @app.jobs.task
    def refund(ctx, order: Order):
        order.receipts += 1
        if not runs:
            app.sql("UPDATE orders SET receipts = 10")
        runs.append(1)
        try:
            ctx.session.flush()
        except BaseException:
            ctx.session.rollback()

    app.sql("INSERT INTO orders VALUES (1, '', 0)")
    app.sql("""INSERT INTO jobs (task, payload) VALUES ('refund', '{"order": 1}')""")
    app.work()
    assert app.sql("SELECT receipts FROM orders") == [11]


def test_a_row_is_not_deleted_on_the_strength_of_an_old_value(shop):
    runs = []

    @shop.task
    def purge(ctx, order: Order):
        runs.append(order.receipts)
        if not order.receipts:
            shop.sql("UPDATE orders SET receipts = 1")
            ctx.session.delete(order)

    shop.enqueue(purge, shop.orders()[0])
    shop.work()
    assert (runs, shop.receipts()) == ([0, 1], [1])


def test_a_row_deleted_meanwhile_makes_the_job_dead(shop):
    @shop.task
    def rename(ctx, order: Order):
        shop.sql("DELETE FROM orders")
        order.email = "new"

    job = shop.enqueue(rename, shop.orders()[0])
    shop.work()
    assert shop.outcome(job) == ("dead", 1, "Abort: Order 1 no longer exists: it was deleted")


def test_lists_of_rows_in_opposite_orders_add_up(shop):
    @shop.task(max_attempts=1)
    def refund(ctx, orders: list[Order]):
        for order in orders:
            order.receipts += 1

    orders = shop.orders(12)
    shop.enqueue_many(refund, [{"orders": orders}, {"orders": orders[::-1]}] * 15)
    shop.work()
    assert (shop.receipts(), shop.counts()) == ([30] * 12, {"done": 30})


def test_subscribers_and_row_queues_are_checked(shop):
    topic, emails, runs = shop.jobs.topic("paid", Order), RowQueue(Email, shop.bind), []

    @topic.subscriber(group="count")
    @shop.handler
    def count(ctx, order: Order):
        order.receipts += 1

    @emails.handler
    @shop.handler
    def deliver(ctx, email: Email):
        email.region += "!"
        if not runs:
            shop.sql("UPDATE emails SET region = 'us'")
        runs.append(1)

    [order] = shop.orders()
    with shop.Session.begin() as session:
        session.enqueue(Email())
        for _ in range(30):
            session.publish(topic, order)
    shop.work()
    emails.worker(burst=True).run()
    assert (shop.receipts(), shop.sql("SELECT region FROM emails")) == ([30], ["us!"])


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_increments_add_up_at_stricter_isolation_levels(shop, level):
    shop.connect(isolation_level=level)

    @shop.task(backoff=0)
    def refund(ctx, order: Order):
        order.receipts += 1

    shop.enqueue_many(refund, [{"order": shop.orders()[0]}] * 30)
    with shop.jobs.worker():
        wait_until(lambda: shop.counts() == {"done": 30})
    assert (shop.receipts(), shop.sql("SELECT max(attempts) FROM jobs_history")) == ([30], [1])


def test_locked_rows_take_turns_and_never_run_twice(shop):
    shop.connect(pool_size=2, max_overflow=0)
    runs, was_passed = [], []

    @shop.task(timeout=30)
    def charge(ctx, order: Locked[Order]):
        runs.append(order.receipts)
        free = shop.sql("SELECT id FROM orders FOR UPDATE SKIP LOCKED")
        shop.pause_until(lambda: was_passed)
        order.receipts += 1 + len(free)

    @shop.task
    def other(ctx):
        was_passed.append(ctx.session.scalar(select(1)))

    shop.enqueue_many(charge, [{"order": shop.orders()[0]}] * 15)
    shop.enqueue(other)
    shop.work(concurrency=20)
    assert (runs, shop.receipts()) == (list(range(15)), [15])


@pytest.mark.parametrize(
    "annotation",
    [Locked[list[Order]], list[Locked[Order]], Locked[Order] | None, Locked[Order | None]],
)
def test_locked_goes_anywhere_in_the_annotation(app, annotation):
    @app.jobs.task
    def charge(order: annotation):
        return app.sql("SELECT id FROM orders FOR UPDATE SKIP LOCKED")

    with app.Session.begin() as session:
        session.add_all([order := Order(), Order()])
        job = session.enqueue(charge, [order] if "list" in str(annotation) else order)
    app.work()
    assert app.get(job.id).result == [2]


def test_locked_takes_only_rows(app):
    @app.jobs.task
    def charge(order_id: Locked[int]): ...

    with pytest.raises(DefinitionError, match="takes a mapped class"):
        app.enqueue(charge, 1)


def test_a_row_argument_can_be_copied_and_pickled(app):
    @app.jobs.task
    def keep(order: Order):
        return [
            type(vars(each)).__name__
            for each in (copy.deepcopy(order), pickle.loads(pickle.dumps(order)))
        ]

    with app.Session.begin() as session:
        session.add(order := Order())
        job = session.enqueue(keep, order)
    app.work()
    assert app.get(job.id).result == ["dict", "dict"]
