"""The queue on the coordinator: a transaction that also writes on a node is all or nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from sqlalchemy import create_engine, select, update
from sqlalchemy.exc import DBAPIError

from sqla_queue import Context, claim, complete
from sqla_queue.handling.failures import MOST_FREE_RETRIES
from sqla_queue.monitoring.doctor import diagnose
from sqla_queue.testing.postgres.scratch import connect
from sqla_queue.worker import consumer
from tests.citus.layouts import on
from tests.support.app import Effect, Email, Job, Order
from tests.support.waiting import wait_until

GATE = 7


@contextmanager
def setting(servers, **settings):
    def change(commands, is_made):
        for server in servers:
            for command in commands:
                on(server, f"ALTER SYSTEM {command}")
            on(server, "SELECT pg_reload_conf()")
            name, value = next(iter(settings.items()))
            wait_until(lambda s=server, n=name, v=value: (on(s, f"SHOW {n}") == [(v,)]) == is_made)

    change([f"SET {name} = '{value}'" for name, value in settings.items()], True)
    try:
        yield
    finally:
        change([f"RESET {name}" for name in settings], False)


@contextmanager
def coordinator_crashing_in_commit(cluster, app, table):
    """Yields a call that crashes the coordinator while a node commits a write to the table."""
    app.sql(
        "CREATE FUNCTION wait_at_gate() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$ BEGIN PERFORM pg_advisory_xact_lock({GATE}); RETURN NULL; END $$"
    )
    [schema] = app.sql("SELECT current_schema()")
    results = app.sql(
        f"SELECT success FROM run_command_on_shards('{table}', 'CREATE CONSTRAINT TRIGGER gate "
        "AFTER INSERT OR UPDATE ON %s INITIALLY DEFERRED FOR EACH ROW "
        f"EXECUTE FUNCTION {schema}.wait_at_gate()')"
    )
    assert all(results)
    waiting = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    committing = "SELECT 1 FROM pg_stat_activity WHERE backend_xid IS NOT NULL"
    with connect(cluster.nodes[0].url) as one, connect(cluster.nodes[1].url) as other:
        for gate in (one, other):
            gate.execute(f"SELECT pg_advisory_lock({GATE})")

        def crash():
            wait_until(lambda: any(on(node, waiting) for node in cluster.nodes))
            cluster.coordinator.stop("immediate")
            for gate in (one, other):
                gate.execute("SELECT pg_advisory_unlock_all()")
            wait_until(lambda: not any(on(node, committing) for node in cluster.nodes))
            cluster.coordinator.start()
            cluster.query("SELECT recover_prepared_transactions()")
            app.engine.dispose()

        yield crash


def enqueue_job(app, session, order):
    session.enqueue(app.jobs.tasks["ship"], order)


def enqueue_first(app, session, order):
    session.expunge(order)
    session.enqueue_many(app.jobs.tasks["ship"], [{"order": None}])
    session.add(order)


def add_job(app, session, order):
    session.add(Job(task="ship"))


def enqueue_row(app, session, order):
    session.enqueue(Email())


def add_row(app, session, order):
    session.add(Email(queue_status="pending"))


def set_status(app, session, order):
    session.add(email := Email(queue_status="done"))
    session.flush()
    email.queue_status = "pending"


@pytest.mark.parametrize(
    "enqueue", [enqueue_job, enqueue_first, add_job, enqueue_row, add_row, set_status]
)
def test_an_order_never_commits_without_its_job(cluster, app, enqueue):
    @app.jobs.task(name="ship")
    def ship(order: Order | None): ...

    def buy():
        with app.Session.begin() as session:
            session.add(order := Order())
            enqueue(app, session, order)

    with coordinator_crashing_in_commit(cluster, app, "orders") as crash, ThreadPoolExecutor() as t:
        buying = t.submit(buy)
        crash()
        with pytest.raises(DBAPIError):
            buying.result()
    assert [app.sql(f"TABLE {table}") for table in ("orders", "jobs", "emails")] == [[], [], []]
    buy()
    assert len(app.sql("TABLE orders")) == len(app.sql("TABLE jobs") + app.sql("TABLE emails")) == 1


@pytest.mark.parametrize("flushes", [False, True], ids=["shared commit", "own transaction"])
def test_a_handlers_write_is_never_doubled(cluster, app, flushes):
    @app.jobs.task(backoff=0)
    def write(ctx: Context):
        ctx.session.add(Effect(number=1))
        if flushes:
            ctx.session.flush()

    app.enqueue(write)
    with coordinator_crashing_in_commit(cluster, app, "effects") as crash, app.jobs.worker(lease=2):
        crash()
        wait_until(lambda: app.counts() == {"done": 1})
    assert app.effects() == [1]


def test_a_write_never_commits_without_the_claim_apis_completion(cluster, app):
    app.sql("INSERT INTO jobs (task) VALUES ('write')")
    with app.Session(expire_on_commit=False) as session:
        jobs = claim(session, Job)
        session.commit()

    def finish():
        with app.Session.begin() as session:
            complete(session, jobs)
            session.add(Effect(number=1))

    with (
        coordinator_crashing_in_commit(cluster, app, "effects") as crash,
        ThreadPoolExecutor() as t,
    ):
        t.submit(finish)
        crash()
    assert (app.effects(), app.counts()) == ([], {"processing": 1})


def test_jobs_see_what_committed_with_them_although_nodes_commit_slowly(cluster, app):
    seen = []

    @app.jobs.task
    def ship(order: Order):
        seen.append(order.receipts)

    @app.jobs.task
    def look(ctx: Context, order_id: int):
        seen.append(ctx.session.scalar(select(Order.receipts).where(Order.id == order_id)))

    @app.jobs.task
    def poll(ctx: Context):
        """Keeps the worker claiming, so that it needs no NOTIFY to find the others."""
        ctx.session.enqueue(poll)

    app.enqueue(poll)
    slow = setting(cluster.nodes, commit_delay="100000", commit_siblings="0")
    with slow, app.jobs.worker(), app.Session() as session:
        for _ in range(5):
            session.add(order := Order(receipts=1))
            session.enqueue(ship, order)
            session.commit()
            wait_until(lambda: len(seen) % 2)
            session.execute(update(Order).where(Order.id == order.id).values(receipts=2))
            session.enqueue(look, order.id)
            session.commit()
            wait_until(lambda: len(seen) % 2 == 0)
    assert seen == [1, 2] * 5


@pytest.fixture
def look(cluster, app):
    """A task, one of whose jobs has committed with a change that a crash has left hidden."""

    @app.jobs.task(max_attempts=1)
    def look(ctx: Context):
        return ctx.session.scalar(select(Order.receipts))

    def change():
        with suppress(DBAPIError), app.Session.begin() as session:
            session.execute(update(Order).where(Order.id == 1).values(receipts=2))
            session.enqueue(look)

    app.sql("INSERT INTO orders VALUES (1, '', 1)")
    # The coordinator waits for a standby after its own commit, and before it tells the nodes.
    coordinator = cluster.coordinator
    with setting([coordinator], synchronous_standby_names="nobody"), ThreadPoolExecutor() as thread:
        thread.submit(change)
        wait_until(
            lambda: on(coordinator, "SELECT 1 FROM pg_stat_activity WHERE wait_event='SyncRep'")
        )
        coordinator.stop("immediate")
        coordinator.start()
    app.engine.dispose()
    assert (app.counts(), app.sql("SELECT receipts FROM orders")) == ({"pending": 1}, [1])
    return look


def test_a_worker_recovers_a_hidden_commit_before_it_starts_its_job(app, look):
    def findings():
        with app.Session() as session:
            return {each.code for each in diagnose(session, app.jobs).findings}

    assert "unfinished_commit" in findings()
    with app.Session() as session:
        assert claim(session, Job) == []
    app.work()
    assert app.sql("SELECT result FROM jobs_history") == [2]
    assert "unfinished_commit" not in findings()


def test_a_worker_that_may_not_recover_it_waits(cluster, app, look, caplog):
    [schema] = app.sql("SELECT current_schema()")
    # The servers log in to each other with the superuser's password.
    cluster.query(f"CREATE ROLE {schema} LOGIN PASSWORD '{app.url.password}'")
    cluster.query(f"GRANT pg_read_all_data, pg_write_all_data TO {schema}")
    app.jobs.bind(engine := create_engine(app.url.set(username=schema)))
    with app.jobs.worker():
        wait_until(lambda: "until Citus has recovered a commit" in caplog.text)
        assert app.sql("SELECT attempts FROM jobs") == [0]
        cluster.query("SELECT recover_prepared_transactions()")
        assert wait_until(lambda: app.sql("SELECT result FROM jobs_history")) == [2]
    engine.dispose()


def test_no_job_starts_while_a_node_that_may_hide_a_commit_is_down(cluster, app, look, caplog):
    for node in cluster.nodes:
        node.stop("immediate")
    with app.jobs.worker():
        wait_until(lambda: "until Citus has recovered a commit" in caplog.text)
        assert app.sql("SELECT claimed_by FROM jobs") == [None]
        for node in cluster.nodes:
            node.start()
        assert wait_until(lambda: app.sql("SELECT result FROM jobs_history")) == [2]


def test_a_node_that_is_down_costs_a_job_no_attempt(cluster, app):
    runs = []

    @app.jobs.task(max_attempts=1)
    def look(ctx: Context):
        runs.append(ctx.attempt)
        ctx.session.scalar(select(Order.receipts))

    app.enqueue(look)
    cluster.query("SELECT recover_prepared_transactions()")
    for node in cluster.nodes:
        node.stop("fast")
    with app.jobs.worker():
        wait_until(lambda: len(runs) > MOST_FREE_RETRIES + 1 or "dead" in app.counts())
        for node in cluster.nodes:
            node.start()
        wait_until(lambda: app.counts().keys() & {"done", "dead"})
    assert app.counts() == {"done": 1}


def test_a_row_argument_is_not_taken_for_deleted_while_a_commit_is_hidden(
    cluster, app, look, monkeypatch
):
    """The crash came just after the worker had asked the nodes."""

    @app.jobs.task(max_attempts=1)
    def ship(order: Order): ...

    monkeypatch.setattr(consumer, "must_wait", lambda *_, **__: False)
    with app.Session.begin() as session:
        session.add(order := Order(id=2))
        job = session.enqueue(ship, order)
    app.sql("DELETE FROM orders WHERE id = 2")
    with app.jobs.worker():
        was_tried = f"SELECT status FROM jobs WHERE id = {job.id} AND claimed_by IS NOT NULL"
        assert wait_until(lambda: app.sql(f"{was_tried} AND status <> 'processing'")) == ["pending"]
        cluster.query("SELECT recover_prepared_transactions()")
        wait_until(lambda: app.counts() == {"done": 1, "dead": 1})
    assert "no longer exists" in app.get(job.id).last_error
