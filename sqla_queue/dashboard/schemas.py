"""The choice of a tenant's schema, for a queue with `schemas=`."""

from starlette.responses import Response

from sqla_queue.dashboard.rendering import render
from sqla_queue.dashboard.visit import Visit
from sqla_queue.monitoring.tenants import schemas_of

_LISTED = 500


def choose_schema(visit: Visit) -> Response:
    typed = visit.query.get("schema", "").strip()
    found = [name for name in schemas_of(visit.queue) if typed.casefold() in name.casefold()]
    found.sort(key=lambda name: name.casefold() != typed.casefold())
    return render(visit, "schemas", typed=typed, schemas=found[:_LISTED], count=len(found))
