"""Telling a refused row from a fault of the whole table, and finding that row in a batch."""

import pytest

from sqla_queue.db.narrowing import narrow


def test_refused_items_are_found_and_the_others_done_once_and_in_order():
    done = []

    def action(part):
        if bad := {3, 4, 90} & set(part):
            raise ValueError(*bad)
        done.extend(part)

    refused = narrow(range(100), action, lambda error: isinstance(error, ValueError))

    assert [(item, error.args) for item, error in refused] == [(3, (3,)), (4, (4,)), (90, (90,))]
    assert done == [n for n in range(100) if n not in (3, 4, 90)]


def test_another_error_ends_the_search_at_once():
    calls = []

    def action(part):
        calls.append(part)
        raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        narrow([1, 2, 3], action, lambda error: isinstance(error, ValueError))
    assert calls == [[1, 2, 3]]
