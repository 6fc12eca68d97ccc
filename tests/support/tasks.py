"""Tasks that tests make on the spot."""


def task_taking(app, annotation, seen=None, **options):
    """A task of one parameter, `value`, which it appends to `seen`."""

    def take(value):
        seen.append(value)

    if annotation is not None:
        take.__annotations__ = {"value": annotation}
    return app.jobs.task(name=f"take{len(app.jobs.tasks) or ''}", **options)(take)


def sent_both_ways(app, cases):
    """What handlers get when each value is sent by `enqueue`, and then by `enqueue_many`."""
    seen = []
    for annotation, value in cases:
        task = task_taking(app, annotation, seen)
        app.enqueue(task, value)
        app.enqueue_many(task, [{"value": value}])
    app.work(concurrency=1)
    return seen
