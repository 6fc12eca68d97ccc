"""Routing: giving a job its task's queue and priority, where its row names none.

Plain SQL and `jobs.named()` cannot know them. The two columns therefore default to `NO_QUEUE` and
`NO_PRIORITY`, which nobody can ask for, so such jobs stand in lanes of their own. Workers claim
nothing from those lanes. Any worker that has a job's task moves it on, whichever queues it serves.

Until then a job counts as one of the default queue with priority 0, and the claim API, which knows
no tasks, takes it as that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    FromClause,
    ScalarSelect,
    SelectBase,
    case,
    func,
    or_,
)
from sqlalchemy.sql.visitors import replacement_traverse

from sqla_queue.db.expressions import Condition, Values, constant
from sqla_queue.options import NO_PRIORITY, NO_QUEUE
from sqla_queue.schema.columns import JobColumns


class Route(NamedTuple):
    queue: str
    priority: int


def is_unrouted(source: FromClause) -> Condition:
    """For jobs, or for their lanes."""
    return or_(source.c.queue == constant(NO_QUEUE), source.c.priority == constant(NO_PRIORITY))


def routed(c: JobColumns, routes: Mapping[str, Route]) -> Values:
    """The queue and priority that a job belongs in, given the route of its task."""
    of_task = [(c.task == constant(name), route) for name, route in routes.items()]
    queue = case(*((is_it, constant(route.queue)) for is_it, route in of_task))
    priority = case(*((is_it, constant(route.priority)) for is_it, route in of_task))
    return {
        c.queue: case((c.queue == constant(NO_QUEUE), queue), else_=c.queue),
        c.priority: case((c.priority == constant(NO_PRIORITY), priority), else_=c.priority),
    }


def priority_in(source: FromClause) -> ColumnElement[int]:
    return func.coalesce(func.nullif(source.c.priority, constant(NO_PRIORITY)), constant(0))


def as_defaults(c: JobColumns, source: FromClause) -> Values:
    """The queue and priority of the jobs or lanes in `source`, for whoever knows no tasks."""
    return {c.queue: c.queue_in(source), c.priority: priority_in(source)}


def seen_as_defaults(c: JobColumns, lanes: FromClause, where: Sequence[Condition]) -> list[Any]:
    """An application's conditions, reading the queue and the priority `as_defaults()`.

    They are read from the job's lane, so that the planner can still skip a whole lane.
    """
    stand_ins = {column.key: value for column, value in as_defaults(c, lanes).items()}

    def replace(element: Any, **_: Any) -> Any:
        if isinstance(element, SelectBase | ScalarSelect):
            return element
        is_own = isinstance(element, Column) and element.table is c.table
        return stand_ins.get(element.key) if is_own else None

    return [replacement_traverse(each, {}, replace) for each in where]
