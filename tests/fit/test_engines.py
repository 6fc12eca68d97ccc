"""Engines of every kind, under handlers of both kinds."""

import ssl
from contextlib import closing

import pytest
from sqlalchemy import NullPool, StaticPool, create_engine, event, text
from sqlalchemy.orm import Session, sessionmaker

import sqla_queue
from sqla_queue import AsyncContext, Context, DefinitionError, JobQueue, SchemaError
from sqla_queue.connections.libpq import arguments_like
from sqla_queue.testing.postgres import scratch_database
from tests.support.app import Base, Effect, Email, Job, Order
from tests.support.waiting import wait_until


def both_kinds(jobs, query="SELECT 1"):
    """A `def` and an `async def` task, which write an effect and return what `query` does."""

    @jobs.task(max_attempts=1)
    def plain(ctx: Context, fails: bool = False):
        ctx.session.add(Effect(number=1))
        answer = ctx.session.scalar(text(query))
        ctx.session.flush()
        assert not fails
        return answer

    @jobs.task(max_attempts=1)
    async def awaited(ctx: AsyncContext, fails: bool = False):
        ctx.session.add(Effect(number=2))
        answer = await ctx.session.scalar(text(query))
        await ctx.session.flush()
        assert not fails
        return answer

    return plain, awaited


def outcomes(app, jobs, query):
    added = [app.enqueue(task) for task in both_kinds(jobs, query)]
    jobs.worker(burst=True).run()
    return [app.get(key).result or app.get(key).last_error for key in added]


@pytest.mark.parametrize(
    "options",
    [
        {"isolation_level": "AUTOCOMMIT"},
        {"execution_options": {"isolation_level": "AUTOCOMMIT"}},
        {"isolation_level": "REPEATABLE READ"},
        {"isolation_level": "SERIALIZABLE"},
        {"pool_size": 1, "max_overflow": 0},
        {"poolclass": NullPool},
        {"poolclass": StaticPool},
    ],
    ids=str,
)
def test_writes_commit_with_the_job_on_any_engine(app, make_engine, options):
    jobs = JobQueue(Job, make_engine(**options))
    for task in both_kinds(jobs):
        app.enqueue_many(task, [{"fails": False}, {"fails": True}] * 2)
    with jobs.worker():
        wait_until(lambda: app.counts().keys() <= {"done", "dead"})
    assert (app.counts(), app.effects()) == ({"done": 4, "dead": 4}, [1, 1, 2, 2])


def test_handlers_get_the_engines_isolation_level(app, make_engine):
    engine = make_engine("psycopg2").execution_options(isolation_level="REPEATABLE READ")
    levels = outcomes(app, JobQueue(Job, engine), "SHOW transaction_isolation")
    assert levels == ["repeatable read"] * 2


def test_handlers_work_while_the_application_holds_its_whole_pool(app, make_engine):
    engine = make_engine(pool_size=1, max_overflow=0)
    with engine.connect():
        assert outcomes(app, JobQueue(Job, engine), "SELECT 1") == [1, 1]


def test_handlers_keep_their_connections_within_the_pools_cap(app, make_engine):
    jobs = JobQueue(Job, make_engine(pool_size=1, max_overflow=2))
    plain, _ = both_kinds(jobs, "SELECT pg_backend_pid()")
    app.enqueue_many(plain, [{}] * 60)
    jobs.worker(burst=True).run()
    assert 1 <= len(app.sql("SELECT DISTINCT result FROM jobs_history")) <= 3


@pytest.mark.parametrize("name", ["psycopg", "psycopg2", "async psycopg", "async asyncpg"])
def test_both_kinds_of_handler_connect_as_the_engine_does(
    app, make_engine, make_async_engine, name
):
    is_async, _, driver = name.rpartition(" ")
    engine = (make_async_engine if is_async else make_engine)(
        driver,
        connect_args={"server_settings": {"app.given": "a b"}}
        if driver == "asyncpg"
        else {"options": r"-c app.given=a\ b"},
    )
    listened, seen = getattr(engine, "sync_engine", engine), []
    event.listen(listened, "before_cursor_execute", lambda *args: seen.append(args[2]))

    @event.listens_for(listened, "connect")
    def set_up(connection, _):
        with closing(connection.cursor()) as cursor:
            cursor.execute("SET app.set = 'c'")
        connection.commit()

    query = "SELECT current_setting('app.given') || current_setting('app.set')"
    assert outcomes(app, JobQueue(Job, engine), query) == ["a bc"] * 2
    assert seen.count(query) == 2


def test_a_second_bind_is_copied_with_all_that_it_connects_by(app, server_url):
    with scratch_database(server_url) as elsewhere:
        second = create_engine(app.url.update_query_dict({"application_name": "second"}))
        event.listen(second, "do_connect", lambda *a: a[3].update(dbname=elsewhere.database))
        jobs = JobQueue(Job, sessionmaker(app.engine, binds={Order: second}))

        @jobs.task
        async def where(ctx: AsyncContext):
            query = text("SELECT current_database() || current_setting('application_name')")
            return await ctx.session.scalar(query, bind_arguments={"mapper": Order})

        key = app.enqueue(where)
        jobs.worker(burst=True).run()
        assert app.get(key).result == f"{elsewhere.database}second"


def test_an_engine_with_a_creator_is_never_guessed_at(app, make_engine, make_async_engine):
    engine = make_engine(creator=lambda: app.engine.pool._creator())
    own, other = outcomes(app, JobQueue(Job, engine), "SELECT 1")
    assert own == 1
    assert "it has a creator" in other
    assert "give the queue both" in other
    assert outcomes(app, JobQueue(Job, engine, make_async_engine()), "SELECT 1") == [1, 1]


def test_a_connect_listener_for_one_driver_is_not_dropped_in_silence(app, make_async_engine):
    engine = make_async_engine("asyncpg")

    @event.listens_for(engine.sync_engine, "connect")
    def register_types(connection, _):
        connection.run_async(lambda driver: driver.execute("SELECT 1"))

    other, own = outcomes(app, JobQueue(Job, engine), "SELECT 1")
    assert own == 1
    assert "register_types needs its driver" in other


def test_asyncpg_arguments_are_put_in_libpq_words(make_async_engine):
    def translated(**given):
        return arguments_like(make_async_engine("asyncpg", connect_args=given).sync_engine, None)

    arguments = translated(
        ssl="require", timeout=1.5, password=lambda: "fresh", statement_cache_size=0, port=[1, 2]
    )
    expected = {"sslmode": "require", "connect_timeout": 2, "password": "fresh", "port": "1,2"}
    assert arguments.items() >= (expected | {"prepare_threshold": None}).items()
    with pytest.raises(DefinitionError, match="SSLContext"):
        translated(ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))  # whose roots cannot be listed


def test_another_database_is_refused_wherever_it_is_met(app):
    sqlite = create_engine("sqlite://")
    task = app.jobs.task(name="noop")(lambda: None)

    def enqueue():
        with Session(sqlite) as session:
            sqla_queue.enqueue(session, task)
            session.commit()

    for use in (
        lambda: JobQueue(Job, sqlite),
        lambda: Base.metadata.create_all(sqlite),
        lambda: sqla_queue.claim(Session(sqlite), Email),
        lambda: sqla_queue.enqueue_many(Session(sqlite), task, [{}]),
        lambda: app.jobs.counts(Session(sqlite)),
        enqueue,
    ):
        with pytest.raises(DefinitionError, match="needs PostgreSQL, but this database is sqlite"):
            use()
    sqlite.dispose()


def test_a_url_in_place_of_an_engine_is_refused_without_its_password():
    with pytest.raises(DefinitionError, match=r"call create_engine\(\)") as refusal:
        JobQueue(Job, "postgresql://shop:secret@/shop")
    assert "secret" not in str(refusal.value)


def test_encodings_that_cannot_hold_every_outcome_are_refused(app, make_engine):
    def work(engine):
        jobs = JobQueue(Job, engine)
        both_kinds(jobs)
        jobs.worker(burst=True).run()

    with pytest.raises(SchemaError, match="Add client_encoding=utf8"):
        work(make_engine(connect_args={"client_encoding": "latin1"}))

    latin, admin = f"{app.url.database}_latin", make_engine(isolation_level="AUTOCOMMIT").connect()
    with admin:
        admin.exec_driver_sql(
            f"CREATE DATABASE {latin} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"
        )
        try:
            with pytest.raises(SchemaError, match="encoding is LATIN1"):
                work(create_engine(app.url.set(database=latin), poolclass=NullPool))
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {latin} (FORCE)")
