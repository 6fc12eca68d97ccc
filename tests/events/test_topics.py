import threading
import uuid
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

import pytest
from sqlalchemy import String, text
from sqlalchemy.exc import DataError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from sqla_queue import (
    ArgumentError,
    AsyncContext,
    Context,
    DefinitionError,
    JobMixin,
    JobQueue,
    Limit,
    publish,
)
from tests.support.app import App, Effect, Job, Order
from tests.support.waiting import wait_until


@dataclass
class OrderPaid:
    order_id: int
    total: Decimal = Decimal("9.90")


@pytest.fixture
def paid(app):
    return app.jobs.topic("order.paid", OrderPaid)


@pytest.fixture
def other(app):
    """Another service on the same database, with none of the first one's code."""
    other = App(app.url)
    yield other
    other.engine.dispose()


def subscribe(topic, group, **options):
    seen = []
    topic.subscriber(group=group, **options)(lambda event: seen.append(event.order_id))
    return seen


def emit(app, topic, *order_ids, **options):
    with app.Session.begin() as session:
        for order_id in order_ids:
            session.publish(topic, OrderPaid(order_id), **options)


def groups(app):
    with app.Session() as session:
        return {each.group: each for each in app.jobs.groups(session)}


def test_every_group_gets_every_committed_event_typed(app, paid):
    mail, ledger = subscribe(paid, "mail"), []

    @paid.subscriber(group="ledger")
    def book(ctx: Context, event: OrderPaid):
        ledger.append(event)
        ctx.session.add(Effect(number=event.order_id))

    emit(app, paid, 1, 2)
    with app.Session() as session:
        session.publish(paid, OrderPaid(3))
        session.flush()
        session.rollback()
    with app.Session.begin() as session:
        savepoint = session.begin_nested()
        session.publish(paid, OrderPaid(4))
        savepoint.rollback()
    app.work(concurrency=1)

    assert mail == app.effects() == [1, 2]
    assert ledger == [OrderPaid(1), OrderPaid(2)]


def test_topics_are_separate(app, paid):
    refunded = app.jobs.topic("order.refunded", OrderPaid)
    payments, refunds = subscribe(paid, "mail"), subscribe(refunded, "mail")
    with app.Session.begin() as session:
        session.publish(paid, OrderPaid(1))
        session.publish(refunded, OrderPaid(2))
    app.work()
    assert (payments, refunds) == ([1], [2])


def test_a_publisher_needs_no_subscribers_code_and_a_group_that_is_down_catches_up(
    app, paid, other
):
    seen = subscribe(other.jobs.topic("order.paid", OrderPaid), "mail", queue="mail", priority=3)
    other.work()
    emit(app, paid, 1, 2, 3)

    mail = groups(app)["mail"]
    assert (mail.is_registered, mail.backlog, mail.queue) == (True, 3, "mail")
    assert mail.lag > 0
    assert app.sql("SELECT DISTINCT priority FROM jobs") == [3]
    other.work(queues=["mail"])
    assert sorted(seen) == [1, 2, 3]
    assert (groups(app)["mail"].backlog, groups(app)["mail"].lag) == (0, 0)


def test_a_large_table_is_sampled_without_losing_sight_of_a_small_group(app, paid, monkeypatch):
    monkeypatch.setattr("sqla_queue.events.backlogs.EXACT_UP_TO", 1_000)
    monkeypatch.setattr("sqla_queue.events.backlogs._MOST_PER_STATUS", 100)
    monkeypatch.setattr("sqla_queue.queries.sampling.SAMPLED_BLOCKS", 20)
    refunded = app.jobs.topic("order.refunded", OrderPaid)
    subscribe(paid, "large")
    subscribe(refunded, "small")
    emit(app, refunded, 1, 2, 3)
    app.sql("UPDATE jobs SET status = 'dead' WHERE id = 1")
    app.sql("UPDATE jobs SET enqueued_at = now() - interval '1 hour' WHERE id = 2")
    assert not groups(app)["small"].is_estimate
    emit(app, paid, *range(6_000))

    large, small = groups(app).values()
    assert (large.is_estimate, large.backlog) == (True, pytest.approx(6_000, rel=0.15))
    assert (small.backlog, small.dead, small.lag) == (2, 1, pytest.approx(3600, abs=600))


def test_a_declared_group_gets_each_event_once_before_and_after_its_first_worker(app, paid):
    seen = subscribe(paid, "mail")
    emit(app, paid, 1)
    assert not groups(app)["mail"].is_registered
    app.work()
    emit(app, paid, 2)
    app.work()
    assert seen == [1, 2]


def test_an_event_that_commits_after_a_later_one_is_not_missed(app, paid):
    seen = subscribe(paid, "mail")
    with app.jobs.worker(), app.Session() as slow:
        slow.publish(paid, OrderPaid(1))
        slow.flush()
        emit(app, paid, 2)
        wait_until(lambda: seen == [2])
        slow.commit()
        wait_until(lambda: seen == [2, 1])


def test_first_publishers_do_not_wait_for_each_other(app, paid):
    subscribe(paid, "mail")
    with app.Session() as first, app.Session() as second:
        for session in (first, second):
            session.execute(text("SET LOCAL lock_timeout = '1s'"))
            session.publish(paid, OrderPaid(1), key=1)
            session.flush()
        first.commit()
        second.commit()
    assert groups(app)["mail"].backlog == 2


def test_one_groups_failure_retries_and_dies_without_the_others(app, paid):
    mail = subscribe(paid, "mail")

    @paid.subscriber(group="ledger", max_attempts=2, backoff=0)
    def book(event):
        raise RuntimeError("closed")

    emit(app, paid, 1)
    app.work()
    assert mail == [1]
    assert app.sql("SELECT attempts FROM jobs WHERE status = 'dead'") == [2]
    assert (groups(app)["ledger"].dead, groups(app)["ledger"].backlog) == (1, 0)


def test_events_of_one_key_keep_their_order_through_retries(app):
    topic = app.jobs.topic("moved", OrderPaid, key=lambda event: event.order_id % 3)
    seen = defaultdict(list)
    for group in ("a", "b"):

        @topic.subscriber(group=group, backoff=0)
        def record(ctx, event):
            if event.order_id % 4 == 0 and ctx.attempt == 1:
                raise RuntimeError("once")
            seen[ctx.task, ctx.headers["event_key"]].append(event.order_id)

    emit(app, topic, *range(15))
    app.work(concurrency=10)
    assert seen == {
        (f"moved:{group}", str(key)): list(range(key, 15, 3)) for group in "ab" for key in range(3)
    }


def test_a_group_may_waive_order(app, paid):
    together = threading.Barrier(2, timeout=30)
    paid.subscriber(group="stats", ordered=False, max_attempts=1)(lambda event: together.wait())
    emit(app, paid, 1, 2, key="same")
    app.work(concurrency=2)
    assert app.counts() == {"done": 2}


def test_a_removed_group_stays_away_until_a_worker_with_its_code_starts(app, paid, other, caplog):
    mail, ledger = subscribe(paid, "mail"), subscribe(paid, "ledger")
    app.work()
    emit(app, paid, 1, 2, key="k")
    with other.Session.begin() as session:
        assert other.jobs.remove_group(session, "order.paid", "mail") == 2
    emit(app, paid, 3, key="k")
    assert {name: each.backlog for name, each in groups(app).items()} == {"ledger": 3}

    app.work()
    assert "was removed" in caplog.text
    emit(app, paid, 4)
    app.work()
    assert (mail, ledger) == ([4], [1, 2, 3, 4])


def test_jobs_that_commit_after_their_groups_removal_are_shown_and_tidied(app, paid, other):
    subscribe(paid, "mail")
    subscribe(paid, "ledger")
    with app.Session.begin() as publisher:
        publisher.publish(paid, OrderPaid(1))
        for order_id in (2, 3):
            publisher.publish(paid, OrderPaid(order_id), key="k")
        publisher.flush()
        with app.Session.begin() as session:
            assert app.jobs.remove_group(session, "order.paid", "mail") == 0

    mail = groups(other)["mail"]
    assert (mail.is_removed, mail.backlog) == (True, 3)
    other.jobs.task(name="unrelated")(lambda: None)
    with other.jobs.worker():
        wait_until(lambda: "mail" not in groups(other))
    assert app.counts()["cancelled"] == 3
    assert groups(app)["ledger"].backlog == 3


def test_a_group_that_never_had_a_worker_can_be_removed(app, paid):
    subscribe(paid, "mail")
    with app.Session.begin() as session:
        session.publish(paid, OrderPaid(1))
        assert app.jobs.remove_group(session, "order.paid", "mail") == 1
        session.publish(paid, OrderPaid(2))
        with pytest.raises(ArgumentError, match="has no group 'mial'"):
            app.jobs.remove_group(session, "order.paid", "mial")
    assert app.counts() == {"cancelled": 1}


def test_a_subscriber_may_take_batches_or_its_own_view_of_the_event(app, paid):
    batches, views = [], []

    @dataclass
    class Total:
        total: Decimal

    @paid.subscriber(group="index", size=10)
    def index(events):
        batches.append(events)

    @paid.subscriber(group="sum", limit=Limit(running=1))
    def add(event: Total):
        views.append(event)

    emit(app, paid, 1, 2, 3)
    app.work()
    assert batches == [[OrderPaid(1), OrderPaid(2), OrderPaid(3)]]
    assert views == [Total(Decimal("9.90"))] * 3


def test_a_mapped_instance_is_an_event_too(app):
    created = app.jobs.topic("order.created", Order)

    @created.subscriber(group="mail")
    def send(order):
        order.receipts += 1

    with Session(app.engine) as session, session.begin():
        with pytest.raises(ArgumentError, match="not in this session"):
            publish(session, created, Order())
        session.add(order := Order())
        publish(session, created, order)
    app.work()
    assert app.sql("SELECT receipts FROM orders") == [1]


async def test_async_publishers_and_subscribers(app, async_app):
    topic = async_app.jobs.topic("order.paid", OrderPaid)

    @topic.subscriber(group="ledger")
    async def book(ctx: AsyncContext, event: OrderPaid):
        ctx.session.add(Effect(number=event.order_id))

    async with async_app.Session.begin() as session:
        session.publish(topic, OrderPaid(1), key=1)
        session.publish(topic, OrderPaid(2))
    async with async_app.jobs.worker(burst=True):
        pass
    assert app.effects() == [1, 2]


def test_awkward_text_arrives_unchanged(app):
    awkward = 'it\'s "50%" :x \\ {a,NULL} None ☃'
    topic, seen = app.jobs.topic(awkward, str), []
    topic.subscriber(group=awkward.replace(":", ""))(lambda event: seen.append(event))
    for _ in range(2):
        with app.Session.begin() as session:
            session.publish(topic, awkward, key=awkward)
        app.work()
    assert seen == [awkward] * 2


def test_many_events_in_one_transaction(app, paid):
    subscribe(paid, "mail")
    emit(app, paid, *range(5_001))
    stored = app.sql("SELECT (payload #>> '{item,order_id}')::int FROM jobs ORDER BY id")
    assert stored == list(range(5_001))


def test_hooks_and_own_columns_reach_each_job(app):
    jobs = JobQueue(Job, app.engine, fair_by=Job.tenant_id)
    jobs.on_enqueue(lambda task, queue, headers: headers.update(trace=task))
    topic, seen = jobs.topic("order.paid", OrderPaid), []
    topic.subscriber(group="mail")(lambda ctx, event: seen.append(ctx.headers))
    emit(app, topic, 1, columns={"tenant_id": 7})
    jobs.worker(burst=True).run()
    assert seen == [{"trace": "order.paid"}]
    assert app.sql("SELECT tenant_id FROM jobs_history") == [7]


def test_required_columns_are_asked_for_and_computed_defaults_differ(app):
    class Base(DeclarativeBase):
        pass

    class Strict(JobMixin, Base):
        __tablename__ = "strict"
        tenant: Mapped[str]
        public_id: Mapped[uuid.UUID] = mapped_column(default=uuid.uuid4, unique=True)

    Base.metadata.create_all(app.engine)
    topic = JobQueue(Strict, app.engine).topic("order.paid", OrderPaid)
    subscribe(topic, "a"), subscribe(topic, "b")
    with pytest.raises(ArgumentError, match=r"publish\(\.\.\., columns=\{'tenant'"):
        emit(app, topic, 1)
    emit(app, topic, 1, 2, columns={"tenant": "x"})
    assert app.sql("SELECT count(DISTINCT public_id) FROM strict") == [4]


def test_text_that_is_too_long_for_its_column_is_not_cut(app):
    class Base(DeclarativeBase):
        pass

    class Regional(JobMixin, Base):
        __tablename__ = "regional"
        region: Mapped[str] = mapped_column(String(3))

    Base.metadata.create_all(app.engine)
    topic = JobQueue(Regional, app.engine).topic("order.paid", OrderPaid)
    subscribe(topic, "mail")
    emit(app, topic, 1, columns={"region": "usa"})
    with pytest.raises(DataError, match="too long"):
        emit(app, topic, 2, columns={"region": "europe"})
    assert app.sql("SELECT region FROM regional") == ["usa"]


@pytest.mark.parametrize(
    ("event", "options", "message"),
    [
        (OrderPaid("one"), {}, "Field 'order_id' of the event for topic 'order.paid'"),
        (OrderPaid(None), {}, "Field 'order_id'"),
        ("paid", {}, "The event for topic 'order.paid' does not fit"),
        (OrderPaid(1), {"key": None}, "session.flush"),
        (OrderPaid(1), {"serial": 1}, "Unknown publish option"),
    ],
)
def test_a_bad_event_is_refused_at_the_call(app, paid, event, options, message):
    subscribe(paid, "mail")
    with app.Session.begin() as session:
        with pytest.raises(ArgumentError, match=message):
            session.publish(paid, event, **options)
        session.publish(paid, OrderPaid(2))
    assert app.counts() == {"pending": 1}


def test_bad_definitions_are_refused(app, paid):
    subscribe(paid, "mail")
    with pytest.raises(DefinitionError, match="a group of its own"):
        subscribe(paid, "mail")
    with pytest.raises(DefinitionError, match="colon"):
        subscribe(paid, "a:b")
    with pytest.raises(DefinitionError, match="must take the event"):
        paid.subscriber(group="x")(lambda one, two: None)
    with pytest.raises(ArgumentError, match="Unknown subscriber option 'cron'"):
        subscribe(paid, "y", cron="* * * * *")
    with pytest.raises(DefinitionError, match="defined already"):
        app.jobs.topic("order.paid")
    with pytest.raises(DefinitionError, match="takes a function"):
        app.jobs.topic("other", key="order_id")
