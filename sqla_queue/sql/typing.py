"""Types for statements and rows of any width, which SQLAlchemy 2.0 and 2.1 spell differently."""

from typing import TYPE_CHECKING, Any

from sqlalchemy import Row, Select

if TYPE_CHECKING:
    AnySelect = Select[*tuple[Any, ...]]
    AnyRow = Row[*tuple[Any, ...]]
else:
    AnySelect, AnyRow = Select, Row
