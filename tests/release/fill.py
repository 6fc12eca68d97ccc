"""Migrates and fills a database, and prints what is in it. A release's code runs this."""

import json
import os
import sys
from contextlib import redirect_stdout

from alembic import command
from alembic.config import Config

from sqla_queue import Abort
from tests.release import odd_rows
from tests.release.application import (
    DAY,
    HOUR,
    ID,
    KEYLESS_ARGUMENTS,
    KEYS,
    Application,
    Email,
    Job,
    Order,
    Seat,
)
from tests.support.waiting import wait_until

LAPSES_AT_ONCE = 0.001


def work_some_jobs(app):
    """Leave history, errors, a schedule, groups and a used rate limit behind."""
    handles = {
        "done": app.enqueue(app.echo.using(columns={"tenant_id": 3}, priority=5), {"n": 1}),
        "in backoff": app.enqueue(app.call, 1),
        "started": app.enqueue(app.call.using(unique="started", unique_until="finished"), 2),
        "dead": app.enqueue(app.call.using(max_attempts=1), 3),
        "cancelled": app.enqueue(app.echo.using(delay=HOUR), "cancelled"),
        "delayed": app.enqueue(app.echo.using(delay=HOUR), "delayed"),
        "within rate": app.enqueue(app.hourly.using(columns={"tenant_id": 1}), 1),
    }
    handles["child"] = app.enqueue(app.gather.using(after=[handles["done"], handles["in backoff"]]))
    handles["orphan"] = app.enqueue(app.gather.using(after=handles["dead"]))
    for number, key in enumerate(KEYS):
        handles[f"serial {number}"] = app.enqueue(app.echo.using(serial=key, delay=HOUR), "head")
        app.enqueue(app.echo.using(serial=key), [number, "second"])
    app.ask(app.jobs.cancel, handles["cancelled"])
    app.publish(b"first")
    app.enqueue(Email(address="in backoff"))
    app.is_down = True
    app.work()
    with app.worker():
        wait_until(app.ticks)
    app.ask(app.jobs.remove_group, "parcels", "retired")
    return handles


def leave_jobs(app, handles):
    """Add what no worker has seen."""
    with app.Session.begin() as session:
        session.add_all([Order(id=7), Seat(show=ID, day=DAY)])
        session.enqueue_many(app.store, [{"item": DAY}] * 3)
        for name, (_, value) in KEYLESS_ARGUMENTS.items():
            session.enqueue_many(app.jobs.tasks[name], [{"value": value}])
    handles |= app.enqueue_unique([handles["done"].id, handles["in backoff"].id])
    for number, key in enumerate(KEYS):
        app.enqueue(app.echo.using(serial=key), [number, "third"])
    for name, tenant in {"over rate": 1, "other tenant": 2}.items():
        # Paused, since a burst worker would wait out the limit.
        task = app.hourly.using(queue="held", columns={"tenant_id": tenant})
        handles[name] = app.enqueue(task, tenant)
    for name, lease in {"claimed": HOUR, "lapsed": LAPSES_AT_ONCE}.items():
        handles[name] = app.enqueue(app.echo, name)
        with app.Session.begin() as session:
            session.claim(Job, where=Job.id == handles[name].id, lease=lease)
    handles["paused"] = app.enqueue(app.echo.using(queue="held"), "paused")
    app.ask(app.jobs.pause, "held")
    app.publish(b"second")


def leave_emails(app):
    with app.Session.begin() as session:
        session.add(Email(address="never queued"))
        for address in ("done", "dead", "cancelled", "pending", "lapsed"):
            session.enqueue(Email(address=address))
        session.complete(session.claim(Email, where=Email.address == "done"), result="sent")
        session.fail(session.claim(Email, where=Email.address == "dead"), Abort("bounced"))
        app.emails.cancel(session, where=Email.address == "cancelled")
        session.claim(Email, where=Email.address == "lapsed", lease=LAPSES_AT_ONCE)
        app.emails.pause(session)


def main():
    with redirect_stdout(sys.stderr):
        command.revision(Config("alembic.ini"), autogenerate=True, rev_id="release")
        command.upgrade(Config("alembic.ini"), "head")
    app = Application(os.environ["DATABASE_URL"], groups=("mail", "search", "retired"))
    handles = work_some_jobs(app)
    leave_jobs(app, handles)
    leave_emails(app)
    ids = {name: handle.id for name, handle in handles.items()}
    report = app.report(ids)
    if "--odd-rows" in sys.argv:  # last, since the release's own readers fail on them
        ids |= {f"odd {name}": job for name, job in odd_rows.write(app).items()}
    files = [each.__file__ for name, each in sys.modules.items() if name.startswith("sqla_queue")]
    json.dump({"ids": ids, "report": report, "files": files}, sys.stdout)


if __name__ == "__main__":
    main()
