"""The APP argument: which queues a command is about."""

import os
import re
import sys
import tomllib
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import targets
from sqla_queue.cli.importing import import_queues, names_a_queue, search_in
from sqla_queue.monitoring.tenants import label_of

VARIABLE = "SQLA_QUEUE_APP"

Command = TypeVar("Command", bound=Callable[..., Any])


def load_queues(names: Sequence[str] = ()) -> list[BaseQueue]:
    """Import the named queues, or without names the configured ones."""
    search_in(Path.cwd())
    names = names or configured_names()
    if not names:
        raise click.UsageError(
            f"Name the application, as in shop:jobs, or set {VARIABLE}, "
            "or `app` under [tool.sqla-queue] in pyproject.toml"
        )
    return list(dict.fromkeys(queue for name in names for queue in import_queues(name)))


def _load_quietly(names: Sequence[str]) -> list[BaseQueue]:
    """Import the application with its stdout sent to stderr, to keep a command's output clean."""
    with redirect_stdout(sys.stderr):
        return targets.chosen(load_queues(names))


def load_queue(name: str | None = None, words: Sequence[str] = ()) -> BaseQueue:
    """Like `load_queues`, for commands that act on one table. `words` are those after APP."""
    if current := targets.current():
        return current
    queues = _load_quietly([name] if name else [])
    if len({each.table.name for each in queues}) > 1:
        tables = ", ".join(dict.fromkeys(label_of(each, with_schema=False) for each in queues))
        raise click.UsageError(
            f"The application has several queues ({tables}): name one, as in module:attribute, "
            "or with --table"
        )
    if not (queues := targets.by_tenant(queues)):
        raise click.ClickException("The queue has no schema that can be used")
    if len(queues) > 1 or targets.has_skipped():
        raise targets.Several(queues, words)
    return queues[0]


def split_off_queue(words: Sequence[str]) -> tuple[BaseQueue, Sequence[str]]:
    """For commands that take more than APP: the queue, and the words that follow its name."""
    if _starts_with_app(words):
        return load_queue(words[0], words[1:]), words[1:]
    return load_queue(None, words), words


def split_off_queues(words: Sequence[str]) -> tuple[list[BaseQueue], Sequence[str]]:
    """Like `split_off_queue`, where APP may stand for several."""
    taken = int(_starts_with_app(words))
    return _load_quietly(words[:taken]), words[taken:]


def _starts_with_app(words: Sequence[str]) -> bool:
    """APP may be left out, so the first word can be either APP or the command's own argument."""
    search_in(Path.cwd())
    if not words:
        return False
    if not configured_names():
        return not words[0].isdecimal()
    # With an application configured, a plain word is an id, a task, a channel or a named queue,
    # even if a module happens to have that name.
    with redirect_stdout(sys.stderr):
        return bool(re.search(r"[:./\\]", words[0])) and names_a_queue(words[0])


def configured_names() -> list[str]:
    """The APP names in the environment, or else in the nearest pyproject.toml that has any."""
    if names := _split(os.environ.get(VARIABLE, "")):
        return names
    for folder in [Path.cwd(), *Path.cwd().parents]:
        if names := _names_in(folder / "pyproject.toml"):
            search_in(folder)
            return names
    return []


def _names_in(file: Path) -> list[str]:
    if not file.is_file():
        return []
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f"{file} is not valid TOML: {error}") from None
    match tools.get("sqla-queue", tools.get("sqla_queue")):
        case None:
            return []
        case {"app": str(names)}:
            return _split(names)
        case {"app": list(names)} if all(isinstance(name, str) for name in names):
            return names
    raise click.UsageError(f'[tool.sqla-queue] in {file} needs app = "shop:jobs", or a list')


def _split(names: str) -> list[str]:
    return names.replace(",", " ").split()


def _loading(name: str, load: Callable[[Any], object], **how: Any) -> Callable[[Command], Command]:
    """APP is loaded as the command is called, when `--schema` and `--table` are known too."""

    def decorate(command: Any) -> Any:
        @wraps(command)
        def loaded(**given: Any) -> None:
            command(**given | {name: load(given[name])})

        return click.argument(name, **how)(loaded)

    return decorate


queues_argument = _loading(
    "queues", lambda names: targets.by_tenant(_load_quietly(names)), nargs=-1, metavar="[APP]..."
)
"""Gives the command `queues`, in which each tenant of a queue with `schemas=` counts as one."""

whole_queues_argument = _loading("queues", _load_quietly, nargs=-1, metavar="[APP]...")
"""Gives the command `queues`, which are split by tenant only if `--schema` is given."""

queue_argument = _loading("queue", load_queue, required=False, metavar="[APP]")
"""Gives the command `queue`, exactly one."""

names_argument = click.argument("names", nargs=-1, metavar="[APP]...")
"""Gives the command `names`, not yet imported, for `load_queues()` here or in another process."""


def words_argument(rest: str) -> Callable[[Command], Command]:
    """Gives the command `words`, for `split_off_queue()`."""
    return click.argument("words", nargs=-1, metavar=f"[APP] {rest}")
