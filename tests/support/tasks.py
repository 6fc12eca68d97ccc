"""Tasks that tests make on the spot."""


def task_taking(app, annotation, seen=None, **options):
    """A task of one parameter, `value`, which it appends to `seen`."""

    def take(value):
        seen.append(value)

    if annotation is not None:
        take.__annotations__ = {"value": annotation}
    return app.jobs.task(name=f"take{len(app.jobs.tasks) or ''}", **options)(take)
