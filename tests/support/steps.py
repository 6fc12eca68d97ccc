"""What the tests of steps do to their jobs."""

from tests.support.app import Effect, Order


def write(ctx, number: int) -> int:
    ctx.session.add(Effect(number=number))
    return number


def send(app, name, message=None, *, to):
    with app.Session.begin() as session:
        return app.jobs.send(session, name, message, to=to)


def retry(app, job, **options):
    with app.Session.begin() as session:
        return app.jobs.retry(session, job, **options)


def let_pass(app, seconds):
    """As if that much time had passed for the jobs that sleep."""
    earlier = f"- interval '{seconds} seconds'"
    app.sql(
        f"WITH steps AS (UPDATE jobs_steps SET wake_at = (SELECT wake_at {earlier})), "
        f"messages AS (UPDATE jobs_messages SET sent_at = (SELECT sent_at {earlier})) "
        f"UPDATE jobs SET run_at = (SELECT run_at {earlier})"
    )


def steps_of(app, job):
    return [(step.name, step.status) for step in app.get(job).steps]


def fail_once(ctx):
    if ctx.attempt == 1:
        raise RuntimeError("not yet")


def new_order(app):
    with app.Session.begin() as session:
        session.add(order := Order())
        session.flush()
        session.expunge(order)
    return order
