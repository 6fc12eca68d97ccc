"""A worker process of a run."""

import sys

from sqla_queue import Status
from sqla_queue.cli import main
from sqla_queue.db import keys
from sqla_queue.handling import lost_updates
from sqla_queue.handling.claims import Claims
from sqla_queue.jobs import fencing, finish
from tests.chaos import app, workload


def replace(function, stand_in):
    """Do so in every module of the library, since some import it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sqla_queue.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, stand_in)


def take_out_fencing():
    """Make this a worker that takes a job for its own for as long as it runs it."""
    complete, count = finish.complete, finish.complete_and_count

    def complete_regardless(connection, c, claims, *arguments, **options):
        complete(connection, c, claims, *arguments, **options)
        return {claim.key: finish.Completion(Status.DONE, None) for claim in claims}

    def count_all_done(connection, c, claims, results, *, only_done=False):
        finished = count(connection, c, claims, results, only_done=only_done)
        return len(claims) if only_done else finished

    replace(fencing.fenced, keys.same_row)
    replace(complete, complete_regardless)
    replace(count, count_all_done)
    Claims.hold = lambda *_: None


def take_out_checking():
    """Make this a worker that writes a row whatever has become of it since it was read."""
    replace(lost_updates.differs, lambda model, seen, stored: stored is None)


if __name__ == "__main__":
    app.end_with_parent()
    if app.WITHOUT == "fencing":
        take_out_fencing()
    elif app.WITHOUT == "checking":
        take_out_checking()
    options = [f"--concurrency={workload.CONCURRENCY}", f"--lease={workload.LEASE}"]
    main(["worker", "tests.chaos.app:jobs", "tests.chaos.app:parcels", *options, *sys.argv[1:]])
