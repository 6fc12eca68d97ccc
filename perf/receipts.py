"""A table of the application's own. Peers import it too, so it is free of the library."""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

INSERT = "INSERT INTO receipts (n, text, copies) VALUES (%s, %s, 1)"


class Base(DeclarativeBase):
    pass


class Receipt(Base):
    __tablename__ = "receipts"

    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]
    text: Mapped[str]
    copies: Mapped[int] = mapped_column(default=1)
