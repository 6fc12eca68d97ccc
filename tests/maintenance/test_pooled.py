"""Maintenance and the doctor through the real PgBouncer, in transaction mode."""

from tests.faults import test_pgbouncer
from tests.support.app import App
from tests.support.maintaining import (
    INVALID_INDEXES,
    bloat,
    count,
    findings,
    finished,
    maintain,
    old_partition,
    size,
)
from tests.support.waiting import wait_until

pytestmark = test_pgbouncer.pytestmark
server, url, pooled_url = test_pgbouncer.server, test_pgbouncer.url, test_pgbouncer.pooled_url


def test_all_of_maintenance_works_and_leaves_nothing_on_the_backends(app, pooled_url):
    old_partition(app, days_ago=20)
    finished(app, days_ago=0)
    bloat(app)
    pooled = App(pooled_url)
    assert {"index_bloat", "missing_partition"} <= findings(pooled).keys()
    wait_until(lambda: not maintain(pooled.jobs).put_off)
    assert findings(pooled) == {}
    pooled.engine.dispose()
    assert (count(app, "jobs_history"), count(app, "jobs_history_default")) == (1, 0)
    assert size(app, "jobs_claim") < 100_000
    assert app.sql(INVALID_INDEXES) == test_pgbouncer.session_state(pooled_url) == []
