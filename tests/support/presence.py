from sqla_queue.jobs import presence
from sqla_queue.schema import columns_of


def report_problem(app, problem):
    """Put a worker in the registry that is alive but not healthy."""
    load = {"concurrency": 1, "running": 0, "jobs_ended": 0}
    report = presence.Report(queues=[], tasks=[], lease=30, problems=[problem], **load)
    with app.engine.begin() as connection:
        presence.report(connection, columns_of(app.jobs.model), "ada", report)
