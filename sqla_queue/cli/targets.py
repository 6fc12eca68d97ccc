"""`--schema` and `--table`, and running a command on each table of one name.

Tables share a name if they are those of a queue's tenants, or of queues on several servers.
"""

import io
import json
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from copy import copy
from dataclasses import dataclass
from typing import Any

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.output import print_json, say
from sqla_queue.cli.spelling import closest, spelled_like
from sqla_queue.monitoring.formatting import describe_error, listed
from sqla_queue.monitoring.tenants import (
    each_schema,
    has_schemas,
    label_of,
    told_apart,
    unfit_schemas,
)

_CHANGES = {"cancel", "discard", "pause", "reschedule", "resume", "retry"}
_ON_EACH = _CHANGES | {"dead", "list"}
_ON_ONE = {"enqueue", "send", "show"}
_ON_ALL = {"doctor", "groups", "health", "maintain", "metrics", "schedules", "status", "workers"}


@dataclass
class _Choice:
    schemas: Sequence[str] = ()
    tables: Sequence[str] = ()
    current: BaseQueue | None = None
    """Set while a command runs on each of several tables."""
    has_skipped: bool = False


class Several(click.UsageError):
    """A command for one table was given several of one name. `words` are those after APP."""

    def __init__(self, queues: list[BaseQueue], words: Sequence[str]) -> None:
        tenants = [name for each in queues if (name := each.schema)]
        ways = [f"--schema ({_listed(tenants)})"] if tenants else []
        if len(tables := {_described(each): None for each in queues}) > 1:
            ways.append(f"--table ({_listed(list(tables))})")
        super().__init__(f"This is for one table: choose it with {' and '.join(ways)}")
        self.queues, self.words = queues, words


def with_choice(name: str, command: click.Command) -> click.Command:
    """The command with the two options, if they apply to it."""
    if name not in _ON_EACH | _ON_ONE | _ON_ALL or command.callback is None:
        return command
    run, made = command.callback, copy(command)

    def choosing(*, schema: Sequence[str], table: Sequence[str], **given: Any) -> None:
        choice = click.get_current_context().meta[__name__] = _Choice(schema, table)
        try:
            run(**given)
        except Several as several:
            # The same id means another job in each table.
            has_ids = several.words and name not in ("pause", "resume")
            if name not in _ON_EACH or has_ids or given.get("only_ids") or given.get("cursor"):
                raise
            _run_on_each(several.queues, lambda: run(**given), as_json=given["as_json"])
        if choice.has_skipped and name in _CHANGES | {"maintain"}:
            raise click.exceptions.Exit(1)

    made.callback = choosing
    made.params = [
        *command.params,
        _option("--schema", "For a queue with schemas=: only this tenant."),
        _option("--table", "Only this table, by the name that `status` gives it."),
    ]
    return made


def current() -> BaseQueue | None:
    return _choice().current


def has_skipped() -> bool:
    return _choice().has_skipped


def chosen(queues: Sequence[BaseQueue]) -> list[BaseQueue]:
    """The queues that the options name. A queue stays whole unless `--schema` is given."""
    choice, queues = _choice(), told_apart(queues)
    if choice.tables:
        wanted = _among([label_of(each) for each in queues], choice.tables, "table")
        queues = [each for each in queues if label_of(each) in wanted]
    if not choice.schemas:
        return queues
    if not any(map(has_schemas, queues)):
        raise click.UsageError("--schema is for a queue that has schemas=")
    tenants = [tenant for queue in queues for tenant in each_schema(queue) if tenant.schema]
    wanted = _among([each.schema or "" for each in tenants], choice.schemas, "schema")
    return [each for each in tenants if each.schema in wanted]


def by_tenant(queues: Sequence[BaseQueue]) -> list[BaseQueue]:
    """Each queue, or else each of its tenants. Those that are missing or behind are left out."""
    tenants = [tenant for queue in queues for tenant in each_schema(queue)]
    unfit = unfit_schemas(tenants)
    for tenant, problem in unfit.items():
        if len(tenants) == 1:
            raise click.ClickException(f"{label_of(tenant)}: {problem}")
        say(f"Warning: skipped {label_of(tenant)}: {problem}", stderr=True)
        _choice().has_skipped = True
    return [each for each in tenants if each not in unfit]


def _run_on_each(queues: list[BaseQueue], run: Callable[[], None], *, as_json: bool) -> None:
    documents, has_failed = [], False
    for queue in queues:
        _choice().current, label = queue, label_of(queue)
        try:
            if as_json:
                with redirect_stdout(output := io.StringIO()):
                    run()
                printed = json.loads(output.getvalue())
                found = printed if isinstance(printed, list) else [printed]
                documents += [{"table": label, "schema": queue.schema, **each} for each in found]
            else:
                say(f"{label}:")
                run()
        except (click.ClickException, click.Abort, BrokenPipeError):
            raise
        except Exception as error:  # one server that is down keeps no other from its turn
            say(f"Error: {label}: {describe_error(error)}", stderr=True)
            has_failed = True
    if as_json:
        print_json(documents)
    if has_failed:
        raise click.exceptions.Exit(1)


def _choice() -> _Choice:
    context = click.get_current_context(silent=True)
    choice: _Choice = context.meta.setdefault(__name__, _Choice()) if context else _Choice()
    return choice


def _option(name: str, meaning: str) -> click.Option:
    return click.Option([name], multiple=True, metavar="NAME", help=f"{meaning} Repeatable.")


def _among(known: list[str], typed: Sequence[str], kind: str) -> set[str]:
    names = {spelled_like(known, name) for name in typed}
    for name in names.difference(known):
        meant = closest(name, known)
        hint = f"Did you mean {meant}?" if meant else f"There are: {_listed(known) or 'none'}"
        raise click.UsageError(f"The application has no {kind} {name!r:.80}. {hint}")
    return names


def _described(queue: BaseQueue) -> str:
    url = queue._definition.binds.engine.url
    return f"{label_of(queue, with_schema=False)} in {url.host or ''}/{url.database or ''}"


def _listed(names: list[str]) -> str:
    return listed(list(dict.fromkeys(names)))
