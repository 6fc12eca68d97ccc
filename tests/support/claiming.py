"""The two kinds of queue behind one face, so that a test of the claim API covers both."""

from sqlalchemy import func, update

from sqla_queue.schema import columns_of
from tests.support.app import Email, Job


def ids(rows):
    return [row.id for row in rows]


class Kind:
    def __init__(self, app):
        self.app = app
        self.c = columns_of(self.model)

    def get(self, key):
        with self.app.Session() as session:
            return self.queue.get(session, key)

    def status(self, row):
        return getattr(row, self.c.status.name)

    def expire_leases(self):
        running = update(self.c.table).where(self.c.status == "processing")
        with self.app.engine.begin() as connection:
            connection.execute(running.values({self.c.lease_expires_at: func.to_timestamp(0)}))


class Jobs(Kind):
    model = Job
    tag = property(lambda _: Job.tenant_id)

    def __init__(self, app):
        super().__init__(app)
        self.queue = app.jobs
        self.task = app.jobs.task(name="noop")(lambda: None)

    def add(self, count=1, tag=None, **options):
        task = self.task.using(columns={"tenant_id": tag}, **options)
        return self.app.enqueue_many(task, [{}] * count)


class Rows(Kind):
    model = Email
    tag = property(lambda _: func.length(Email.region))

    def __init__(self, app):
        super().__init__(app)
        self.queue = app.emails

    def add(self, count=1, tag=0, **options):
        with self.app.Session.begin() as session:
            emails = [Email(region="x" * tag) for _ in range(count)]
            for email in emails:
                session.enqueue(email, **options)
            session.flush()
            return ids(emails)
