from sqlalchemy import create_engine

from sqla_queue.internals.savepoints import make_innermost


def test_a_savepoint_can_end_before_a_later_one():
    engine = create_engine("sqlite://")
    with engine.connect() as connection:
        first, _, last = (connection.begin_nested() for _ in range(3))
        make_innermost(connection, "sa_savepoint_1")
        assert connection.get_nested_transaction() is first
        first.commit()
        assert connection.get_nested_transaction() is last
    engine.dispose()
