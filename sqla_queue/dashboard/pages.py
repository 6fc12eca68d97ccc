"""The pages. Each asks the queue's own operations, and hands the answers to its template."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from heapq import nlargest
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from sqla_queue.dashboard import charts, flow_picture
from sqla_queue.dashboard.confirming import confirm
from sqla_queue.dashboard.rendering import render
from sqla_queue.dashboard.search import UrlSearch, column_names
from sqla_queue.dashboard.tasks import tasks
from sqla_queue.dashboard.visit import Visit
from sqla_queue.errors import ArgumentError, JobNotFound
from sqla_queue.jobs.pause import ALL_QUEUES
from sqla_queue.monitoring.doctor import diagnose
from sqla_queue.monitoring.named_queues import declared_queues, unworked_queues, with_all_queues
from sqla_queue.queries.activity import Activity
from sqla_queue.queries.parsing import key_from_text
from sqla_queue.queue import JobQueue

PAGE_SIZE = 50
_QUEUES = 100
_SCHEDULES = 100
_DEAD_GROUPS = 25
_RELATIVES = 10


def overview(visit: Visit) -> Response:
    queue, task = (visit.query.get(name, "").strip() or None for name in ("queue", "task"))

    def chart() -> tuple[float, Activity]:
        with visit.brief_session() as session:
            activity_over = partial(visit.queue.activity, session, queue=queue, task=task)
            return charts.read_activity(visit.query.get("period", ""), activity_over)

    # The charts and the counts are read at the same time. Each gives its connection back before it
    # waits for the other, so many visitors at once cannot deadlock on the pool.
    with ThreadPoolExecutor(1) as thread, visit.brief_session() as session:
        charting = thread.submit(chart)
        now = with_all_queues(visit.queue, session, visit.queue.overview(session))
        unworked = unworked_queues(visit.queue, session, now)
    period, activity = charting.result()
    fullest = nlargest(_QUEUES, now.depths, lambda each: (each.is_paused, each.due + each.dead))
    return render(
        visit,
        "overview",
        overview=now,
        listed=sorted(fullest, key=lambda each: each.queue),
        queue_count=len(now.depths),
        unworked=[each for each in fullest if each.queue in unworked],
        all_paused=ALL_QUEUES in now.paused,
        trends=charts.trends(activity),
        activity=activity,
        periods=charts.PERIODS,
        period=period,
        charted={"queue": queue, "task": task},
    )


def jobs(visit: Visit) -> Response:
    search, queue = UrlSearch.typed(visit.query), visit.queue
    found, problem = None, None
    try:
        wanted, cursor = search.filter(visit.source.columns), visit.query.get("cursor")
        found = queue.find(visit.session, limit=PAGE_SIZE, cursor=cursor, steps=False, **wanted)
    except ArgumentError as error:  # shown beside the form, where it can be mended
        problem = str(error)
    declared = visit.source.job_queue.tasks if visit.source.job_queue else {}
    response = render(
        visit,
        "jobs",
        search=search,
        found=found,
        problem=problem,
        columns=column_names(visit.source.columns),
        tasks=sorted(declared),
        queues=sorted(declared_queues(queue)),
    )
    response.status_code = 400 if problem else 200
    return response


def job(visit: Visit) -> Response:
    typed = visit.query.get("id", "")
    key = key_from_text(
        visit.source.columns, typed.lstrip("# ") if visit.source.has_tasks else typed
    )
    record = visit.queue.get(visit.session, key)
    if record is None:
        raise JobNotFound(
            f"{visit.source.name} has no job {typed:.80}. "
            "It may have been discarded, or be older than the history that is kept"
        )
    related = visit.queue.dependencies(visit.session, key, limit=_RELATIVES)
    flow = visit.queue.flow(visit.session, key) if related.parents or related.children else None
    is_paused = not {record.queue, ALL_QUEUES}.isdisjoint(visit.queue.paused(visit.session))
    drawn = {"flow": flow, "picture": flow and flow_picture.draw(flow, record.id)}
    return render(visit, "job", job=record, related=related, is_paused=is_paused, **drawn)


def dead(visit: Visit) -> Response:
    typed = visit.query.get("page", "1").strip()
    if not (typed.isdecimal() and len(typed) < 9 and (page := int(typed))):
        raise ArgumentError(f"Pages are numbered from 1, so there is no page {typed!r:.80}")
    offset = (page - 1) * _DEAD_GROUPS
    groups = visit.queue.dead_letters(visit.session, limit=_DEAD_GROUPS, offset=offset)
    pages = math.ceil(groups.groups / _DEAD_GROUPS)
    return render(visit, "dead", groups=groups, page=page, pages=pages)


def workers(visit: Visit) -> Response:
    found = visit.queue.workers(visit.session)
    return render(visit, "workers", workers=sorted(found, key=lambda worker: not worker.is_alive))


def schedules(visit: Visit) -> Response:
    wanted: dict[str, Any] = {flag: True for flag in ("overdue", "failing") if flag in visit.query}
    wanted["name"], after = visit.query.get("name", "").strip() or None, visit.query.get("after")
    found = _job_queue(visit).schedules(visit.session, after=after, limit=_SCHEDULES + 1, **wanted)
    counts = visit.queue.schedule_counts(visit.session)
    page = {"schedules": found[:_SCHEDULES], "has_more": len(found) > _SCHEDULES}
    return render(visit, "schedules", **page, counts=counts, wanted=wanted)


def topics(visit: Visit) -> Response:
    queue = _job_queue(visit)
    groups = queue.groups(visit.session)
    names = sorted({*queue.topics, *(group.topic for group in groups)})
    by_topic = {name: [group for group in groups if group.topic == name] for name in names}
    return render(visit, "topics", topics=by_topic)


def doctor(visit: Visit) -> Response:
    return render(visit, "doctor", diagnosis=diagnose(visit.session, visit.queue))


def _job_queue(visit: Visit) -> JobQueue:
    if visit.source.job_queue is None:
        raise HTTPException(404, "Only a JobQueue has schedules and topics")
    return visit.source.job_queue


PAGES: dict[str, Callable[[Visit], Response]] = {
    "": overview,
    "confirm": confirm,
    **{
        page.__name__: page for page in (jobs, job, tasks, dead, workers, schedules, topics, doctor)
    },
}
