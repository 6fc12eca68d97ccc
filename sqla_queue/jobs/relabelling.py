"""Moving due jobs to the lanes that they belong in.

A job that was delayed, or inserted by plain SQL, has no label yet. Others have the label of an
earlier version of their task. During a deploy, workers of both versions would move those back and
forth. So while a live worker labels a task differently, its jobs are only moved out of lanes that
they share. Each worker then picks its own lane's jobs out from among the others.
"""

import json
from collections.abc import Sequence

from sqlalchemy import CTE, ColumnElement, FromClause, and_, cast, exists, func, or_, select
from sqlalchemy.dialects.postgresql import JSONB

from sqla_queue.db import registry
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import (
    AnySelect,
    Condition,
    constant,
    epoch,
    one_of,
    update_queue,
)
from sqla_queue.jobs.claim import is_picked, pick
from sqla_queue.jobs.labels import Labelling, holds_one_task
from sqla_queue.jobs.presence import is_alive

RELABEL_BATCH = 5_000


def is_mislabelled(labelling: Labelling) -> Condition:
    """Whether a job is in the wrong lane, and this worker may move it."""
    c = labelling.columns
    needs_own_lane = one_of(c.task, labelling.own_lanes) & ~holds_one_task(c)
    may_move = or_(c.lane_label == constant(""), needs_own_lane, ~_is_disputed(labelling))
    return and_(labelling.expression() != c.lane_label, may_move)


def _is_disputed(labelling: Labelling) -> Condition:
    """Whether a live worker that runs the job's task labels it by another rule."""
    c, entry = labelling.columns, labelling.columns.registry.c

    def rule_in(rules: ColumnElement[object]) -> ColumnElement[object]:
        return func.coalesce(rules.op("->")(c.task), rules.op("->")(constant("")))

    theirs = entry.data.op("->")(constant("label_rules"))
    ours = cast(constant(json.dumps(labelling.rules)), JSONB)
    return (
        exists()
        .where(
            entry.kind == constant(registry.Kind.WORKER),
            is_alive(c),
            func.jsonb_exists(entry.data.op("->")(constant("tasks")), c.task),
            rule_in(theirs).is_distinct_from(rule_in(ours)),
        )
        .correlate(c.table)
    )


def pick_mislabelled(labelling: Labelling, lanes: FromClause, where: Sequence[Condition]) -> CTE:
    """Lock a batch of the due jobs in these lanes that belong in another."""
    wrong = [*where, is_mislabelled(labelling)]
    return pick(labelling.columns, lanes, wrong, constant(RELABEL_BATCH), despite_duplicates=True)


def relabel(labelling: Labelling, picked: CTE) -> AnySelect:
    """Move the picked jobs to the lanes that they belong in.

    Selects each of those lanes, with the earliest due time that was moved to it.
    """
    c = labelling.columns
    moved = (
        update_queue(c, {c.lane_label: as_subquery(labelling.expression())})
        .where(is_picked(c, picked))
        # Citus joins by address only within one CTE.
        .add_cte(picked, nest_here=True)
        .returning(c.lane_id.label("lane_id"), c.run_at)
        .cte("_moved")
    )
    return select(moved.c.lane_id, epoch(func.min(moved.c.run_at))).group_by(moved.c.lane_id)
