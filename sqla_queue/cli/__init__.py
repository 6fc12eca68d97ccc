"""The `sqla-queue` command."""

from sqla_queue.cli.root import main

__all__ = ["main"]
