"""Telling a worker that has died from one that is late."""

from sqla_queue.jobs import presence
from sqla_queue.schema.columns import columns_of
from tests.support.waiting import wait_until

REPORT = presence.Report(queues=[], tasks=[], concurrency=1, lease=30, running=1, jobs_ended=0)


def test_a_worker_is_silent_once_it_is_late_and_its_own_connection_has_closed(app):
    def alive(seconds_ago):
        app.sql(f"UPDATE jobs_registry SET updated_at = now() - interval '{seconds_ago}s'")
        with app.Session() as session:
            return {worker.name for worker in app.jobs.workers(session) if worker.is_alive}

    with app.engine.connect() as connection:
        for name in ("direct", "pooled", "elsewhere"):
            c = columns_of(app.jobs.model)
            presence.report(connection, c, name, REPORT, is_direct=name != "pooled")
        connection.commit()
        moved = """jsonb_set(data, '{backend,0}', '"another server"')"""
        app.sql(f"UPDATE jobs_registry SET data = {moved} WHERE name = 'elsewhere'")
        assert alive(5) == {"direct", "pooled", "elsewhere"}
        connection.invalidate()
    wait_until(lambda: alive(5) == {"pooled", "elsewhere"})
    assert alive(-60) == {"direct", "pooled", "elsewhere"}  # it may be about to reconnect
