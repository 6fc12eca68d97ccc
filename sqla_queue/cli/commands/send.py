"""`sqla-queue send`, which gives jobs a message for their `ctx.wait_for()`."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

import click
from sqlalchemy import and_
from sqlalchemy.orm import Session

from sqla_queue.cli.application import split_off_queue, words_argument
from sqla_queue.cli.output import confirm, exit_if_skipped, print_result, say
from sqla_queue.cli.parameters import assignments, filter_options, json_option, yes_option
from sqla_queue.cli.spelling import closest, warn_of_typos
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.queries.filters import Search
from sqla_queue.queries.parsing import key_from_text
from sqla_queue.queue import JobQueue
from sqla_queue.schema import columns_of

_FIELD = re.compile(r"\w+=")
_EXAMPLE = "sqla-queue send shop:jobs approved by=ops --to 42"


@click.command("send")
@words_argument("NAME [MESSAGE | FIELD=VALUE...]")
@click.option("--to", "ids", multiple=True, metavar="ID", help="The job. Repeatable.")
@filter_options
@yes_option
@json_option
def send_command(
    words: Sequence[str], ids: Sequence[str], search: Search, yes: bool, as_json: bool
) -> None:
    """Send a message to unfinished jobs, for their ctx.wait_for(NAME).

    A message or a field's value is JSON, or else text. For MESSAGE, - reads standard input.

    \b
    Examples:
      sqla-queue send shop:jobs approved by=ops --to 42
      sqla-queue send shop:jobs approved '{"by": "ops"}' --to 42 --to 43
      sqla-queue send shop:jobs reopened --task checkout --column tenant_id=7
    """
    queue, rest = split_off_queue(words)
    if not isinstance(queue, JobQueue):
        raise click.UsageError("Only the jobs of a JobQueue take messages")
    if not rest:
        raise click.UsageError(f"Name the message, as in: {_EXAMPLE}")
    if not ids and search == Search():
        raise click.UsageError(f"Say who gets it, with --to or a filter, as in: {_EXAMPLE}")
    c, name, message = columns_of(queue.model), rest[0], _message(rest[1:])
    keys = dict.fromkeys(key_from_text(c, typed)[0] for typed in ids)
    matches = queue.matching(**search.filter(c))
    with open_session(queue) as session:
        if keys:
            reached = {
                key: queue.send(session, name, message, to=and_(c.keys[0] == key, matches))
                for key in keys
            }
            count = sum(reached.values())
            skipped = {str(k): _why_not(session, queue, k) for k in keys if not reached[k]}
            _warn_of_typo(session, queue, name, next(iter(keys)))
        else:
            if not yes and (count := queue.send(session, name, message, to=matches)):
                session.rollback()  # that only counted them
                confirm(f"send {name!r} to {counted(count, 'job')}")
            count, skipped = queue.send(session, name, message, to=matches), {}
        session.commit()
    sentence = f"Sent {name!r} to {counted(count, 'job')}."
    print_result({"count": count, "skipped": skipped}, sentence, as_json=as_json)
    if not count:
        warn_of_typos(queue, search.task, search.queue)
    exit_if_skipped(skipped)


def _message(words: Sequence[str]) -> Any:
    if not words:
        return None
    if len(words) > 1 or _FIELD.match(words[0]):
        return {field: _value(typed) for field, typed in assignments(words).items()}
    return _value(sys.stdin.read().removesuffix("\n") if words[0] == "-" else words[0])


def _value(typed: str) -> Any:
    try:
        return json.loads(typed, parse_constant=str)
    except ValueError as error:
        # A job dies of a message that doesn't fit its type, so broken JSON must not go as text.
        if typed.lstrip().startswith(("{", "[", '"')):
            raise click.UsageError(f"{typed!r:.80} is not JSON: {error}") from None
        return typed


def _why_not(session: Session, queue: JobQueue, key: Any) -> str:
    job = queue.get(session, key)
    if job is None:
        return "does not exist"
    return f"is {job.status}" if job.status.is_final else "does not match the filter"


def _warn_of_typo(session: Session, queue: JobQueue, name: str, key: Any) -> None:
    """A name that the job doesn't wait for is no error, as a message may come before its wait."""
    job = queue.get(session, key)
    wait = job and job.waits_for
    if wait and wait.kind == "wait_for" and closest(name, [wait.name]):
        say(f"Warning: Job {key} waits for {wait.name!r}, not for {name!r}", stderr=True)
