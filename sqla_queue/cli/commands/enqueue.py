"""`sqla-queue enqueue`, which reads a task's arguments from the command line."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

import click
import msgspec
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli.application import split_off_queue, words_argument
from sqla_queue.cli.output import enqueued, print_result
from sqla_queue.cli.parameters import (
    DURATION,
    POSITIVE_DURATION,
    assignments,
    column_option,
    json_option,
    run_at_option,
)
from sqla_queue.cli.spelling import closest, warn_of_typos
from sqla_queue.codec.arguments import ArgumentCodec
from sqla_queue.errors import Abort, ArgumentError, JobNotFound
from sqla_queue.jobs.rows import RowOptions
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.queries.filters import column_values
from sqla_queue.queries.parsing import key_from_text, value_from_text
from sqla_queue.queue import JobQueue
from sqla_queue.schema import columns_of
from sqla_queue.session import enqueue
from sqla_queue.task import Enqueueable


@click.command("enqueue")
@words_argument("TASK [NAME=VALUE]...")
@click.option(
    "--payload", metavar="JSON", help="The arguments as one object; - reads it from stdin."
)
@click.option("--named", is_flag=True, help="The task's code is elsewhere, so don't look for it.")
@click.option("--queue", "-q", help="Another queue than the task's.")
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--delay", type=DURATION, help="Run this much later, as in 5m.")
@run_at_option
@click.option("--expires", type=POSITIVE_DURATION, help="Cancel it unless it starts within this.")
@click.option("--max-attempts", type=click.IntRange(1), metavar="N", help="In place of the task's.")
@click.option("--unique", metavar="KEY", help="Unless a job with this key is waiting already.")
@click.option("--debounce", type=DURATION, help="Run this long after the key's latest request.")
@click.option("--debounce-max", type=DURATION, help="But no later than this after its first.")
@click.option("--serial", metavar="KEY", help="In turn with the other jobs of this key.")
@click.option("--after", type=int, multiple=True, metavar="ID", help="Once this job is done.")
@column_option("A value for one of the model's own columns")
@json_option
def enqueue_command(words: Sequence[str], named: bool, as_json: bool, **given: Any) -> None:
    """Add a job, or queue rows of a RowQueue by their ids.

    Each value is read as the task's annotation says. For a mapped instance, give its id.

    \b
    Examples:
      sqla-queue enqueue shop:jobs send_receipt order=42 --delay 5m
      sqla-queue enqueue shop:jobs resize --payload '{"sizes": [64, 128]}'
      sqla-queue enqueue shop:jobs ml.train --named epochs=3
      sqla-queue enqueue shop:emails 7 8 9
    """
    queue, rest = split_off_queue(words)
    options = {name: value for name, value in given.items() if value not in (None, ())}
    with open_session(queue) as session:
        if isinstance(queue, JobQueue):
            task = _task(queue, rest[0] if rest else "", named)
            document, message = _add_job(session, queue, task, rest[1:], options)
        else:
            document, message = _queue_rows(session, queue, rest, options)
    print_result(document, message, as_json=as_json)


def _add_job(
    session: Session,
    queue: JobQueue,
    task: Enqueueable[...],
    words: Sequence[str],
    options: dict[str, Any],
) -> tuple[object, str]:
    payload = options.pop("payload", "{}")
    payload = sys.stdin.buffer.read() if payload == "-" else payload
    arguments = _arguments_for(session, task, payload, assignments(words))
    columns = column_values(columns_of(queue.model), options.get("columns", ()))
    options["columns"] = {
        column.key: None if typed is None else value_from_text(column, typed)
        for column, typed in columns.items()
    }
    task = task.using(**options)
    handle = enqueue(session, task, **arguments)
    session.commit()
    warn_of_typos(queue, None, options.get("queue"))
    return enqueued(handle, is_debounced=task._options.get("debounce") is not None)


def _task(queue: JobQueue, name: str, is_elsewhere: bool) -> Enqueueable[...]:
    if task := queue._find(name):
        return task
    # A typo would make a job that never runs, so an unknown name has to be meant.
    if name and is_elsewhere:
        return queue.named(name)
    problem = (
        f"There is no task {name!r} (add --named if its code is elsewhere)"
        if name
        else "Name a task"
    )
    if meant := closest(name, queue.tasks):
        raise click.UsageError(f"{problem}. Did you mean {meant}?")
    raise click.UsageError(f"{problem}. The tasks are: {', '.join(sorted(queue.tasks)) or 'none'}")


def _queue_rows(
    session: Session, queue: BaseQueue, ids: Sequence[str], options: dict[str, Any]
) -> tuple[object, str]:
    c = columns_of(queue.model)
    if not ids or options.keys() - RowOptions.__optional_keys__:
        raise click.UsageError(
            f"{c.table.name} queues its own rows: give their ids, and no options but "
            "--priority, --delay, --run-at and --max-attempts"
        )
    keys = {key_from_text(c, typed): typed for typed in ids}
    for key, typed in keys.items():
        row = session.get(c.mapper, key)
        if row is None:
            raise JobNotFound(f"{c.table.name} has no row {typed}, so nothing was enqueued")
        enqueue(session, row, **options)
    session.commit()
    return {"count": len(keys)}, f"Enqueued {counted(len(keys), 'row')}."


def _arguments_for(
    session: Session, task: Enqueueable[...], payload: str | bytes, typed: Mapping[str, str]
) -> dict[str, Any]:
    """`payload` is a JSON object, and `typed` has further arguments as bare text."""
    codec = task._handler.codec
    try:
        arguments = json.loads(payload)
    except ValueError as error:
        raise ArgumentError(f"--payload is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ArgumentError('--payload takes an object of arguments, such as {"order": 42}')
    for name, text in typed.items():
        if name in arguments:
            raise codec.refusal(name, "was given twice")
        arguments[name] = _read(text, _annotation(codec, name))
    for name in codec.references.keys() & arguments.keys():
        try:
            key = msgspec.convert(arguments[name], _annotation(codec, name), strict=False)
            arguments[name] = codec.references[name].load(session, key)
        except msgspec.ValidationError as error:
            raise codec.refusal(name, f"takes an id: {error}") from None
        except Abort:
            raise codec.refusal(name, f"names a row that does not exist: {key}") from None
    return {name: codec.from_json(name, value) for name, value in arguments.items()}


def _annotation(codec: ArgumentCodec, name: str) -> Any:
    if name in codec.references:
        return codec.references[name].stored_type
    parameter = codec.parameters.get(name)
    return Any if not parameter or parameter.annotation is Parameter.empty else parameter.annotation


def _read(text: str, annotation: Any) -> Any:
    """Read a value as its annotation says, so that `zip=12345` stays text for a `str`.

    If that fails, or there is no annotation, the value is JSON, or else plain text.
    """
    if annotation is not Any:
        with suppress(msgspec.ValidationError, TypeError):
            return msgspec.convert(text, annotation, strict=False)
    with suppress(ValueError):
        return json.loads(text)
    return text
