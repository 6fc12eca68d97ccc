"""The business code. Each change and its events commit together."""

import os
from dataclasses import dataclass

from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import AsyncContext, AsyncQueueSession, JobMixin, JobQueue

CHANNEL = "orders"


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "live_order_jobs"


class Order(Base):
    __tablename__ = "live_orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    status: Mapped[str]

    def shown(self) -> dict[str, object]:
        return {"id": self.id, "item": self.item, "status": self.status}


@dataclass
class OrderPlaced:
    order_id: int


url = make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = create_async_engine(url)
Session = async_sessionmaker(engine, class_=AsyncQueueSession)
jobs = JobQueue(Job, Session)
order_placed = jobs.topic("order.placed", OrderPlaced)


async def place(session: AsyncQueueSession, item: str) -> None:
    order = Order(item=item, status="placed")
    session.add(order)
    await session.flush()
    session.publish(CHANNEL, order.shown())  # for whoever is watching now
    session.publish(order_placed, OrderPlaced(order.id))  # for the warehouse, even if it is down


@order_placed.subscriber(group="warehouse")
async def pack(ctx: AsyncContext, event: OrderPlaced) -> None:
    await advance(ctx.session, event.order_id, "packed")
    ctx.session.enqueue(ship.using(delay=1), event.order_id)


@jobs.task
async def ship(ctx: AsyncContext, order_id: int) -> None:
    await advance(ctx.session, order_id, "shipped")


async def advance(session: AsyncQueueSession, order_id: int, status: str) -> None:
    order = await session.get_one(Order, order_id)
    order.status = status
    session.publish(CHANNEL, order.shown())
