"""A change to jobs, from choosing them to carrying it out.

The jobs are fixed when they are chosen. So a confirmation changes those that it counted, and none
that began to match while it was shown.
"""

from typing import Any, Unpack
from urllib.parse import unquote

import msgspec
from sqlalchemy import or_, select
from starlette.datastructures import QueryParams

from sqla_queue.dashboard.search import UrlSearch
from sqla_queue.dashboard.visit import Notice, Visit
from sqla_queue.db.expressions import Condition
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring import consequences
from sqla_queue.monitoring.formatting import counted
from sqla_queue.monitoring.job_changes import JOB_CHANGES, RETRY, JobChange
from sqla_queue.queries.filters import JobFilter
from sqla_queue.queries.parsing import checked_text, key_as_text, key_from_text
from sqla_queue.queries.selection import selection
from sqla_queue.schema.columns import Key

MOST_JOBS = 20_000
"""A plan is one entry in the registry, made while a page loads and carried out in one commit."""

_CHANGES = {each.verb: each for each in JOB_CHANGES}


class Plan(msgspec.Struct):
    verb: str
    ids: list[int | str]
    """Whole numbers stay as they are, since so many keys are slow to read back from text."""
    matching: str | None = None
    """The search that found the jobs, unless they were ticked."""
    has_more: bool = False
    unfit: int = 0
    """How many ticked jobs were left out, because the change does not apply to them."""
    options: dict[str, Any] = {}
    """For the queue's method."""

    @property
    def change(self) -> JobChange:
        return _CHANGES[self.verb]

    @property
    def search(self) -> UrlSearch | None:
        return None if self.matching is None else UrlSearch.exact(QueryParams(self.matching))

    @property
    def needs_confirming(self) -> bool:
        return bool(self.ids and (self.change.is_irreversible or self.matching or self.options))

    def keys(self, visit: Visit) -> list[Key]:
        c = visit.source.columns
        return [(each,) if isinstance(each, int) else key_from_text(c, each) for each in self.ids]

    def condition(self, visit: Visit, **changed: Unpack[JobFilter]) -> Condition:
        """What a job must meet, both when it is chosen and when it is changed."""
        if search := self.search:
            return visit.queue.matching(**search.filter(visit.source.columns) | changed)
        return or_(*(visit.queue.matching(status=each) for each in self.change.usual_states))

    def carry_out(self, visit: Visit, **typed: Any) -> Notice:
        change, queue, keys = self.change, visit.queue, self.keys(visit)
        # A flow falls apart as its jobs finish, so it is not looked at again.
        apply, where = change.method_of(queue), self.condition(visit, flow=None)
        changed = apply(visit.session, keys, where=where, **self.options, **typed) if keys else 0
        if not changed:
            return Notice("amber", f"Nothing was {change.past}. Only {change.applies_to} can be.")
        running = min(changed, consequences.still_running(change, queue, visit.session, keys))
        text = consequences.report(change, changed, running)
        if left := len(keys) - changed + self.unfit:
            text += f" Left {counted(left, 'job')} alone, to which that does not apply now."
        if self.has_more:
            text += " More jobs match."
        return Notice("amber" if running or left or self.has_more else "green", text)


def plan_of(change: JobChange, visit: Visit) -> Plan:
    """Plan a change to all that the form's `matching` finds, or else to those ticked as `job`."""
    form, c = visit.visitor.form, visit.source.columns
    plan, ticked = Plan(change.verb, [], form.get("matching")), None
    if search := plan.search:
        if search.status is None or not change.fits(search.status):
            raise ArgumentError(
                f"Choose a status first: only {change.applies_to} can be {change.past}"
            )
    elif not (ticked := {key_from_text(c, unquote(each)) for each in form.getlist("job")}):
        raise ArgumentError(f"Select the jobs to {change.verb} first")
    if change is RETRY and "from_step" in form:
        plan.options = {"from_step": checked_text(unquote(form["from_step"]), "from_step")}
    chosen = selection(visit.session, c, ticked, plan.condition(visit))
    keys = select(*c.keys).where(*chosen).order_by(*c.keys).limit(MOST_JOBS + 1)
    found = connection_for(visit.session, c).execute(keys).all()
    ids = (key[0] if len(key) == 1 else tuple(key) for key in found[:MOST_JOBS])
    plan.ids = [each if type(each) is int else key_as_text(each) for each in ids]
    plan.has_more, plan.unfit = len(found) > MOST_JOBS, len(ticked) - len(found) if ticked else 0
    return plan
