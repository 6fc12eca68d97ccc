"""`sqla-queue groups`, for the consumer groups of topics."""

from dataclasses import asdict

import click

from sqla_queue.base_queue import BaseQueue
from sqla_queue.cli import terminal
from sqla_queue.cli.application import queues_argument
from sqla_queue.cli.output import confirm, print_json, print_result
from sqla_queue.cli.parameters import json_option, yes_option
from sqla_queue.events.groups import GroupRecord
from sqla_queue.monitoring.formatting import counted, format_count, format_duration
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.monitoring.states import NO_WORKER_YET, Badge
from sqla_queue.monitoring.tenants import label_of
from sqla_queue.queue import JobQueue


@click.command("groups")
@queues_argument
@click.option("--remove", nargs=2, metavar="TOPIC GROUP", help="Remove a group and its jobs.")
@yes_option
@json_option
def groups_command(
    queues: list[BaseQueue], remove: tuple[str, str] | None, yes: bool, as_json: bool
) -> None:
    """List the consumer groups of topics with their lag, or remove one.

    \b
    Examples:
      sqla-queue groups shop:jobs
      sqla-queue groups shop:jobs --remove order.paid mail
    """
    job_queues = [queue for queue in queues if isinstance(queue, JobQueue)]
    if not job_queues:
        raise click.UsageError("Only a JobQueue has topics, and the application names none")
    if remove:
        _remove_group(job_queues, *remove, yes=yes, as_json=as_json)
        return
    groups = [(label_of(queue), each) for queue in job_queues for each in _groups_of(queue)]
    if as_json:
        print_json([{"table": table, **asdict(each)} for table, each in groups])
    else:
        columns = ["Topic", "Group", "Queue", "Backlog", "Lag", "Dead", ""]
        rows = [_group_row(each) for _, each in groups]
        terminal.print_table(columns, rows, empty="There are no consumer groups.")


def _groups_of(queue: JobQueue) -> list[GroupRecord]:
    with open_session(queue) as session:
        return queue.groups(session)


def _group_row(group: GroupRecord) -> list[object]:
    note = Badge("removed", "amber") if group.is_removed else NO_WORKER_YET
    return [
        group.topic,
        group.group,
        group.queue,
        format_count(group.backlog, group.is_estimate),
        format_duration(group.lag) if group.backlog else None,
        format_count(group.dead, group.is_estimate),
        None if group.is_registered else terminal.badge(note),
    ]


def _remove_group(
    queues: list[JobQueue], topic: str, group: str, *, yes: bool, as_json: bool
) -> None:
    found = [
        (queue, each)
        for queue in queues
        for each in _groups_of(queue)
        if (each.topic, each.group) == (topic, group)
    ]
    if len(found) > 1:
        raise click.UsageError(
            "Several queues have that group: name one, as in module:attribute or with --schema"
        )
    queue, record = found[0] if found else (queues[0], None)
    # An estimate of zero may have missed a few jobs, so it needs confirming too.
    if record and (record.backlog or record.dead or record.is_estimate) and not yes:
        left = counted(record.backlog + record.dead, "job", record.is_estimate)
        confirm(f"remove group {group} and drop its {left}")
    with open_session(queue) as session, session.begin():
        dropped = queue.remove_group(session, topic, group)
    sentence = f"Removed group {group} from {topic}, and dropped {counted(dropped, 'job')}."
    print_result({"topic": topic, "group": group, "dropped": dropped}, sentence, as_json=as_json)
