"""Finds the commands, and turns whatever they raise into one line and an exit code."""

import importlib
import traceback
from typing import Any

import click

from sqla_queue.cli.spelling import closest
from sqla_queue.cli.targets import with_choice
from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring.formatting import describe_error, printable
from sqla_queue.passwords import without_passwords

FAILED, MISUSED, INTERRUPTED = 1, 2, 130

COMMANDS = (
    *("cancel", "dashboard", "dead", "demo", "discard", "doctor", "enqueue", "groups", "health"),
    *("list", "listen", "maintain", "metrics", "pause", "reschedule", "resume", "retry"),
    *("schedules", "send", "show", "status", "tasks", "worker", "workers"),
)
"""Each is `<name>_command`, in the module of its name in `commands/` or else in `_MODULES`."""
_MODULES = {
    **dict.fromkeys(("cancel", "discard", "retry"), "changes"),
    "resume": "pause",
    "workers": "status",
}


class Commands(click.Group):
    """Imports a command's module only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = _MODULES.get(cmd_name, cmd_name)
        module = importlib.import_module(f"sqla_queue.cli.commands.{name}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return with_choice(cmd_name, command)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # Click suggests only among commands that are imported already.
        if not ctx.resilient_parsing and (meant := closest(args[0], self.list_commands(ctx))):
            raise click.UsageError(f"No such command {args[0]!r}. Did you mean {meant}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except Exception as error:
            if ctx.params["show_traceback"]:
                trace = without_passwords(traceback.format_exc())
                click.echo(printable(trace, multiline=True), err=True)
            if isinstance(error, click.ClickException):
                message, code = without_passwords(error.format_message()), error.exit_code
            else:
                message = describe_error(error)
                code = MISUSED if isinstance(error, ArgumentError) else FAILED
            click.echo(f"Error: {printable(' '.join(message.split()))}", err=True)
            ctx.exit(code)


@click.group(
    "sqla-queue",
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="sqla-queue")
@click.option(
    "--traceback",
    "show_traceback",
    is_flag=True,
    envvar="SQLA_QUEUE_TRACEBACK",
    help="On an error, print its traceback too.",
)
def main(show_traceback: bool) -> None:
    """Work, watch and mend the job queues in your application's PostgreSQL.

    Commands take the application as APP, such as shop:jobs for the queue called `jobs` in shop.py.
    To leave it out, set SQLA_QUEUE_APP, or `app` under [tool.sqla-queue] in pyproject.toml.

    \b
    Examples:
      sqla-queue demo
      sqla-queue worker shop:jobs
      sqla-queue status shop:jobs --watch
      sqla-queue retry shop:jobs --task send_receipt
    """
