"""`sqla-queue retry`, `cancel` and `discard`, which pick jobs, ask and report in the same way."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import click
from rich.progress import track
from sqlalchemy.orm import Session

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import split_off_queue, words_argument
from sqla_queue.cli.output import confirm, exit_if_skipped, print_json, say
from sqla_queue.cli.parameters import filter_options, json_option, yes_option
from sqla_queue.cli.spelling import warn_of_typos
from sqla_queue.monitoring import consequences
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.job_changes import CANCEL, DISCARD, RETRY, JobChange
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.monitoring.tenants import label_of
from sqla_queue.queries.filters import JobFilter, Search
from sqla_queue.queries.parsing import key_as_text, key_from_text
from sqla_queue.schema import columns_of

BATCH = 1_000
"""The most jobs changed in one transaction, so that workers never wait long for a row's lock."""

# Finished steps are forgotten, and what they did is done again.
REWIND = replace(RETRY, applies_to="dead jobs", other_states=(), is_irreversible=True)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command the parameters that `change_jobs()` takes after `options`."""
    decorators: list[Callable[[Any], Any]] = [
        words_argument("[ID]..."),
        filter_options,
        click.option("--all", "everything", is_flag=True, help="Every job that it applies to."),
        click.option("--dry-run", is_flag=True, help="Count the jobs, and change nothing."),
        yes_option,
        json_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def change_jobs(
    change: JobChange,
    options: Mapping[str, Any],
    words: Sequence[str],
    search: Search,
    everything: bool,
    **flags: bool,
) -> None:
    """`options` are for the queue's method."""
    queue, ids = split_off_queue(words)
    if ids and everything:
        raise click.UsageError("Give ids or --all, not both")
    if not (ids or everything) and search == Search():
        raise click.UsageError(f"Say what to {change.verb}: ids, a filter such as --task, or --all")
    wanted = search.filter(columns_of(queue.model))
    with open_session(queue) as session:
        method = partial(change.method_of(queue), session, **options)
        method([])  # refuses bad options before anything is counted or asked
        _Run(change, method, queue, session, search, wanted, **flags).run(ids)
    warn_of_typos(queue, None, options.get("queue"))


def _change_command(change: JobChange, help_text: str) -> click.Command:
    @click.command(change.verb, help=help_text)
    @selection_options
    def command(**given: Any) -> None:
        change_jobs(change, {}, **given)

    return command


@dataclass
class _Run:
    """One call of a command that changes jobs."""

    change: JobChange
    method: Callable[..., int]
    queue: BaseQueue
    session: Session
    search: Search
    wanted: JobFilter
    dry_run: bool
    yes: bool
    as_json: bool
    running: int = 0
    """How many of the changed jobs have only been told to stop."""

    def run(self, ids: Sequence[str]) -> None:
        if list(ids) == ["-"]:
            changed, skipped = self._by_id([line.strip() for line in sys.stdin if line.strip()])
        else:
            changed, skipped = self._by_id(ids) if ids else (self._by_filter(), {})
        if self.as_json:
            print_json({"count": changed, "skipped": skipped, "dry_run": self.dry_run})
        elif self.dry_run:
            say(f"Would {self.change.verb} {counted(changed, 'job')}.")
        else:
            say(consequences.report(self.change, changed, self.running))
        if not changed:
            warn_of_typos(self.queue, self.search.task, self.search.queue)
        exit_if_skipped(skipped)

    def _by_id(self, ids: Sequence[str]) -> tuple[int, dict[str, str]]:
        keys = dict.fromkeys(key_from_text(columns_of(self.queue.model), typed) for typed in ids)
        if self._warn(list(keys)) and sys.stdin.isatty():
            self._confirm(len(keys))
        skipped = {key_as_text(key): self._why_not(key) for key in keys if not self._apply([key])}
        self._end_transaction()
        return len(keys) - len(skipped), skipped

    def _by_filter(self) -> int:
        change, status = self.change, self.wanted.get("status")
        if status and not change.fits(status):
            raise click.UsageError(
                f"Only {change.applies_to} can be {change.past}, not {status} ones"
            )
        # The ids are read before the user is asked, so jobs that arrive meanwhile are left alone.
        ids = [
            job_id
            for state in ([status] if status else change.usual_states)
            for job_id in self.queue.ids(self.session, **self.wanted | {"status": state})
        ]
        self._warn(ids)
        if self.dry_run and status not in change.other_states:
            return len(ids)
        if ids and change.is_irreversible:
            self._confirm(len(ids))
        changed, errors = 0, terminal.console(stderr=True)
        starts, is_quiet = range(0, len(ids), BATCH), len(ids) <= BATCH or not errors.is_terminal
        try:
            for start in track(starts, "Working", console=errors, transient=True, disable=is_quiet):
                # A flow falls apart as its jobs finish, so it is not looked at again.
                in_batch = self._apply(ids[start : start + BATCH], flow=None)
                self._end_transaction()
                changed += in_batch
        except BaseException:
            if changed and not self.dry_run:
                say(f"Stopped after {counted(changed, 'job')}.", stderr=True)
            raise
        return changed

    def _warn(self, ids: Sequence[Any]) -> bool:
        if warning := consequences.warning(self.change, self.queue, self.session, ids):
            say(f"Warning: {warning}", stderr=True)
        self.session.rollback()  # while the user is asked, a transaction would hold vacuum back
        return bool(warning)

    def _confirm(self, count: int) -> None:
        if not (self.yes or self.dry_run):
            confirm(f"{self.change.verb} {counted(count, 'job')} in {label_of(self.queue)}")

    def _apply(self, ids: Sequence[Any], **changed: Unpack[JobFilter]) -> int:
        count = self.method(ids, where=self.queue.matching(**self.wanted | changed))
        running = consequences.still_running(self.change, self.queue, self.session, ids)
        self.running += min(count, running)
        return count

    def _end_transaction(self) -> None:
        """Commit. A dry run that had to make the change to count its jobs rolls back instead."""
        if self.dry_run:
            self.session.rollback()
        else:
            self.session.commit()

    def _why_not(self, key: Any) -> str:
        job, change = self.queue.get(self.session, key), self.change
        if job is None:
            return "does not exist"
        if job.status in change.usual_states and any(self.wanted.values()):
            return "does not match the filter"
        return f"is {job.status}. Only {change.applies_to} can be {change.past}"


@click.command("retry")
@click.option("--from-step", metavar="NAME", help="Run this step and all later ones again.")
@selection_options
def retry_command(from_step: str | None, **given: Any) -> None:
    """Run dead jobs again, with a fresh set of attempts. Their finished steps are kept.

    A job that backs off after an error becomes due now, if you give its id or --status scheduled.

    \b
    Examples:
      sqla-queue retry shop:jobs 41 42
      sqla-queue retry shop:jobs 42 --from-step charge
      sqla-queue retry shop:jobs --task send_receipt --error timeout
      sqla-queue retry shop:jobs --flow 42
      sqla-queue retry shop:jobs --all
    """
    change_jobs(RETRY if from_step is None else REWIND, {"from_step": from_step}, **given)


cancel_command = _change_command(
    CANCEL,
    """Cancel unfinished jobs. Running ones are told to stop.

    \b
    Examples:
      sqla-queue cancel shop:jobs 42
      sqla-queue cancel shop:jobs --column tenant_id=7 --dry-run
      sqla-queue cancel shop:jobs --queue mail --status scheduled --yes
    """,
)


discard_command = _change_command(
    DISCARD,
    """Delete dead jobs for good.

    The rows of a RowQueue only leave the queue.

    \b
    Examples:
      sqla-queue discard shop:jobs 42
      sqla-queue discard shop:jobs --error "no longer exists"
    """,
)
