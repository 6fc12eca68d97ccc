"""The shop's tables. The revisions in alembic/ create them."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import JobMixin


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"

    name: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]
    stock: Mapped[int]


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    store: Mapped[str]
    email: Mapped[str]
    card: Mapped[str]
    product_name: Mapped[str] = mapped_column(ForeignKey("products.name"))
    quantity: Mapped[int]
    cents: Mapped[int]
    paid: Mapped[bool] = mapped_column(default=False)
    receipt_sent: Mapped[bool] = mapped_column(default=False)
    shipped: Mapped[bool] = mapped_column(default=False)


class Job(JobMixin, Base):
    __tablename__ = "jobs"

    store: Mapped[str | None]
