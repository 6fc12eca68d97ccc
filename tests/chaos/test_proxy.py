import select

import psycopg
import pytest

from sqla_queue.testing.postgres.scratch import connection_options
from tests.chaos.proxy import CLAIM, COMMIT, Proxy


@pytest.fixture
def proxy(app):
    with Proxy(app.url) as proxy:
        yield proxy


def connect(proxy, **options):
    return psycopg.connect(**connection_options(proxy.url), **options)


def test_a_cut_ends_old_connections_and_a_refusal_new_ones(proxy):
    connection = connect(proxy)
    assert proxy.cut() == 1
    with pytest.raises(psycopg.OperationalError):
        connection.execute("SELECT 1")
    proxy.refuse()
    with pytest.raises(psycopg.OperationalError):
        connect(proxy)
    proxy.restore()
    with connect(proxy) as connection:
        assert connection.execute("SELECT 1").fetchone() == (1,)


def test_a_stalled_connection_stays_open_and_carries_nothing(app, proxy):
    connection = connect(proxy)
    proxy.stall()
    connection.pgconn.send_query(b"INSERT INTO effects (number) VALUES (1)")
    assert not select.select([connection], [], [], 0.2)[0]
    assert app.effects() == []
    connection.close()


def test_a_commit_takes_effect_though_its_reply_is_lost(app, proxy):
    lost = proxy.lose_reply(COMMIT, after="INSERT")
    connection = connect(proxy)
    connection.execute("SELECT 1")
    connection.commit()
    connection.execute("INSERT INTO effects (number) VALUES (1)")
    with pytest.raises(psycopg.OperationalError):
        connection.commit()
    assert lost.result(10) == "COMMIT"
    assert app.effects() == [1]


def test_a_reply_is_lost_only_to_the_client_named(proxy):
    lost = proxy.lose_reply("SELECT", client="second")
    with connect(proxy, application_name="the first") as connection:
        assert connection.execute("SELECT 1").fetchone() == (1,)
    connection = connect(proxy, application_name="the first")
    connection.execute("SET application_name = 'the second'")
    with pytest.raises(psycopg.OperationalError):
        connection.execute("SELECT 2")
    assert lost.result(10) == "SELECT 2"


def test_a_prepared_statement_is_recognised(app, proxy):
    connection = connect(proxy, autocommit=True, prepare_threshold=0)
    insert = "WITH picked AS MATERIALIZED (SELECT %s) INSERT INTO effects (number) TABLE picked"
    connection.execute(insert, [1])
    proxy.lose_reply(CLAIM)
    with pytest.raises(psycopg.OperationalError):
        connection.execute(insert, [2])
    assert app.effects() == [1, 2]
