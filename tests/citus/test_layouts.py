"""Which layouts are taken, and which are refused."""

import subprocess
import sys

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from sqla_queue import Context, SchemaError, claim, complete
from sqla_queue.testing.postgres.citus import PROGRAMS_VARIABLE
from tests.support.app import Email, Job, Order
from tests.support.tenants import Tenants
from tests.support.waiting import wait_until

BOTH_LAYOUTS = "on the coordinator, beside your distributed tables.*a distributed schema"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("create_distributed_table('jobs', 'id')", "jobs is distributed by a column"),
        ("create_reference_table('jobs')", "jobs is a reference table"),
    ],
)
def test_a_job_table_across_nodes_is_refused_at_the_start(app, change, problem):
    app.jobs.task(name="noop")(lambda: None)
    app.sql("DROP INDEX jobs_unique")  # or Citus itself would refuse
    app.sql(f"SELECT {change}")
    with pytest.raises(SchemaError, match=f"{problem}.*{BOTH_LAYOUTS}"):
        app.work()
    with app.Session() as session, pytest.raises(SchemaError, match=BOTH_LAYOUTS):
        claim(session, Job)


def test_queued_rows_that_are_distributed_by_a_column_are_refused(app):
    app.emails.handler(lambda email: None)
    app.sql("SELECT create_distributed_table('emails', 'id')")
    with pytest.raises(SchemaError, match=BOTH_LAYOUTS):
        app.emails.worker(burst=True).run()


def test_a_claim_whose_condition_reads_a_distributed_table_names_the_fix(app):
    with app.Session() as session, pytest.raises(DBAPIError, match="Select the keys first"):
        claim(session, Email, where=Email.order.has())


def test_a_job_table_may_have_a_foreign_key_to_a_reference_table(app):
    """Citus then takes the table under its own management, and plans its statements."""
    app.sql("CREATE TABLE tenants (id int PRIMARY KEY)")
    app.sql("SELECT create_reference_table('tenants')")
    app.sql("ALTER TABLE jobs ADD FOREIGN KEY (tenant_id) REFERENCES tenants")

    @app.jobs.task
    def ship(order: Order):
        order.receipts += 1

    with app.Session.begin() as session:
        session.add(order := Order())
        session.enqueue_many(ship.using(serial="a"), [{"order": order}] * 3)
    app.work()
    assert (app.counts(), app.sql("SELECT receipts FROM orders")) == ({"done": 3}, [3])

    with app.Session.begin() as session:
        session.enqueue_many(ship.using(serial="b"), [{"order": session.get(Order, 1)}] * 2)
    for _ in range(2):
        with app.Session.begin() as session:
            [job] = claim(session, Job, limit=2)
            complete(session, [job])
    assert app.counts() == {"done": 5}


def test_a_schema_is_distributed_under_a_running_worker(tenants):
    @tenants.jobs.task(backoff=0)
    def noop(ctx: Context): ...

    Tenants.create(tenants, "initech")
    tenants.names.append("initech")
    with tenants.jobs.worker():
        tenants.enqueue_many("initech", noop, [{}] * 20)
        wait_until(lambda: tenants.counts("initech") == {"done": 20})
        wait_until(lambda: _succeeds(tenants, "SELECT citus_schema_distribute('initech')"))
        tenants.enqueue_many("initech", noop, [{}] * 20)
        wait_until(lambda: tenants.counts("initech") == {"done": 40})


def _succeeds(tenants, statement):
    """It locks the tables one by one, and so may lose a deadlock to a worker."""
    try:
        return tenants.sql(statement)
    except Exception as error:
        if "deadlock" not in str(error):
            raise


def test_the_applications_settings_outlast_a_claim_on_the_node_too(tenants):
    on_node = text("SELECT current_setting('enable_seqscan') FROM acme.emails")
    here = text("SELECT current_setting('enable_sort'), current_setting(:name)")
    with tenants.session("acme") as session:
        session.enqueue(Email())
        assert claim(session, Email)
        assert session.scalars(on_node).all() == ["on"]
        assert session.execute(here, {"name": "citus.propagate_set_commands"}).one() == (
            "on",
            "none",
        )


@pytest.mark.parametrize("folder", ["", "/nowhere"])
def test_the_run_says_what_it_needs(monkeypatch, folder):
    monkeypatch.setenv(PROGRAMS_VARIABLE, folder)
    run = subprocess.run([sys.executable, "-m", "tests.citus"], capture_output=True, text=True)
    assert run.returncode == 1
    assert "programs that have the Citus extension" in run.stderr
    assert "Traceback" not in run.stderr
