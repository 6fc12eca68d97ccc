"""Loading the row arguments of many jobs with one SELECT for each model.

The SELECT gives plain values, from which each job makes instances of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Executable
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from sqla_queue.db import precompiled
from sqla_queue.handling.hot_rows import RowName
from sqla_queue.handling.models import Model, key_arrays
from sqla_queue.handling.row_arguments import RowArgument
from sqla_queue.schema.columns import Key

Wanted = tuple[Model, Key]
Found = dict[tuple[Model, RowName], Sequence[Any]]
"""The values of the rows of one job."""


def can_share(model: Model) -> bool:
    return model.is_one_row and not model.runs_code_on_load


def fetch(connection: Connection, wanted: Sequence[Sequence[Wanted]]) -> list[Found]:
    """Jobs that name the same row each get a copy, since a JSON value can be changed in place."""
    all_found: list[Found] = [{} for _ in wanted]
    rows_of: dict[Model, list[tuple[Found, Key]]] = defaultdict(list)
    for found, rows in zip(all_found, wanted, strict=True):
        for model, key in rows:
            rows_of[model].append((found, key))
    for model, alike in rows_of.items():
        keys = key_arrays([key for _, key in alike])
        for values in precompiled.fetch(connection, _select(model), keys):
            found, key = alike[values[0] - 1]
            found[model, model.row_name(key)] = values[1:]
    return all_found


def build(session: Session, row: RowArgument, values: Sequence[Any]) -> None:
    """Give the row the instance that a query of `session` would have made of these values."""
    model, mapper = row.model, row.model.mapper
    instance = mapper.class_manager.new_instance()
    state, attributes = instance_state(instance), vars(instance)
    attributes.update(model.converted(dict(zip(model.loaded, values, strict=True))))
    state.key = mapper.identity_key_from_primary_key(tuple(map(attributes.get, model.key)))
    if state.key not in session.identity_map:  # or else a hook has loaded it, and it is refreshed
        Session.add(session, instance)
        mapper.class_manager.dispatch.load(state, None)
        row.watch(instance)


@lru_cache(maxsize=1024)
def _select(model: Model) -> Executable:
    return model.select_wanted(model.loaded)
