"""Aliases: the former names of a task, under which its jobs may still wait.

Such jobs are never renamed, and keep the lanes of their old name. So workers from before the rename
can still run them, and agree with newer workers on where they belong.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, Text, select, text, true

from sqla_queue import options as check
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, constant
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.insert import JobValues
from sqla_queue.schema.columns import JobColumns, per_model
from sqla_queue.schema.indexes import HOLDS_UNIQUE_KEY


def checked_aliases(name: str, given: object) -> tuple[str, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise ArgumentError(f"aliases= takes a list of names, as in aliases=[{given!r:.80}]")
    aliases = tuple(dict.fromkeys(check.name(each, "An alias") for each in given))
    if name in aliases:
        raise ArgumentError(f"Task {name!r} has its own name in aliases=: list only former names")
    return aliases


def use_names_of_duplicates(
    connection: Connection, c: JobColumns, aliases: Sequence[str], rows: list[JobValues]
) -> None:
    """Give a new unique job a former name if its key is held under that, so that the two meet.

    Should that job start meanwhile, the new one is stored under the former name, and runs as well.
    """
    wanted = {"aliases_name": aliases, "keys_key": {values["unique_key"] for _, values in rows}}
    held = {key: name for name, key in connection.execute(_held_keys(c), wanted)}
    for _, values in rows:
        values["task"] = held.get(values["unique_key"], values["task"])


@per_model
def _held_keys(c: JobColumns) -> AnySelect:
    aliases, keys = unnest("aliases", {"name": Text()}), unnest("keys", {"key": Text()})
    held = (
        select(c.task, c.unique_key)
        .where(c.task == aliases.c.name, c.unique_key == keys.c.key, text(HOLDS_UNIQUE_KEY))
        .limit(constant(1))
        .lateral("_held")
    )
    return select(held).select_from(aliases.join(keys, true()).join(held, true()))
