"""During a deploy, workers of a release make jobs dead without knowing of their hooks."""

import os
import subprocess
import sys

from tests.release.releases import FORMATS, extract_library

OLD_WORKER = """
import sys

from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase

import sqla_queue

assert not hasattr(sqla_queue, "Retry")

class Base(DeclarativeBase): ...

class Job(sqla_queue.JobMixin, Base):
    __tablename__ = "jobs"

jobs = sqla_queue.JobQueue(Job, create_engine(sys.argv[1]))
jobs.task(name="divide")(lambda by: 1 / by)
jobs.worker(burst=True).run()
"""


def test_each_death_in_an_old_worker_runs_its_hook_once(app, tmp_path):
    def work_with_release():
        command = [sys.executable, "-c", OLD_WORKER, app.url.render_as_string(hide_password=False)]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    extract_library(FORMATS[1], tmp_path)
    deaths = []
    divide = app.jobs.task(name="divide", max_attempts=1, expires=600)(lambda by: 1 / by)
    divide.on_dead(lambda ctx, by: deaths.append(ctx.dead_job.id))
    first, second, _ = app.enqueue_many(divide, [{"by": by} for by in (0, 0, 1)])
    work_with_release()
    assert app.counts() == {"dead": 2, "done": 1}
    with app.Session.begin() as session:
        app.jobs.retry(session, first)
    work_with_release()
    app.work()
    app.work()
    assert sorted(deaths) == [first, first, second]
