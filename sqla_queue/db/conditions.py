"""An application's `where=`, split into its shape and its values.

A claim statement takes far longer to build than to run, so one is kept for each shape.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

from sqlalchemy import BindParameter, Grouping, TextClause, and_
from sqlalchemy.exc import ArgumentError as NotAnExpression
from sqlalchemy.sql.visitors import replacement_traverse

from sqla_queue.db.expressions import Condition
from sqla_queue.errors import ArgumentError
from sqla_queue.internals.expressions import renamed, shape_of


@dataclass(frozen=True)
class Filter:
    """A condition and its values. Filters of one shape are equal, and so share a statement."""

    shape: object = None
    conditions: tuple[Condition, ...] = field(default=(), compare=False)
    parameters: dict[str, Any] = field(default_factory=dict, compare=False)


def as_condition(where: Any) -> Condition:
    try:
        if not isinstance(where, bool):
            # Text is not bracketed by itself, and an OR in it would escape the claim's conditions.
            return and_(Grouping(where) if isinstance(where, TextClause) else where)
    except NotAnExpression:
        pass
    raise ArgumentError(
        f"where= takes one SQL condition, such as Email.region == 'eu', not {where!r:.80}. "
        "Combine several with and_()"
    )


def split(where: Any) -> Filter:
    if where is None:
        return Filter()
    numbers = count()

    def named(element: Any, **_: Any) -> Any:
        if isinstance(element, TextClause):  # its parameters are named in its text
            return element
        if not (isinstance(element, BindParameter) and element.unique):
            return None
        return renamed(element, f"where_{next(numbers)}")

    original = as_condition(where)
    condition = replacement_traverse(original, {}, named)
    shape, parameters = shape_of(condition) or (None, ())
    if shape is None or any(each.unique or each.required for each in parameters):
        return Filter(object(), (original,))  # equal to no other, so it gets its own statement
    return Filter(shape, (condition,), {each.key: each.effective_value for each in parameters})
