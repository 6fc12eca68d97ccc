"""The queues that a dashboard shows, and one request for a page of one of them."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any
from urllib.parse import quote, unquote, urlencode

from sqlalchemy.exc import DBAPIError
from starlette.datastructures import QueryParams
from starlette.requests import Request

from sqla_queue.base_queue import BaseQueue
from sqla_queue.db.settings import configure
from sqla_queue.errors import DefinitionError
from sqla_queue.monitoring.sessions import database_time, open_session
from sqla_queue.monitoring.tenants import has_schemas, in_schema
from sqla_queue.queries.parsing import key_as_text
from sqla_queue.queue import JobQueue
from sqla_queue.schema.columns import QueueColumns, columns_of
from sqla_queue.session import QueueSession

Queues = BaseQueue | Iterable[BaseQueue] | Mapping[str, BaseQueue]
"""One queue, several, or several by the names to show them under."""

_PASSING = ("token", "did")
# While a migration locks the table, waiting pages would take all of the server's threads.
_SETTINGS = {"lock_timeout": "5s"}


@dataclass(frozen=True)
class Source:
    slug: str
    name: str
    queue: BaseQueue
    schema: str | None = None
    """The tenant's, once one has been chosen."""

    @property
    def needs_schema(self) -> bool:
        return has_schemas(self.queue)

    def slug_in(self, schema: str) -> str:
        # The server decodes a path before it is routed, and a name may hold a slash.
        return f"{self.slug}@{quote(quote(schema, safe=''))}"

    def narrowed(self, quoted_schema: str) -> "Source":
        schema = unquote(quoted_schema)
        queue = in_schema(self.queue, schema)
        return Source(self.slug_in(schema), f"{self.name} in {schema}", queue, schema)

    @property
    def table_slug(self) -> str:
        return self.slug.partition("@")[0]

    @property
    def columns(self) -> QueueColumns:
        return columns_of(self.queue.model)

    @property
    def job_queue(self) -> JobQueue | None:
        """Only a `JobQueue` has tasks, named queues, schedules and topics."""
        return self.queue if isinstance(self.queue, JobQueue) else None

    @property
    def has_tasks(self) -> bool:
        return self.job_queue is not None


def sources_of(queues: Queues) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for name, queue in _named(queues):
        stem = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-") or "queue"
        endings = ("" if number == 1 else f"-{number}" for number in count(1))
        ending = next(ending for ending in endings if stem + ending not in sources)
        sources[stem + ending] = Source(stem + ending, name + ending, queue)
    return sources


def _named(queues: Queues) -> list[tuple[str, BaseQueue]]:
    given = queues.values() if isinstance(queues, Mapping) else queues
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(isinstance(queue, BaseQueue) for queue in listed):
        raise DefinitionError("The dashboard takes a JobQueue or a RowQueue, or a list of them")
    if isinstance(queues, Mapping):
        return [(str(name), queue) for name, queue in queues.items()]
    return [(queue.table.fullname, queue) for queue in dict.fromkeys(listed)]


@dataclass(frozen=True)
class Notice:
    tone: str
    text: str


@dataclass(frozen=True)
class Visitor:
    read_only: bool
    csrf: str
    form: QueryParams
    """Empty unless the request is a change."""


def root_of(request: Request) -> str:
    """Where the dashboard is mounted. Links name no host, so that they hold behind any proxy."""
    parts = request.scope.get("root_path", "").split("/")
    return "/" + "".join(f"{quote(part)}/" for part in parts if part)


class Visit:
    """One request for one queue: who asks, where the other pages are, and a session to use."""

    def __init__(self, request: Request, source: Source) -> None:
        self.request = request
        self.source = source
        self.sources: dict[str, Source] = request.app.state.sources
        self.visitor: Visitor = request.state.dashboard_visitor
        self.query = request.query_params
        self.root = root_of(request)
        self.once = secrets.token_hex(8)
        """Tells a second request from this page from the same request of a later one."""
        self.notice: Notice | None = None
        """What the change that led here did."""
        self._closing = ExitStack()

    @property
    def queue(self) -> BaseQueue:
        return self.source.queue

    @cached_property
    def session(self) -> QueueSession:
        return self._closing.enter_context(self.brief_session())

    @contextmanager
    def brief_session(self) -> Iterator[QueueSession]:
        with open_session(self.queue) as session:
            try:
                configure(session.connection(), _SETTINGS, local=True)
            except DBAPIError as error:
                # A connection that was cut while it lay in the pool says nothing of the database.
                if not error.connection_invalidated:
                    raise
                session.rollback()
                configure(session.connection(), _SETTINGS, local=True)
            yield session

    @cached_property
    def now(self) -> datetime:
        return database_time(self.session)

    def close(self) -> None:
        self._closing.close()

    def url(self, page: str = "", /, **query: Any) -> str:
        """A page of this queue. A list repeats its parameter, and `None` leaves it out."""
        given = {name: value for name, value in query.items() if value is not None}
        encoded = urlencode(given, doseq=True)
        return f"{self.root}{self.source.slug}/{quote(page)}{'?' * bool(encoded)}{encoded}"

    def job_url(self, job_id: object) -> str:
        # The id goes in the query, because a path cannot hold a key such as `..` or `a/b`.
        return self.url("job", id=key_as_text(job_id))

    @property
    def here(self) -> str:
        """This page, relative to `url()`, for a form to come back to."""
        page = self.request.path_params.get("page", "")
        kept = [item for item in self.query.multi_items() if item[0] not in _PASSING]
        return f"{page}?{urlencode(kept)}"
