"""The ASGI application: its routes, and what becomes of errors."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

from sqlalchemy.exc import SQLAlchemyError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from sqla_queue.dashboard.changes import CHANGES
from sqla_queue.dashboard.guard import Access, Authorize, Guard, ReadOnly
from sqla_queue.dashboard.pages import PAGES
from sqla_queue.dashboard.receipts import notice_of
from sqla_queue.dashboard.rendering import render
from sqla_queue.dashboard.schemas import choose_schema
from sqla_queue.dashboard.visit import Queues, Visit, sources_of
from sqla_queue.errors import ArgumentError, JobNotFound, QueueError
from sqla_queue.monitoring.formatting import describe_error

Views = Mapping[str, Callable[[Visit], Response]]


class Dashboard(Starlette):
    """The dashboard of one or more queues, to mount under any path of an ASGI application.

    `authorize` is called with every request. It returns `True` to let it in, `False` to refuse it,
    or a response to send instead, such as a redirect to a login page. `read_only` may be a function
    of the request too. Either function may be `async`.
    """

    def __init__(
        self, queues: Queues, *, authorize: Authorize, read_only: ReadOnly = False
    ) -> None:
        super().__init__(
            routes=[
                Mount("/-", StaticFiles(packages=[(__package__, "static")])),
                Route("/", partial(_answer, PAGES)),
                Route("/{table}", partial(_answer, PAGES)),
                Route("/{table}/{page:path}", partial(_answer, PAGES)),
                Route("/{table}/{page}", partial(_answer, CHANGES), methods=["POST"]),
            ],
            middleware=[Middleware(Guard, Access(authorize, read_only))],
        )
        self.state.sources = sources_of(queues)


def _answer(views: Views, request: Request) -> Response:
    sources, path = request.app.state.sources, request.path_params
    first = next(iter(sources.values()))
    table, has_schema, schema = path.get("table", first.slug).partition("@")
    view = views.get(path.get("page", "").rstrip("/"))
    with closing(Visit(request, sources.get(table, first))) as visit:
        try:
            if table not in sources or view is None:
                raise HTTPException(404, "The dashboard has no such page")
            if has_schema:
                visit.source = visit.source.narrowed(schema)
            if visit.source.needs_schema:
                if request.method == "POST":
                    raise ArgumentError("Choose a schema first")
                return choose_schema(visit)
            if "did" in visit.query:
                visit.notice = notice_of(visit)
            return view(visit)
        except HTTPException as error:
            return _problem(visit, error.status_code, "Not found", error.detail)
        except JobNotFound as error:
            return _problem(visit, 404, "No such job", describe_error(error))
        except ArgumentError as error:
            return _problem(visit, 400, "That did not work", describe_error(error))
        except (SQLAlchemyError, QueueError, OSError) as error:
            return _problem(visit, 503, "The database cannot answer", describe_error(error))


def _problem(visit: Visit, status: int, heading: str, problem: str) -> Response:
    will_pass = status == 503 and visit.request.method == "GET"
    response = render(visit, "problem", heading=heading, problem=problem, will_pass=will_pass)
    response.status_code = status
    return response
