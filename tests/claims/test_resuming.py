"""Behind an old snapshot, claims don't pass all the finished rows each time."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import event, text

from sqla_queue.claims import resuming
from tests.claims.test_plans import FILL
from tests.support.claiming import ids

FINISHED = 3_000


@pytest.fixture
def cluttered(kind, app, session, monkeypatch):
    """Rows of one due time, of which 40 are left. The whole index is read only when it must be."""
    for name, value in {"_SLOW": 0, "_GAUGE_EVERY": 0, "_MANY_BLOCKS": 20, "_SPACING": 1e9}.items():
        monkeypatch.setattr(resuming, name, value)
    app.sql(FILL[kind.c.table.name], count=FINISHED + 40)
    with app.engine.connect().execution_options(isolation_level="REPEATABLE READ") as old:
        old.execute(text("SELECT count(*) FROM orders"))
        app.sql(f"DELETE FROM {kind.c.table.name} WHERE id <= {FINISHED}")
        monkeypatch.setattr(resuming, "_LATE", timedelta(0))
        for _ in range(2):
            session.complete(session.claim(kind.model, limit=5))
            session.commit()
        yield


def entries_read(session, kind):
    index = f"'{kind.c.table.name}_{kind.c.prefix}claim'::regclass"
    return session.scalar(text(f"SELECT pg_stat_get_xact_tuples_returned({index})"))


@pytest.mark.parametrize("is_filtered", [False, True])
def test_claims_resume_where_the_lane_begins(kind, session, cluttered, is_filtered):
    before, where = entries_read(session, kind), kind.model.id > 0 if is_filtered else None
    claimed = session.claim(kind.model, limit=10, where=where)
    assert ids(claimed) == list(range(FINISHED + 11, FINISHED + 21))
    assert entries_read(session, kind) - before < 300


def test_rows_before_the_marks_are_claimed_before_a_claim_comes_back_empty(
    kind, app, session, cluttered
):
    early, urgent = (kind.add(**options)[0] for options in ({}, {"priority": 5}))
    app.sql(
        f"UPDATE {kind.c.table.name} SET {kind.c.run_at.name} = '2020-01-01' WHERE id = {early}"
    )
    claimed = []
    while rows := session.claim(kind.model, limit=10):
        claimed += ids(rows)
    assert sorted(claimed) == [*range(FINISHED + 11, FINISHED + 41), early, urgent]


def test_a_new_lane_is_found_in_time_however_long_the_backlog(
    kind, session, cluttered, monkeypatch
):
    [urgent] = kind.add(priority=5)
    monkeypatch.setattr(resuming, "time", SimpleNamespace(monotonic=lambda: 1e15))
    assert ids(session.claim(kind.model)) == [urgent]


def test_an_idle_claim_is_one_statement(kind, app, session):
    statements = []
    for _ in range(2):  # the first may record the period of history
        session.claim(kind.model)
        session.commit()
    event.listen(app.engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    assert session.claim(kind.model) == []
    assert len(statements) == 1
