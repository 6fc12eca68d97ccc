"""Maintenance and the doctor, as tests call them."""

from contextlib import closing, contextmanager

from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase

from sqla_queue import JobMixin, JobQueue
from sqla_queue.connections.service_connection import ServiceConnection
from sqla_queue.maintenance.maintainer import Maintainer
from sqla_queue.monitoring.doctor import Thresholds, diagnose
from sqla_queue.schema import columns_of
from sqla_queue.worker import maintenance
from tests.support.waiting import wait_until

INVALID_INDEXES = "SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid"


def queue_keeping(engine, period, name="jobs", *, creates=True, **table_options):
    class Base(DeclarativeBase):
        pass

    class Job(JobMixin, Base):
        __tablename__ = name
        __table_args__ = table_options
        __keep_history__ = period

    if creates:
        Base.metadata.create_all(engine)
    return JobQueue(Job, engine)


@contextmanager
def a_maintainer(queue, **options):
    engine = queue._definition.binds.engine
    with closing(ServiceConnection(engine, "test", timeout=60)) as database:
        yield Maintainer(
            engine,
            database,
            columns_of(queue.model),
            **{"statement_timeout": 20, "on_request": True} | options,
        )


def maintain(queue, **options):
    with a_maintainer(queue, **options) as maintainer:
        return maintenance.maintain(maintainer)


def examine(app, queue=None, **thresholds):
    with app.Session() as session:
        return diagnose(session, queue or app.jobs, Thresholds(**thresholds))


def findings(app, queue=None, **thresholds):
    return {each.code: each for each in examine(app, queue, **thresholds).findings}


def partitions(app):
    return app.sql(
        "SELECT inhrelid::regclass::text FROM pg_inherits "
        "WHERE inhparent = 'jobs_history'::regclass ORDER BY 1"
    )


def finished(app, *, days_ago, count=1):
    """Put jobs into history, as if they had finished then."""
    app.sql(
        "INSERT INTO jobs_history (id, task, status, finished_at) "
        "SELECT nextval('jobs_id_seq'), 'old', 'done', now() - :days * interval '24 hours' "
        "FROM generate_series(1, CAST(:count AS int))",
        days=days_ago,
        count=count,
    )


def old_partition(app, *, days_ago):
    """A partition for that day, with a job in it."""
    (day,) = app.sql("SELECT (now() AT TIME ZONE 'UTC')::date - CAST(:n AS int)", n=days_ago)
    name = f"jobs_history_{day:%Y%m%d}_000000"
    app.sql(
        f"CREATE TABLE {name} PARTITION OF jobs_history "
        f"FOR VALUES FROM ('{day} 0:0Z') TO ('{day} 24:00Z')"
    )
    finished(app, days_ago=days_ago)
    return name


def count(app, table):
    return app.sql(f"SELECT count(*) FROM {table}")[0]


def outside_transaction(app, statement):
    with app.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql(statement)


@contextmanager
def open_transaction(engine, statement="SELECT 1"):
    """Holds a snapshot and the statement's locks. Gives its backend's process id."""
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.execute(text(statement))
        yield connection.scalar(text("SELECT pg_backend_pid()"))


def churn(app, rows, values="'a', 'default'", keep="false"):
    """Insert jobs and delete them, and wait until the server's statistics say so."""
    deleted = "SELECT n_tup_del FROM pg_stat_user_tables WHERE relname = 'jobs'"
    (before,) = app.sql(deleted)
    with app.engine.connect() as connection:
        insert = f"INSERT INTO jobs (task, queue) SELECT {values} FROM generate_series(1, {rows}) n"
        connection.exec_driver_sql(insert)
        connection.commit()
        gone = connection.exec_driver_sql(f"DELETE FROM jobs WHERE NOT ({keep})").rowcount
        connection.commit()
        connection.invalidate()  # a backend reports when it ends
    wait_until(lambda: app.sql(deleted)[0] >= before + gone)


def bloat(app, keep="false"):
    """Leave the live table and its claim index at over 32 MB each, and all but empty."""
    app.sql("ALTER TABLE jobs ALTER queue SET STORAGE PLAIN")
    noise = "(SELECT string_agg(md5(k::text), '') FROM generate_series(1, 56) k)"
    churn(app, 20_000, f"'a', CASE WHEN n < 20000 THEN {noise} ELSE 'default' END", keep)

    def is_vacuumed():  # not while autovacuum's own visit has a snapshot open
        outside_transaction(app, "VACUUM ANALYZE jobs")
        return app.sql("SELECT pg_stat_get_dead_tuples('jobs'::regclass)") == [0]

    wait_until(is_vacuumed)


def size(app, relation):
    """Asks again if a rebuild has just dropped what the name stood for."""
    query = f"SELECT s FROM pg_relation_size('{relation}') s WHERE s IS NOT NULL"
    return wait_until(lambda: app.sql(query))[0]
