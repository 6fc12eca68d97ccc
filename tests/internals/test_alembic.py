"""The private names of Alembic still mean what `internals/alembic.py` takes them to."""

from alembic.autogenerate.api import AutogenContext
from alembic.migration import MigrationContext

from sqla_queue.internals.alembic import add_name_filter, is_in_external_transaction


def context_on(connection):
    return AutogenContext(MigrationContext.configure(connection), autogenerate=False)


def test_an_added_name_filter_is_asked(app):
    with app.engine.connect() as connection:
        context = context_on(connection)
        add_name_filter(context, lambda name, *_: name != "hidden")
        assert [context.run_name_filters(n, "table", {}) for n in ("shown", "hidden")] == [
            True,
            False,
        ]


def test_a_transaction_of_the_callers_is_noticed(app):
    with app.engine.connect() as idle, app.engine.begin() as busy:
        assert [is_in_external_transaction(context_on(each)) for each in (idle, busy)] == [
            False,
            True,
        ]
