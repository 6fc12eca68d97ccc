"""The page, its stream of server-sent events, and a worker, in one process."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sqlalchemy import select
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from sqla_queue import listen

from .orders import CHANNEL, Base, Order, Session, engine, jobs, place

KEEP_ALIVE = 15
SHOWN = 50
LONGEST_ITEM = 100


async def page(request: Request) -> Response:
    return FileResponse(Path(__file__).with_name("page.html"))


async def order(request: Request) -> Response:
    item = (await request.body()).decode(errors="replace").strip()
    if not (0 < len(item) <= LONGEST_ITEM and item.isprintable()):
        return PlainTextResponse(f"An item is 1 to {LONGEST_ITEM} printable characters", 422)
    async with Session.begin() as session:
        await place(session, item)
    return Response(status_code=201)


async def updates(request: Request) -> Response:
    return StreamingResponse(stream(), media_type="text/event-stream")


async def stream() -> AsyncIterator[str]:
    # Listen first and read second, so that no change falls between the two.
    async with listen(engine, CHANNEL) as events:
        yield message(await latest_orders())
        while True:
            if (event := await events.get(KEEP_ALIVE)) is None:
                yield ": keeps proxies from hanging up\n\n"
            else:
                yield message(await latest_orders() if event.missed else [event.payload])


async def latest_orders() -> list[dict[str, object]]:
    async with Session() as session:
        orders = await session.scalars(select(Order).order_by(Order.id.desc()).limit(SHOWN))
        return [each.shown() for each in reversed(orders.all())]


def message(orders: list[dict[str, object]]) -> str:
    return f"data: {json.dumps(orders)}\n\n"


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with jobs.worker():
        yield
    await engine.dispose()


routes = [Route("/", page), Route("/orders", order, methods=["POST"]), Route("/updates", updates)]
app = Starlette(routes=routes, lifespan=lifespan)
