"""`sqla-queue cancel`."""

from sqla_queue.cli.job_changes import change_command
from sqla_queue.monitoring.states import CANCEL

command = change_command(
    CANCEL,
    """Cancel unfinished jobs. Running ones are told to stop.

    \b
    Examples:
      sqla-queue cancel shop:jobs 42
      sqla-queue cancel shop:jobs --column tenant_id=7 --dry-run
      sqla-queue cancel shop:jobs --queue mail --status scheduled --yes
    """,
)
