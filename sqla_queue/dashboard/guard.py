"""Who may look, and who may change things. Every request passes here, for static files too.

The application decides, through `authorize=` and `read_only=`. Any doubt is a refusal.
"""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

from sqla_queue.dashboard import csrf
from sqla_queue.dashboard.visit import Visitor, root_of
from sqla_queue.errors import DefinitionError

Verdict = bool | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]
ReadOnly = bool | Callable[[Request], bool | Awaitable[bool]]

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, our own forms would have Origin: null
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    authorize: Authorize
    read_only: ReadOnly

    def __post_init__(self) -> None:
        if not callable(self.authorize):
            raise DefinitionError(
                "authorize= takes a function of the request that returns True for those who may "
                "see the jobs. For a dashboard that guards itself with a token, use serve()"
            )
        if not callable(self.read_only) and not isinstance(self.read_only, bool):
            raise DefinitionError("read_only= takes True, False or a function of the request")

    async def refusal(self, request: Request) -> Response | None:
        """`None` if the visitor may look. Otherwise the application's own response, or a 403."""
        verdict = await _ask(self.authorize, request)
        if isinstance(verdict, Response):
            return verdict
        if verdict is None or not _boolean(verdict, "authorize"):
            raise HTTPException(403, "You are not allowed to see this dashboard")
        return None

    async def is_read_only(self, request: Request) -> bool:
        if isinstance(self.read_only, bool):
            return self.read_only
        return _boolean(await _ask(self.read_only, request), "read_only")


async def _ask(function: Callable[[Request], object], request: Request) -> object:
    # The application's function may query a database, which must not block the event loop.
    answer = await run_in_threadpool(function, request)
    return await answer if inspect.isawaitable(answer) else answer


def _boolean(answer: object, option: str) -> bool:
    # Only a bool is accepted, because an uncalled method, an anonymous user and the string "false"
    # are all truthy, and would let everybody in.
    if not isinstance(answer, bool):
        raise DefinitionError(
            f"The dashboard's {option}= returned a {type(answer).__name__}, not True or False"
        )
    return answer


class Guard(BaseHTTPMiddleware):
    """Refuses a request, or leaves a `Visitor` in its state."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        super().__init__(app)
        self._access = access

    async def dispatch(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        try:
            if (refusal := await self._access.refusal(request)) is not None:
                return refusal
            visitor = request.state.dashboard_visitor = await self._visitor(request)
        except HTTPException as error:
            return refuse(error)
        # Routing adds to the request's root path, so it is read first.
        root = root_of(request)
        response = await call_next(request)
        response.headers.update(HEADERS)
        if "etag" in response.headers:  # a static file
            response.headers["Cache-Control"] = "private, no-cache"
        if visitor.csrf != request.cookies.get(csrf.COOKIE):
            set_cookie(request, response, csrf.COOKIE, visitor.csrf, root)
        return response

    async def _visitor(self, request: Request) -> Visitor:
        read_only = await self._access.is_read_only(request)
        form = QueryParams()
        if request.method not in ("GET", "HEAD"):
            if read_only:
                raise HTTPException(403, "This dashboard is read-only")
            form = await csrf.own_form(request)
        return Visitor(read_only, csrf.secret_for(request), form)


def refuse(error: HTTPException) -> Response:
    """Answer in plain text, because a visitor who is refused cannot load the style sheet either."""
    headers = {**HEADERS, **(error.headers or {})}
    return PlainTextResponse(f"{error.detail}\n", error.status_code, headers)


def set_cookie(request: Request, response: Response, name: str, value: str, path: str) -> None:
    is_https = request.scope["scheme"] == "https"
    response.set_cookie(name, value, path=path, httponly=True, samesite="lax", secure=is_https)
