"""`sqla-queue discard`."""

from sqla_queue.cli.job_changes import change_command
from sqla_queue.monitoring.states import DISCARD

command = change_command(
    DISCARD,
    """Delete dead jobs for good.

    The rows of a RowQueue only leave the queue.

    \b
    Examples:
      sqla-queue discard shop:jobs 42
      sqla-queue discard shop:jobs --error "no longer exists"
    """,
)
