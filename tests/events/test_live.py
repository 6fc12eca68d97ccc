import asyncio
import multiprocessing
import threading
from contextlib import ExitStack
from datetime import date

import pytest
from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from sqla_queue import (
    ArgumentError,
    Event,
    QueueError,
    QueueSession,
    TransactionError,
    listen,
    publish,
)
from sqla_queue.worker import coordinator
from tests.chaos.proxy import Proxy
from tests.support.app import Order
from tests.support.waiting import PATIENCE, wait_until

LISTENERS = """
FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'sqla_queue events'
"""


@pytest.fixture(params=["psycopg", "psycopg2", "async psycopg", "async asyncpg"])
def engine(request, url):
    kind, _, driver = request.param.rpartition(" ")
    create = create_async_engine if kind else create_engine
    return create(url.set(drivername=f"postgresql+{driver}"))


def emit(app, channel, *payloads):
    with app.Session.begin() as session:
        for payload in payloads:
            session.publish(channel, payload)


def connections(app):
    return app.sql(f"SELECT count(*) {LISTENERS}")[0]


def test_it_listens_from_the_start_of_the_block(app, engine):
    odd = 'Mixed "Case" 100% :x ☃'
    with listen(engine, "orders", odd) as events:
        emit(app, "orders", {"id": 1, "on": date(2030, 1, 2)})
        emit(app, "others", "not ours")
        emit(app, odd, "text", None)
        assert next(events) == Event("orders", {"id": 1, "on": "2030-01-02"})
        assert [next(events), next(events)] == [Event(odd, "text"), Event(odd, None)]
        assert events.get(timeout=0.01) is None
    wait_until(lambda: connections(app) == 0)


async def test_async_blocks_work_with_every_engine(app, async_app, engine):
    async with listen(engine, "orders") as events:
        assert await events.get(timeout=0.01) is None
        async with async_app.Session.begin() as session:
            session.publish("orders", 1)
            session.publish("orders", 2)
        async for event in events:
            assert event == Event("orders", 1)
            break
        assert await events.get(PATIENCE) == Event("orders", 2)


def test_equal_events_of_one_transaction_all_arrive(app):
    with listen(app.engine, "likes") as events:
        with app.Session.begin() as session:
            for _ in range(3):
                session.publish("likes", {"post": 7})
                session.publish("likes", {"post": 7})
                session.flush()
            session.publish("likes", "end")
        assert list(iter(lambda: events.get(PATIENCE).payload, "end")) == [{"post": 7}] * 6

    with app.Session() as session:
        for _ in range(2):
            session.publish("likes", "x" * 7_997)
        with pytest.raises(ArgumentError, match="is repeated in this transaction"):
            session.flush()


def test_a_lost_connection_is_made_again_and_reported_once_it_listens(app, engine):
    with listen(engine, "a", "b") as events:
        app.sql(f"SELECT pg_terminate_backend(pid) {LISTENERS}")
        assert next(events) == Event("a", None, missed=True)
        emit(app, "a", "after")
        assert [next(events), next(events)] == [Event("b", None, True), Event("a", "after")]


def test_subscribers_share_one_connection_and_come_and_go(app, engine):
    with ExitStack() as stack:
        first, second = (stack.enter_context(listen(engine, "a")) for _ in range(2))
        with listen(engine, "a", "b") as third:
            assert connections(app) == 1
            emit(app, "b", 1)
            assert next(third).payload == 1
        with listen(engine, "b") as fourth:
            emit(app, "a", 2)
            emit(app, "b", 3)
            assert [next(each).payload for each in (first, second, fourth)] == [2, 2, 3]


def test_only_what_commits_is_sent_and_in_order(app):
    with listen(app.engine, "orders") as events, Session(app.engine) as session:
        publish(session, "orders", "rolled back")
        session.flush()
        session.rollback()
        publish(session, "orders", 0)
        savepoint = session.begin_nested()
        publish(session, "orders", "undone")
        savepoint.rollback()
        for number in range(1, 300):
            publish(session, "orders", number)
        session.flush()
        assert events.get(timeout=0.05) is None
        session.commit()
        assert [next(events).payload for _ in range(300)] == list(range(300))


@pytest.mark.parametrize("payload", ["plain text", "", "{broken", "[" * 7000, "1e999"])
def test_other_senders_text_arrives_as_it_is(app, payload):
    with listen(app.engine, "orders") as events:
        app.sql("SELECT pg_notify('orders', :payload)", payload=payload)
        assert next(events) == Event("orders", payload)


def test_a_consumer_that_stops_reading_holds_back_nobody_and_is_told(app):
    with (
        listen(app.engine, "orders", buffer_size=50_000) as stalled,
        listen(app.engine, "orders") as reading,
    ):
        for number in range(100):
            emit(app, "orders", [number, "x" * 7000])
            assert next(reading).payload[0] == number
        *kept, gap = iter(lambda: stalled.get(timeout=0.1), None)
    assert gap == Event("orders", None, missed=True)
    assert 0 < len(kept) <= 7
    assert [event.payload[0] for event in kept] == list(range(100 - len(kept), 100))


def test_close_ends_a_loop_in_another_thread(app):
    seen = []
    with listen(app.engine, "orders") as events:
        consumer = threading.Thread(target=lambda: seen.extend(events))
        consumer.start()
        emit(app, "orders", 1)
        wait_until(lambda: seen)
        events.close()
        consumer.join()
    assert seen == [Event("orders", 1)]
    with pytest.raises(QueueError, match="closed"):
        events.get()


@pytest.mark.parametrize("has_entered", [False, True])
async def test_a_cancelled_consumer_leaves_no_connection(app, has_entered):
    entered = asyncio.Event()

    async def consume():
        async with listen(app.engine, "orders") as events:
            entered.set()
            await events.get()

    task = asyncio.create_task(consume())
    await (entered.wait() if has_entered else asyncio.sleep(0))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    wait_until(lambda: all(each.name != "sqla_queue events" for each in threading.enumerate()))
    wait_until(lambda: connections(app) == 0)


def test_a_database_that_cannot_be_reached_fails_the_block(url):
    engine = create_engine(url.set(drivername="postgresql+psycopg", database="absent"))
    for _ in range(2):
        with pytest.raises(OperationalError, match="absent"), listen(engine, "orders"):
            pass


@pytest.mark.parametrize(
    ("channel", "payload", "message"),
    [
        ("orders", "x" * 7998, "8,000 bytes.*durable topic"),
        ("orders", "é" * 3999, "8,000 bytes"),
        ("x" * 64, 1, "64 bytes"),
        ("é" * 32, 1, "64 bytes"),
        ("", 1, "printable"),
        ("a\0", 1, "printable"),
        (None, 1, "printable"),
        ("orders", float("nan"), "nan"),
        ("orders", Order(), "JSON"),
    ],
    ids=lambda value: f"{value!r:.12}" if isinstance(value, str) else "",
)
def test_what_notify_would_refuse_is_refused_at_the_call(app, channel, payload, message):
    longest = "é" * 31 + "x"
    with listen(app.engine, longest) as events:
        with app.Session.begin() as session:
            session.add(Order())
            with pytest.raises(ArgumentError, match=message):
                session.publish(channel, payload)
            session.publish(longest, "x" * 7997)
        assert next(events) == Event(longest, "x" * 7997)
    assert app.sql("SELECT count(*) FROM orders") == [1]


def test_bad_arguments_to_listen_are_refused(app):
    with pytest.raises(ArgumentError, match="64 bytes"):
        listen(app.engine, "x" * 64)
    with pytest.raises(ArgumentError, match="Name a channel"):
        listen(app.engine)
    with pytest.raises(ArgumentError, match="create_engine") as raised:
        listen("postgresql://me:secret@localhost/shop", "orders")
    assert "secret" not in str(raised.value)


def test_a_two_phase_session_is_refused_at_the_call(app):
    with QueueSession(app.engine, twophase=True) as session, session.begin():
        session.add(Order())
        with pytest.raises(TransactionError, match="durable topic"):
            session.publish("orders", 1)
    assert app.sql("SELECT count(*) FROM orders") == [1]


def test_a_session_with_several_binds_is_told_which(app):
    with listen(app.engine, "orders") as events, QueueSession(binds={Order: app.engine}) as session:
        with pytest.raises(ArgumentError, match="mapper="):
            session.publish("orders", 1)
        with pytest.raises(ArgumentError, match="mapped class"):
            session.publish("orders", 1, mapper="Order")
        session.publish("orders", 2, mapper=Order)
        session.commit()
        assert next(events).payload == 2


def test_it_outlasts_an_outage_and_reports_one_gap(app, caplog):
    with Proxy(app.url) as proxy, listen(engine := create_engine(proxy.url), "orders") as events:
        proxy.refuse()
        wait_until(lambda: caplog.records)
        with pytest.raises(OperationalError), listen(engine, "newcomer"):
            pass
        emit(app, "orders", "lost")
        assert events.get(timeout=0.2) is None
        proxy.restore()
        assert next(events).missed
        emit(app, "orders", "found")
        assert next(events) == Event("orders", "found")


@pytest.mark.slow
def test_a_half_open_connection_is_noticed(app):
    with Proxy(app.url) as proxy, listen(create_engine(proxy.url), "orders") as events:
        proxy.stall()
        assert events.get(PATIENCE) == Event("orders", None, missed=True)
        emit(app, "orders", "found")
        assert next(events) == Event("orders", "found")


def test_the_server_does_not_keep_events_for_a_listener_that_is_cut_off(app, monkeypatch):
    monkeypatch.setattr(coordinator, "_DEAF_AFTER", 0)
    app.jobs.task(name="any")(lambda: None)
    with Proxy(app.url) as proxy, listen(create_engine(proxy.url), "a"):
        [deaf] = app.sql(f"SELECT pid {LISTENERS}")
        proxy.stall()
        app.work()

        wait_until(lambda: deaf not in app.sql(f"SELECT pid {LISTENERS}"))
        proxy.cut()


def test_a_forked_child_listens_on_a_connection_of_its_own(app):
    def child():
        app.engine.dispose(close=False)
        with listen(app.engine, "orders") as events:
            emit(app, "orders", "child")
            assert events.get(PATIENCE) == Event("orders", "child")

    with listen(app.engine, "orders") as events:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert (process.exitcode, next(events)) == (0, Event("orders", "child"))
