"""`python -m tests.citus [pytest arguments]`: Citus's own tests, then others in each layout."""

import os
import subprocess
import sys

from sqla_queue.testing.postgres import PostgresUnavailable
from sqla_queue.testing.postgres.citus import citus_cluster
from tests.citus.layouts import LAYOUT_VARIABLE, LAYOUTS

REUSED = ["tests/jobs", "tests/claims", "tests/handling", "tests/flow", "tests/steps"]
_NONE_SELECTED = 5


def passes(folders, layout=""):
    print(
        f"\nCitus: {f'the queue in the {layout} layout' if layout else 'its own tests'}", flush=True
    )
    plugins = ["-p", "tests.citus.skips"] if layout else []
    command = [sys.executable, "-m", "pytest", *plugins, *folders, *sys.argv[1:]]
    return subprocess.call(command, env=os.environ | {LAYOUT_VARIABLE: layout}) in (
        0,
        _NONE_SELECTED,
    )


def main():
    try:
        with citus_cluster():
            pass
    except PostgresUnavailable as error:
        return str(error)
    results = {"own tests": passes(["tests/citus"])}
    results |= {layout: passes(REUSED, layout) for layout in LAYOUTS}
    for name, passed in results.items():
        print("passed" if passed else "FAILED", name)
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
