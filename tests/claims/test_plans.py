"""Claims stay index lookups whatever the statistics say."""

import pytest
from sqlalchemy import text, true

from sqla_queue import claim_statement

BURST = 20_000
FILL = {
    "jobs": "INSERT INTO jobs (task) SELECT 'noop' FROM generate_series(1, :count)",
    "emails": "INSERT INTO emails (region, status, queue_status, queue_run_at) "
    "SELECT 'eu', 'draft', 'pending', now() FROM generate_series(1, :count)",
}


def nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from nodes(child)


def most_rows_read(plan, table):
    return max(
        (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
        for node in nodes(plan)
        if node.get("Relation Name") == table
    )


@pytest.fixture(params=["never analysed", "analysed when empty", "analysed when all were running"])
def table(request, kind, app):
    name = kind.c.table.name
    app.sql(f"ALTER TABLE {name} SET (autovacuum_enabled = false)")
    if "running" in request.param:
        kind.add(50)
        with app.Session.begin() as session:
            session.claim(kind.model, limit=50, lease=600)
    if request.param != "never analysed":
        app.sql(f"ANALYZE {name}")
    return name


def test_the_bare_statement_reads_and_claims_only_its_limit_after_a_burst(kind, app, table):
    app.sql(FILL[table], count=BURST)
    with app.engine.connect() as connection:
        compiled = claim_statement(kind.model, limit=10).compile(connection)
        explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {compiled}"
        plan = connection.exec_driver_sql(explain, compiled.params).scalar()[0]["Plan"]
    assert plan["Actual Rows"] == 10
    assert most_rows_read(plan, table) <= 20


def test_plans_made_for_a_small_table_survive_a_burst(kind, app, table, session):
    def cycle(limit=10):
        claimed = session.claim(kind.model, limit=limit)
        session.heartbeat(claimed)
        session.release(claimed[:1], delay=600)
        session.complete(claimed[1:])
        return len(claimed)

    def rows_read():
        read = (
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = :t"
        )
        return session.scalar(text(read), {"t": table})

    for _ in range(12):  # enough for the driver to prepare, and the server to settle on a plan
        session.execute(text(FILL[table]), {"count": 2})
        assert cycle() == 2
    session.execute(text(FILL[table]), {"count": BURST})
    before = rows_read()
    assert cycle() == 10
    assert rows_read() - before < 200


@pytest.mark.parametrize("where", [None, true()], ids=["all rows", "where="])
def test_claim_reads_only_the_highest_of_thousands_of_priorities(kind, app, session, where):
    c = kind.c
    app.sql(FILL[c.table.name], count=4_000)
    app.sql(f"UPDATE {c.table.name} SET {c.priority.name} = id / 2 - 1000")
    read = f"SELECT pg_stat_get_xact_numscans('{c.table.name}_{c.prefix}claim'::regclass)"
    claimed = session.claim(kind.model, limit=5, where=where)
    assert [row.id for row in claimed] == [4000, 3998, 3999, 3996, 3997]
    assert session.scalar(text(read)) < 50


def test_claim_goes_on_to_lower_priorities_when_others_hold_the_highest(kind, app, session):
    c = kind.c
    app.sql(FILL[c.table.name], count=6)
    app.sql(
        f"UPDATE {c.table.name} SET {c.priority.name} = (ARRAY[32767, 5, 1, 0, -1, -32767])[id]"
    )
    with app.Session() as other:
        assert [row.id for row in other.claim(kind.model, limit=3)] == [1, 2, 3]
        assert [row.id for row in session.claim(kind.model, limit=2)] == [4, 5]
