"""Run Citus's own tests, and then others in each layout. Unknown arguments go to pytest."""

import argparse
import os
import subprocess
import sys

from sqla_queue.testing.postgres import PostgresUnavailable
from sqla_queue.testing.postgres.citus import citus_cluster
from tests.citus.layouts import LAYOUT_VARIABLE, LAYOUTS
from tests.citus.test_chaos import JOBS_VARIABLE

OWN = "own"
REUSED = ["tests/jobs", "tests/claims", "tests/handling", "tests/flow", "tests/steps"]
_NONE_SELECTED = 5


def passes(part, arguments):
    print(f"\nCitus: {'its own tests' if part == OWN else f'the {part} layout'}", flush=True)
    chosen = ["tests/citus"] if part == OWN else ["-p", "tests.citus.skips", *REUSED]
    command = [sys.executable, "-m", "pytest", *chosen, *arguments]
    environment = os.environ | {LAYOUT_VARIABLE: "" if part == OWN else part}
    return subprocess.call(command, env=environment) in (0, _NONE_SELECTED)


def main():
    parser = argparse.ArgumentParser("make test-citus", description=__doc__, allow_abbrev=False)
    parser.add_argument("--part", choices=[OWN, *LAYOUTS], action="append", help="run only this")
    parser.add_argument("--chaos-jobs", type=int, help="repeat the faults for so many jobs")
    options, arguments = parser.parse_known_args()
    if options.chaos_jobs:
        os.environ[JOBS_VARIABLE] = str(options.chaos_jobs)
    try:
        with citus_cluster():
            pass
    except PostgresUnavailable as error:
        return str(error)
    results = {part: passes(part, arguments) for part in options.part or [OWN, *LAYOUTS]}
    for name, passed in results.items():
        print("passed" if passed else "FAILED", name)
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
