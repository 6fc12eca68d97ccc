"""A `ShardedSession` puts each job on the shard of its rows, or says why it cannot."""

import pytest
from sqlalchemy import select
from sqlalchemy.ext.horizontal_shard import ShardedSession
from sqlalchemy.orm import sessionmaker

from sqla_queue import (
    DefinitionError,
    JobQueue,
    QueueSessionMixin,
    TransactionError,
    listen,
)
from sqla_queue.testing.postgres import scratch_database
from tests.support.app import App, Base, Email, Job, Order
from tests.support.waiting import PATIENCE

CHOOSERS = {
    "ordinary": lambda mapper, instance, clause=None: instance.id % 2,
    "with a fallback": lambda mapper, instance, clause=None: instance.id % 2 if instance else 0,
}


class Session(QueueSessionMixin, ShardedSession):
    pass


@pytest.fixture
def shards(app, server_url):
    with scratch_database(server_url) as url:
        other = App(url)
        Base.metadata.create_all(other.engine)
        yield app, other
        other.engine.dispose()


@pytest.fixture(params=CHOOSERS)
def maker(request, shards):
    return sessionmaker(
        class_=Session,
        shards={number: shard.engine for number, shard in enumerate(shards)},
        shard_chooser=CHOOSERS[request.param],
        identity_chooser=lambda mapper, key, **_: [key[0] % 2],
        execute_chooser=lambda _: [0, 1],
    )


def receipt(order: Order):
    order.receipts += 1


def compare(orders: list[Order]):
    pass


def test_jobs_and_queued_rows_go_with_their_rows(shards, maker):
    task, _ = (shard.jobs.task(receipt) for shard in shards)
    with maker.begin() as session:
        for number in (1, 2, 3):
            session.add(order := Order(id=number))
            session.enqueue(task, order)
        session.enqueue(Email(id=1))
    with maker.begin() as session:
        session.enqueue(task, session.scalars(select(Order).where(Order.id == 3)).one())
        with session.begin_nested() as savepoint:
            session.enqueue(task, session.get(Order, 2))
            session.flush()
            savepoint.rollback()
    for shard in shards:
        shard.work()

    assert [shard.counts() for shard in shards] == [{"done": 1}, {"done": 3}]
    assert shards[1].sql("SELECT receipts FROM orders ORDER BY id") == [1, 2]
    assert shards[1].sql("SELECT queue_status FROM emails") == ["pending"]


def test_the_workers_of_every_shard_are_woken(shards, maker):
    task = shards[0].jobs.task(receipt)
    first, second = (listen(shard.engine, "jobs_sqla_queue") for shard in shards)
    with first as even, second as odd:
        with maker.begin() as session:
            for number in (1, 2):
                session.add(order := Order(id=number))
                session.enqueue(task, order)

        assert even.get(PATIENCE)
        assert odd.get(PATIENCE)


def test_what_names_no_row_goes_to_the_transactions_only_shard(shards, maker):
    with listen(shards[1].engine, "orders") as events:
        with maker.begin() as session:
            session.enqueue(shards[0].jobs.task(name="note")(lambda: None))
            session.publish("orders", 1)
            session.add(Order(id=1))
        assert events.get(PATIENCE).payload == 1
    assert [shard.counts() for shard in shards] == [{}, {"pending": 1}]


@pytest.mark.parametrize(
    ("orders", "passed", "complaint"),
    [(0, 0, "used no shard"), (2, 0, "used several shards"), (2, 2, "are on several")],
)
def test_a_job_that_fits_no_one_shard_fails_its_transaction(
    shards, maker, orders, passed, complaint
):
    with maker() as session:
        session.add_all(rows := [Order(id=number) for number in range(orders)])
        session.enqueue(shards[0].jobs.task(compare), rows[:passed])
        with pytest.raises(TransactionError, match=complaint):
            session.commit()
    for shard in shards:
        assert (shard.counts(), shard.sql("SELECT id FROM orders")) == ({}, [])


@pytest.mark.parametrize("is_parent_saved", [False, True])
def test_a_job_cannot_wait_for_one_on_another_shard(shards, maker, is_parent_saved):
    """Both would get the id 1, so the child would wait for itself."""
    task = shards[0].jobs.task(receipt)
    with maker() as session:
        session.add_all([odd := Order(id=1), even := Order(id=2)])
        parent = session.enqueue(task, odd)
        if is_parent_saved:
            session.commit()
        session.enqueue(task.using(after=parent), even)

        with pytest.raises(TransactionError, match="on several shards"):
            session.commit()
    assert shards[0].counts() == {}


def test_a_job_without_rows_goes_with_the_job_that_it_waits_for(shards, maker):
    task, _ = (shard.jobs.task(receipt) for shard in shards)
    note = shards[1].jobs.task(name="note")(lambda: None)
    with maker.begin() as session:
        session.add_all([odd := Order(id=1), Order(id=2)])
        session.enqueue(note.using(after=session.enqueue(task, odd)))

    shards[1].work()

    assert [shard.counts() for shard in shards] == [{}, {"done": 2}]


def test_whatever_needs_one_server_is_refused(app, maker):
    task = app.jobs.task(name="note")(lambda: None)
    with pytest.raises(DefinitionError, match="worker for each shard"):
        JobQueue(Job, maker)
    with maker() as session:
        for use in (
            lambda: session.claim(Email),
            lambda: session.enqueue_many(task, [{}]),
            lambda: app.jobs.counts(session),
            lambda: app.jobs.get(session, 1),
        ):
            with pytest.raises(DefinitionError, match="shard's own engine"):
                use()
