import pytest

from sqla_queue.connections import service_connection
from tests.support.maintaining import (
    INVALID_INDEXES,
    bloat,
    churn,
    findings,
    maintain,
    open_transaction,
    outside_transaction,
    size,
)
from tests.support.waiting import wait_until


@pytest.fixture
def bloated(app, monkeypatch):
    """Only the claim index, by a lower standard."""
    monkeypatch.setattr("sqla_queue.maintenance.bloat.SMALLEST_BLOAT", 2**18)
    app.sql("ALTER TABLE jobs SET (autovacuum_enabled = off, vacuum_truncate = on)")
    churn(app, 8_000)
    outside_transaction(app, "VACUUM ANALYZE jobs")
    app.jobs.task(name="quick")(lambda: None)
    assert size(app, "jobs_claim") > 2**18


def test_bloat_after_a_burst_is_reported_and_mended(app):
    bloat(app)
    wait_until(lambda: {"index_bloat", "table_bloat"} <= findings(app).keys())
    wait_until(lambda: not maintain(app.jobs).put_off)
    assert size(app, "jobs_claim") + size(app, "jobs") < 100_000
    assert app.sql(INVALID_INDEXES) == []
    assert findings(app) == {}


def test_worker_rebuilds_a_bloated_index_and_works_on(app, bloated):
    with app.jobs.worker():
        wait_until(lambda: size(app, "jobs_claim") < 2**16)
        job = app.enqueue(app.jobs.tasks["quick"])
        wait_until(lambda: app.get(job).status == "done")
    assert app.sql(INVALID_INDEXES) == []


def test_full_index_is_left_alone(app, bloated):
    churn(app, 8_000, keep="true")
    wait_until(lambda: app.sql("SELECT pg_stat_get_live_tuples('jobs'::regclass)") == [8_000])
    assert not any("Rebuilt" in line for line in maintain(app.jobs).done)


def test_rebuild_that_a_transaction_foils_is_tidied_up(app, bloated, monkeypatch):
    monkeypatch.setattr("sqla_queue.maintenance.live_table._SHORT_TRANSACTION", 3600)
    with open_transaction(app.engine):
        assert any("rebuild index jobs_claim" in line for line in maintain(app.jobs).put_off)
        assert app.sql(INVALID_INDEXES) == []
    # With a lock on the table too, it keeps the leftover from being dropped at once.
    with open_transaction(app.engine, "SELECT FROM jobs"):
        maintain(app.jobs)
    assert "jobs_claim_ccnew" in findings(app)["unfinished_index"].summary
    maintain(app.jobs)
    assert app.sql(INVALID_INDEXES) == []
    assert size(app, "jobs_claim") < 2**16


def test_stopping_worker_cancels_its_rebuild_and_leaves_no_invalid_index(app, bloated, monkeypatch):
    monkeypatch.setattr("sqla_queue.maintenance.live_table._SHORT_TRANSACTION", 3600)
    # As behind a pooler, where the statement runs without settings.
    monkeypatch.setitem(service_connection.SETTINGS, "lock_timeout", "0")
    with open_transaction(app.engine):
        with app.jobs.worker():
            wait_until(lambda: app.sql(INVALID_INDEXES))
        assert app.sql(INVALID_INDEXES) == []


def test_worker_analyzes_a_table_that_has_outgrown_its_statistics(app, monkeypatch):
    monkeypatch.setattr("sqla_queue.worker.maintenance._ANALYZE_EVERY", 0.05)
    app.sql("ALTER TABLE jobs SET (autovacuum_enabled = off)")
    app.sql("ANALYZE jobs")
    app.jobs.task(name="quick")(lambda: None)
    with app.jobs.worker():
        churn(app, 5_000, "'later', 'elsewhere'", keep="true")
        estimate = "SELECT reltuples FROM pg_class WHERE relname = 'jobs'"
        wait_until(lambda: app.sql(estimate) == [5_000])
