"""Loading the row arguments of many jobs with one SELECT for each model.

The SELECT gives plain values, from which each job makes instances of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Executable, and_, select, type_coerce
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from sqla_queue.handling.models import ConvertedByJob, Model
from sqla_queue.handling.row_arguments import RowArgument
from sqla_queue.sql.arrays import unnest
from sqla_queue.sql.keys import looks_up

Values = dict[RowArgument, Sequence[Any]]


def can_share(model: Model) -> bool:
    return model.is_one_row and not model.runs_code_on_load


def fetch(connection: Connection, rows: Sequence[RowArgument]) -> Values:
    """Jobs that name the same row each get a copy, since a JSON value can be changed in place."""
    rows_of = defaultdict(list)
    found: Values = {}
    for row in rows:
        rows_of[row.model].append(row)
    for model, alike in rows_of.items():
        parts = enumerate(zip(*(row.key for row in alike), strict=True))
        keys = {f"wanted_key{index}": list(part) for index, part in parts}
        for values in connection.execute(_select(model), keys).all():
            found[alike[values[0] - 1]] = values[1:]
    return found


def build(session: Session, row: RowArgument, values: Sequence[Any]) -> None:
    """Give the row the instance that a query of `session` would have made of these values."""
    model, mapper = row.model, row.model.mapper
    instance = mapper.class_manager.new_instance()
    state, attributes = instance_state(instance), vars(instance)
    attributes.update(zip(model.loaded, values, strict=True))
    for key in model.custom.intersection(model.loaded):
        attributes[key] = attributes[key]()
    key_values = tuple(attributes[model.attribute_of[column]] for column in mapper.primary_key)
    state.key = mapper.identity_key_from_primary_key(key_values)
    if state.key not in session.identity_map:  # or else a hook has loaded it, and it is refreshed
        Session.add(session, instance)
        mapper.class_manager.dispatch.load(state, None)
        row.watch(instance)


@lru_cache(maxsize=1024)
def _select(model: Model) -> Executable:
    key = model.mapper.primary_key
    wanted = unnest("wanted", {f"key{index}": column.type for index, column in enumerate(key)})
    columns = [
        type_coerce(column, ConvertedByJob(column.type)) if name in model.custom else column
        for name, column in ((name, model.columns[name]) for name in model.loaded)
    ]
    is_wanted = and_(*map(looks_up, key, wanted.c))
    return select(wanted.c.position, *columns).join_from(
        wanted, model.mapper.persist_selectable, is_wanted
    )
