"""Who may look, and who may change things. The application decides; any doubt is a refusal."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from sqla_queue.errors import DefinitionError

Verdict = bool | Response | None
Authorize = Callable[[Request], Verdict | Awaitable[Verdict]]
ReadOnly = bool | Callable[[Request], bool | Awaitable[bool]]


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
        """`None` for a visitor who may look, or the application's own answer, such as a login."""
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
    answer = await run_in_threadpool(function, request)  # it may well query a database
    return await answer if inspect.isawaitable(answer) else answer


def _boolean(answer: object, option: str) -> bool:
    # An uncalled method, an anonymous user and the string "false" are all truthy.
    if not isinstance(answer, bool):
        raise DefinitionError(
            f"The dashboard's {option}= returned a {type(answer).__name__}, not True or False"
        )
    return answer
