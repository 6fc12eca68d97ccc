"""The dashboard as a server of its own, behind a token."""

import hashlib
import ipaddress
import re
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route

from sqla_queue.dashboard.app import Dashboard
from sqla_queue.dashboard.csrf import is_same
from sqla_queue.dashboard.guard import refuse, set_cookie
from sqla_queue.dashboard.visit import Queues
from sqla_queue.errors import ArgumentError, QueueError

DEFAULT_PORT = 8321
_COOKIE = "sqla_queue_token"
_TOKEN = re.compile(r"[A-Za-z0-9_.~-]{16,}")
_AUTHORITY = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<name>[^:]*))(?::\d+)?")


def serve(
    queues: Queues,
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    read_only: bool = False,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
) -> None:
    """Print the dashboard's URL, and serve it until the process is interrupted.

    Port 0 takes any free one. The token is random unless given. The server answers to IP
    addresses, to `localhost`, to `host` and to the names in `allowed_hosts`.
    """
    host = host.strip().strip("[]")
    names = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
    gate = Gate(secrets.token_urlsafe(24) if token is None else token, [host, *names])
    app = gate.around(Dashboard(queues, authorize=gate.has_token, read_only=read_only))
    # An access log would hold the token, so there is none. The application's logging is left alone.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_config=None,
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        print(f"Dashboard: http://{_authority(listener)}{gate.root}?token={gate.token}", flush=True)
        uvicorn.Server(config).run([listener])


class Gate:
    """Lets in requests that carry the token and are addressed to this machine."""

    def __init__(self, token: str, hosts: Iterable[str]) -> None:
        if not _TOKEN.fullmatch(token):
            raise ArgumentError("The token needs at least 16 letters, digits, or any of _ . ~ -")
        self.token = token
        # Browsers send a cookie to every port of a host. Only a path that other servers on this
        # host cannot guess keeps the token's cookie from them.
        self.root = f"/{hashlib.sha256(token.encode()).hexdigest()[:12]}/"
        self._hosts = {"localhost", *map(_host_name, hosts)}

    def around(self, dashboard: Dashboard) -> Starlette:
        return Starlette(
            routes=[Route("/", self._enter), Mount(self.root, dashboard)],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._check)],
        )

    def has_token(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offers = [
            request.cookies.get(_COOKIE, ""),
            request.query_params.get("token", ""),
            bearer if scheme.lower() == "bearer" else "",
        ]
        return any(is_same(offer.strip(), self.token) for offer in offers)

    async def _check(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # Another site can point its own name at this machine (DNS rebinding). So only known names
        # are answered, and bare IP addresses, which cannot be rebound.
        host = _host_name(request.headers.get("host", ""))
        if host not in self._hosts and not _is_address(host):
            problem = "The dashboard does not answer to this name: add it with --allowed-host"
            return refuse(HTTPException(400, problem))
        if not self.has_token(request):
            problem = "Open the URL that the dashboard printed when it started: it holds the token"
            return refuse(HTTPException(401, problem, {"WWW-Authenticate": "Bearer"}))
        response = await call_next(request)
        if "token" in request.query_params:
            set_cookie(request, response, _COOKIE, self.token, self.root)
        return response

    async def _enter(self, request: Request) -> Response:
        return RedirectResponse(f"{self.root}?token={self.token}")


def _host_name(typed: str) -> str:
    """The bare host name in a Host header, a name or a URL."""
    authority = re.sub(r"^https?://|/$", "", typed.strip().lower())
    found = _AUTHORITY.fullmatch(authority)
    return (found["v6"] or found["name"] or "").rstrip(".") if found else authority


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _listen(host: str, port: int) -> socket.socket:
    # A socket would take an empty host to mean every interface.
    if not host:
        raise ArgumentError("The host is empty: give 127.0.0.1, or 0.0.0.0 for every interface")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise QueueError(
            f"The dashboard cannot listen on {host}, port {port}: {error}. "
            "Choose another host or port; port 0 takes any free one"
        ) from None


def _authority(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
