"""A web dashboard: `serve()` runs it on its own, and `Dashboard` is an ASGI app to mount."""

from sqla_queue.errors import QueueError

try:
    from sqla_queue.dashboard.app import Dashboard
    from sqla_queue.dashboard.standalone import serve
except ModuleNotFoundError as error:
    raise QueueError(f"The dashboard needs {error.name}: install sqla-queue[dashboard]") from error

__all__ = ["Dashboard", "serve"]
