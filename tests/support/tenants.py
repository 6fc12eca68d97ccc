"""The test application, with its tables in a schema for each tenant."""

from sqlalchemy import create_engine, select
from sqlalchemy.schema import CreateSchema, DropSchema

from sqla_queue import JobQueue, QueueSession, RowQueue
from tests.support.app import SYNC_DRIVER, Base, Effect, Email, Job


class Tenants:
    def __init__(self, url, *names):
        self.url = url.set(drivername=f"postgresql+{SYNC_DRIVER}")
        self.engine = create_engine(self.url)
        self.names = []
        """What the queues' function lists. A test may change it at any time."""
        self.jobs = JobQueue(Job, self.engine, schemas=lambda: self.names)
        self.emails = RowQueue(Email, self.engine, schemas=lambda: self.names)
        for name in names:
            self.add(name)

    def engine_of(self, schema):
        return self.engine.execution_options(schema_translate_map={None: schema})

    def create(self, schema):
        with self.engine_of(schema).begin() as connection:
            connection.execute(CreateSchema(schema))
            Base.metadata.create_all(connection, checkfirst=False)

    def add(self, schema):
        self.create(schema)
        self.names.append(schema)

    def drop(self, schema):
        with self.engine.begin() as connection:
            connection.execute(DropSchema(schema, cascade=True))

    def session(self, schema):
        return QueueSession(self.engine_of(schema), expire_on_commit=False)

    def enqueue(self, schema, task, /, *args, **kwargs):
        """Commit one job, and return its id."""
        with self.session(schema) as session, session.begin():
            handle = session.enqueue(task, *args, **kwargs)
        return handle.id

    def enqueue_many(self, schema, task, calls):
        with self.session(schema) as session, session.begin():
            session.enqueue_many(task, calls)

    def call(self, schema, method, /, *args, **kwargs):
        """Commit a call of one of the queue's methods."""
        with self.session(schema) as session, session.begin():
            return method(session, *args, **kwargs)

    def work(self, **options):
        self.jobs.worker(burst=True, **options).run()

    def counts(self, schema):
        return {status: n for status, n in self.call(schema, self.jobs.counts).items() if n}

    def effects(self, schema):
        with self.session(schema) as session:
            return session.scalars(select(Effect.number).order_by(Effect.number)).all()

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None
