"""Queues that get their database later, from an application factory."""

import pytest
from flask import Flask, current_app, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import create_engine
from sqlalchemy.orm import Mapped, mapped_column

from sqla_queue import Context, DefinitionError, JobMixin, JobQueue, RowQueue, enqueue
from sqla_queue.monitoring.sessions import monitoring_engine
from sqla_queue.testing import drain
from sqla_queue.testing.postgres import scratch_database
from tests.support.app import App, Base, Effect, Email, Job
from tests.support.waiting import wait_until


@pytest.fixture
def other(server_url):
    with scratch_database(server_url) as url:
        other = App(url)
        Base.metadata.create_all(other.engine)
        yield other
        other.engine.dispose()


def test_an_unbound_queue_enqueues_but_cannot_work(app):
    emails = RowQueue(Email)

    @emails.handler
    def send(email: Email):
        email.status = "sent"

    with app.Session.begin() as session:
        session.enqueue(Email())
        for start in (emails.worker, lambda: drain(session, emails)):
            with pytest.raises(DefinitionError, match=r"Email has no database yet.*bind\(\)"):
                start()
    emails.bind(app.Session)
    emails.worker(burst=True).run()
    assert app.sql("SELECT status FROM emails") == ["sent"]


def test_binding_again_moves_everything_but_a_running_worker(app, other):
    jobs = JobQueue(Job)

    @jobs.task
    def write(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    jobs.bind(app.engine)
    assert monitoring_engine(jobs).url == app.url
    with jobs.worker() as first:
        jobs.bind(other.Session)
        app.enqueue(write, 1)
        other.enqueue(write, 2)
        jobs.worker(burst=True).run()
        wait_until(app.effects)
        assert first.health()
    assert (app.effects(), other.effects()) == ([1], [2])
    assert monitoring_engine(jobs).url == other.url


def test_a_refused_bind_changes_nothing(app):
    web = Flask(__name__)
    for arguments, options, fix in [
        (["postgresql://"], {}, r"call create_engine\(\)"),
        ([None], {}, "not NoneType"),
        ([create_engine("sqlite://")], {}, "PostgreSQL"),
        ([app.Session], {"context": web.app_context()}, "such as app.app_context"),
        ([app.Session], {"context": web}, "such as app.app_context"),
    ]:
        with pytest.raises(DefinitionError, match=fix):
            app.jobs.bind(*arguments, **options)
    assert app.jobs._definition.binds.engine is app.engine
    with pytest.raises(DefinitionError, match="needs the application's scoped session"):
        JobQueue(Job, scoped=True).bind(app.engine)


def test_a_flask_factory_that_each_test_calls(app, other):
    db, torn_down = SQLAlchemy(), []

    class WebJob(JobMixin, db.Model):
        __tablename__ = "web_jobs"

    class Greeting(db.Model):
        id: Mapped[int] = mapped_column(primary_key=True)
        words: Mapped[str]

    jobs = JobQueue(WebJob, scoped=True, commits=True)

    @jobs.lifespan
    def earlier_greetings():
        yield f"{current_app.name} after {Greeting.query.count()}"

    @jobs.task
    def greet(ctx: Context):
        assert "is_used" not in g
        g.is_used = True
        db.session.add(Greeting(words=f"{current_app.name}: {ctx.state}"))
        db.session.commit()

    def create_app(name, url):
        web = Flask(name)
        web.config["SQLALCHEMY_DATABASE_URI"] = url
        web.teardown_appcontext(lambda _: g.get("is_used") and torn_down.append(name))
        db.init_app(web)
        jobs.bind(db.session, context=web.app_context)
        return web

    for name, database in [("one", app), ("two", other)]:
        web = create_app(name, database.url)
        with web.app_context():
            db.create_all()
            enqueue(db.session, greet)
            drain(db.session, jobs)
            enqueue(db.session, greet)
            db.session.commit()
        with jobs.worker():
            wait_until(lambda on=database: on.sql("SELECT count(*) FROM web_jobs") == [0])
            # An open transaction of the lifespan's would hold this lock off.
            database.sql("LOCK greeting NOWAIT")
        words = database.sql("SELECT words FROM greeting ORDER BY id")
        assert words == [f"{name}: {name} after 0", f"{name}: {name} after 1"]
        with web.app_context():
            db.engine.dispose()
    assert torn_down == ["one", "one", "two", "two"]
