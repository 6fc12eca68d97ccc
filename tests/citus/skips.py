"""A pytest plugin that skips the reused tests which cannot run on Citus, each for its reason."""

import pytest

from tests.citus.layouts import LAYOUT, LAYOUTS

BOTH = LAYOUTS
# For each reason, the layouts in which it holds, and how the tests' ids go on after `tests/`.
SKIPPED = {
    "Citus allows no trigger on a distributed table": {},
}


def pytest_collection_modifyitems(items):
    for reason, tests in SKIPPED.items():
        starts = tuple(f"tests/{name}" for name, layouts in tests.items() if LAYOUT in layouts)
        for item in items:
            if item.nodeid.startswith(starts):
                item.add_marker(pytest.mark.skip(reason=reason))
