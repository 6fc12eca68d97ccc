"""Tools for testing an application that uses sqla_queue. The fixtures are in `plugin`."""

from sqla_queue.testing.assertions import assert_enqueued, assert_not_enqueued, enqueued
from sqla_queue.testing.draining import drain

__all__ = ["assert_enqueued", "assert_not_enqueued", "drain", "enqueued"]
