from sqla_queue.maintenance import server_stats
from sqla_queue.schema import columns_of
from tests.support.roles import as_plain_role
from tests.support.waiting import wait_until


def test_dead_tuples_are_counted_afresh_within_one_transaction(app):
    with app.engine.connect() as connection:
        assert server_stats.tuples(connection, columns_of(app.jobs.model)).dead == 0
        app.sql("INSERT INTO jobs (task) SELECT 'a' FROM generate_series(1, 30)")
        app.sql("DELETE FROM jobs WHERE id <= 20")
        app.engine.dispose()  # a backend reports when it ends
        wait_until(lambda: server_stats.tuples(connection, columns_of(app.jobs.model)).dead == 20)
        assert server_stats.tuples(connection, columns_of(app.jobs.model)).live == 10


def test_wal_position_moves_with_writes(app):
    with app.engine.connect() as connection:
        before = server_stats.wal(connection)
        app.sql("INSERT INTO jobs (task) SELECT 'a' FROM generate_series(1, 1000)")
        assert server_stats.wal(connection).position > before.position + 100_000
    assert before.size > 0


def test_plain_role_counts_others_connections_but_cannot_see_the_wal_size(app):
    with as_plain_role(app) as plain, plain.engine.connect() as connection:
        with app.engine.connect(), app.engine.connect():
            assert server_stats.connections(connection).used >= 3
        assert server_stats.wal(connection).size is None
