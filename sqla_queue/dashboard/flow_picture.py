"""A flow as boxes and lines: a row for each stage, with its dead jobs on the left.

A flow may have thousands of jobs, so those of one stage, task and status share a box.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from sqla_queue.queries.flows import Flow, RelatedJob
from sqla_queue.status import Status

WIDTH, HEIGHT = 244, 68
_ACROSS, _DOWN = WIDTH + 12, HEIGHT + 36
_MOST_STAGES = 12
_MOST_BOXES = 8
"""Past this many in a row, the tasks of one status share a box too."""
_DEAD_APART = 3


@dataclass(frozen=True)
class Box:
    x: int
    y: int
    jobs: list[RelatedJob]

    @property
    def tasks(self) -> list[str | None]:
        return list(dict.fromkeys(job.task for job in self.jobs))


@dataclass(frozen=True)
class Picture:
    boxes: list[Box]
    lines: list[tuple[str, bool]]
    """Each one's SVG path, and whether it comes from a dead job."""
    width: int
    height: int
    stages_before: int
    stages_after: int
    """How many stages were left out."""
    box_size: tuple[int, int] = (WIDTH, HEIGHT)


def draw(flow: Flow, job_id: int) -> Picture:
    """Of a long flow, draw the stages from its first dead job on, or else those around `job_id`."""
    jobs = [(depth, job) for depth, stage in enumerate(flow.stages) for job in stage]
    dead = (depth for depth, job in jobs if job.status == Status.DEAD)
    focus = next(dead, next(depth for depth, job in jobs if job.id == job_id))
    first = max(0, min(focus - 1, len(flow.stages) - _MOST_STAGES))
    stages = flow.stages[first : first + _MOST_STAGES]
    boxes = [
        Box(column * _ACROSS, row * _DOWN, alike)
        for row, stage in enumerate(stages)
        for column, alike in enumerate(_shared_out(stage, job_id))
    ]
    places = {job.id: index for index, box in enumerate(boxes) for job in box.jobs}
    pairs = {
        (places[parent], place)
        for child, place in places.items()
        for parent in flow.parents.get(child, ())
        if parent in places
    }
    lines = [_line(boxes[above], boxes[below]) for above, below in sorted(pairs)]
    return Picture(
        boxes,
        sorted(lines, key=lambda line: line[1]),  # those of dead jobs are drawn on top
        width=max(box.x for box in boxes) + _ACROSS,
        height=boxes[-1].y + HEIGHT,
        stages_before=first,
        stages_after=len(flow.stages) - first - len(stages),
    )


def _shared_out(stage: list[RelatedJob], job_id: int) -> list[list[RelatedJob]]:
    """The job whose page this is, and the first dead ones, have a box to themselves."""
    apart = {job_id, *(job.id for job in stage[:_DEAD_APART] if job.status == Status.DEAD)}
    by_task = _grouped(stage, lambda job: job.id if job.id in apart else (job.status, job.task))
    if len(by_task) <= _MOST_BOXES:
        return by_task
    return _grouped(stage, lambda job: job.id if job.id in apart else job.status)


def _grouped(
    jobs: Iterable[RelatedJob], key: Callable[[RelatedJob], Hashable]
) -> list[list[RelatedJob]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return list(groups.values())


def _line(above: Box, below: Box) -> tuple[str, bool]:
    x, y, to_x = above.x + WIDTH // 2, above.y + HEIGHT, below.x + WIDTH // 2
    middle = below.y - (_DOWN - HEIGHT) // 2
    # A line that skips a stage runs down the gap between two columns, not behind their boxes.
    if below.y - above.y > _DOWN:
        gap = above.x + (WIDTH + _ACROSS) // 2
        way = f"V{y + 8}H{gap}V{middle}H{to_x}V{below.y}"
    else:
        way = f"C{x} {middle + 8} {to_x} {middle - 8} {to_x} {below.y}"
    return f"M{x} {y}{way}", above.jobs[0].status == Status.DEAD
