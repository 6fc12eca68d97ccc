"""A table with its own key and its own status column, turned into a queue by one mixin.

export DATABASE_URL=postgresql+psycopg://...
python examples/existing_table.py
"""

import os

from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from sqla_queue import QueueMixin, QueueSession, RowQueue


class Base(DeclarativeBase):
    pass


class Invoice(QueueMixin, Base):
    __tablename__ = "invoices"
    number: Mapped[str] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(default="draft")


engine = create_engine(os.environ["DATABASE_URL"])
Session = sessionmaker(engine, class_=QueueSession)
invoices = RowQueue(Invoice, Session)


@invoices.handler(max_attempts=3)
def send(invoice: Invoice) -> None:
    invoice.status = "sent"


def main() -> None:
    Base.metadata.create_all(engine)
    with Session.begin() as session:
        session.add_all(Invoice(number=number) for number in ("A-1", "A-2", "A-3"))

    with Session.begin() as session:  # a row is in the queue only once it is enqueued
        session.enqueue(session.get_one(Invoice, "A-2"))
    invoices.worker(burst=True).run()

    with Session() as session:
        for invoice in session.scalars(select(Invoice).order_by(Invoice.number)):
            print(invoice.number, invoice.status, invoice.queue_status)


if __name__ == "__main__":
    main()
