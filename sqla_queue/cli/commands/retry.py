"""`sqla-queue retry`."""

from sqla_queue.cli.job_changes import change_command
from sqla_queue.monitoring.states import RETRY

command = change_command(
    RETRY,
    """Run dead jobs again, with a fresh set of attempts.

    A job that backs off after an error becomes due now, if you give its id or --status scheduled.

    \b
    Examples:
      sqla-queue retry shop:jobs 41 42
      sqla-queue retry shop:jobs --task send_receipt --error timeout
      sqla-queue retry shop:jobs --all
    """,
)
