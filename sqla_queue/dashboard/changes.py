"""The changes that a form can ask for. `Guard` has already checked that they are allowed."""

from collections.abc import Callable
from functools import partial
from urllib.parse import quote, unquote

from starlette.datastructures import QueryParams
from starlette.responses import RedirectResponse, Response

from sqla_queue.dashboard import notices
from sqla_queue.dashboard.rendering import render
from sqla_queue.dashboard.search import UrlSearch
from sqla_queue.dashboard.visit import Visit
from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring.states import JOB_CHANGES, JobChange
from sqla_queue.queries.parsing import key_from_text

_PREVIEWED = 5


def _change_jobs(change: JobChange, visit: Visit) -> Response:
    """Change the jobs ticked as `job`, or else all that the search in `matching` finds."""
    form, queue, c = visit.visitor.form, visit.queue, visit.source.columns
    verb, apply = change.verb, change.method_of(queue)
    ask = partial(render, visit, "confirm", change=verb, back=_back(visit))
    if "matching" in form:
        search = UrlSearch.exact(QueryParams(form["matching"]))
        if search.status is None:
            raise ArgumentError(f"Choose the status of the jobs to {verb} first")
        wanted = search.filter(c)
        if "confirmed" not in form:
            found = queue.find(visit.session, limit=_PREVIEWED, **wanted)
            return ask(search=search, jobs=found.jobs, has_more=found.next_cursor is not None)
        return _done(visit, verb, apply(visit.session, where=queue.matching(**wanted)))

    keys = [key_from_text(c, unquote(each)) for each in form.getlist("job")]
    if not keys:
        raise ArgumentError(f"Select the jobs to {verb} first")
    if change.is_irreversible and "confirmed" not in form:
        jobs = [job for key in keys[:_PREVIEWED] if (job := queue.get(visit.session, key))]
        return ask(search=None, jobs=jobs, has_more=len(keys) > _PREVIEWED)
    return _done(visit, verb, apply(visit.session, keys))


def _change_queue(change: str, visit: Visit) -> Response:
    """Pause or resume the named queue in the form's `queue`, or else all of them."""
    name = visit.visitor.form.get("queue")
    operation = visit.queue.pause if change == "pause" else visit.queue.resume
    operation(visit.session, name and unquote(name))
    return _done(visit, change, 1)


def _done(visit: Visit, change: str, count: int) -> Response:
    visit.session.commit()
    back = _back(visit)
    if change == "discard" and back.startswith(visit.url("job") + "?"):  # that page is gone
        back = visit.url("dead") + "?"
    return RedirectResponse(f"{back}{'&' * (back[-1] != '?')}{notices.query(change, count)}", 303)


def _back(visit: Visit) -> str:
    """The page to return to. A form could name any URL, so only this queue's pages are built."""
    page, _, query = visit.visitor.form.get("back", "").partition("?")
    return f"{visit.url(page if page.isalpha() else '')}?{quote(query, safe='=&%+')}"


CHANGES: dict[str, Callable[[Visit], Response]] = {
    **{change.verb: partial(_change_jobs, change) for change in JOB_CHANGES},
    **{change: partial(_change_queue, change) for change in ("pause", "resume")},
}
