"""LISTEN is used through whatever carries it, and given up where it would hear nothing."""

from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine

from sqla_queue import DefinitionError, listen
from sqla_queue.testing.postgres import scratch_database
from sqla_queue.worker import listener, pacing
from tests.faults.workload import LISTENERS
from tests.support import stand_ins
from tests.support.pgbouncer import needs_pgbouncer, pooled_server, start_pooler, through_pooler
from tests.support.waiting import PATIENCE, wait_until

SESSION, ONE_BACKEND, LAST_USED_FIRST = 6433, 6434, 6435

pytestmark = needs_pgbouncer


@pytest.fixture(scope="module")
def server():
    with pooled_server(4) as server:
        start_pooler(server, server.url, SESSION, 30, "session")
        start_pooler(server, server.url, ONE_BACKEND, 1)
        start_pooler(server, server.url, LAST_USED_FIRST, 4, round_robin=False)
        yield server


@pytest.fixture
def url(server):
    with scratch_database(server.url) as url:
        yield url


@pytest.fixture(params=["session mode", "made-up process ids", "pinning"])
def hearing_url(request, app):
    session = through_pooler(app.url, SESSION)
    if request.param == "session mode":
        yield session
    elif request.param == "pinning":
        with stand_ins.proxy(through_pooler(app.url), pins_to=session) as url:
            yield url
    else:
        with stand_ins.proxy(app.url) as url:
            yield url


@pytest.fixture
def no_polling(monkeypatch):
    for name in ("FIRST_POLL", "LAST_POLL"):
        monkeypatch.setattr(pacing, name, 600)
    monkeypatch.setattr(listener, "_POLL_EVERY", 600)


def test_events_arrive_and_come_again_after_a_lost_connection(app, make_queue, hearing_url, driver):
    with listen(make_queue(hearing_url, driver)._definition.binds.engine, "orders") as events:
        app.sql("NOTIFY orders, '1'")
        assert events.get(PATIENCE).payload == 1
        app.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = 'sqla_queue events'"
        )
        assert events.get(PATIENCE).missed
        app.sql("NOTIFY orders, '2'")
        assert events.get(PATIENCE).payload == 2


def test_worker_is_woken(app, tasks, make_queue, hearing_url, no_polling):
    with make_queue(hearing_url).worker():
        wait_until(lambda: app.sql(LISTENERS))
        app.enqueue(tasks.write, 1)
        wait_until(app.effects)


def test_listen_url_may_lead_to_a_session_pooler(app, tasks, make_queue, no_polling):
    jobs = make_queue(through_pooler(app.url))
    with jobs.worker(listen_url=through_pooler(app.url, SESSION)):
        wait_until(lambda: app.sql(LISTENERS))
        app.enqueue(tasks.write, 1)
        wait_until(app.effects)


@pytest.mark.parametrize(("port", "backends"), [(6432, 4), (ONE_BACKEND, 1), (LAST_USED_FIRST, 4)])
def test_transaction_pooler_is_found_out_and_keeps_no_listen(
    app, make_queue, driver, port, backends
):
    """With one backend, a client would hear every NOTIFY of its own."""
    url = through_pooler(app.url, port)
    engine = create_engine(url)

    def channels():
        with ExitStack() as stack:
            every = [stack.enter_context(engine.connect()) for _ in range(backends)]
            query = "SELECT pg_listening_channels()"
            return [row for each in every for row in each.exec_driver_sql(query)]

    channels()  # opens all the backends
    pooled = make_queue(url, driver)._definition.binds.engine
    with pytest.raises(DefinitionError, match="hears nothing"), listen(pooled, "orders"):
        pass
    assert channels() == []
    engine.dispose()


def test_worker_polls_behind_a_proxy_that_rejects_listen(app, tasks, make_queue, caplog):
    caplog.set_level("INFO")
    with stand_ins.proxy(app.url, rejects_listen=True) as url, make_queue(url).worker():
        wait_until(lambda: "this worker polls" in caplog.text)
        app.enqueue(tasks.write, 1)
        wait_until(app.effects)
