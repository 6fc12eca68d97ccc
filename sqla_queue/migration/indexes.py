"""Differences in the library's indexes that Alembic misses: predicates, and failed builds."""

import re

from alembic.autogenerate.api import AutogenContext
from alembic.operations.ops import CreateIndexOp, DropIndexOp, ModifyTableOps
from sqlalchemy import Index, Table

from sqla_queue.migration.catalog import Catalog
from sqla_queue.schema.companions import ROLE, suffixed
from sqla_queue.schema.indexes import OURS


def compare(context: AutogenContext, changes: ModifyTableOps, found: Table, wanted: Table) -> None:
    catalog = Catalog(context)
    noticed = {each.index_name for each in changes.ops if isinstance(each, DropIndexOp)}
    existing = {index.name: index for index in found.indexes if index.name not in noticed}
    invalid = catalog.invalid_indexes(found)
    new_columns = {column.name for column in wanted.c} - {column.name for column in found.c}
    for index in sorted(wanted.indexes, key=lambda index: str(index.name)):
        old = existing.get(index.name)
        if old is None or not is_declared_by_library(index):
            continue
        differs = (
            index.name in invalid
            or not new_columns.isdisjoint(columns_used(index))
            or not catalog.means_the_same(found, _predicate(old), _predicate(index))
        )
        if differs and context.run_object_filters(index, index.name, "index", False, old):
            changes.ops += [DropIndexOp.from_index(old), CreateIndexOp.from_index(index)]


def is_declared_by_library(index: Index) -> bool:
    assert index.table is not None
    return OURS in index.info or index.table.info[ROLE] not in ("jobs", "rows")


def is_named_like_ours(index: Index) -> bool:
    """Whether an index is partial and named as the library names its own.

    An index that is no longer in the models has nothing else to show whose it was.
    """
    assert index.table is not None
    if _predicate(index) == "true":
        return False
    words = str(index.name).split("_")
    purposes = ("_".join(words[-count:]) for count in (1, 2, 3))
    return any(index.name == suffixed(index.table.name, purpose) for purpose in purposes)


def columns_used(index: Index) -> set[str]:
    """The names of the index's columns, and every word of its predicate, which may be one."""
    return {column.name for column in index.columns} | set(re.findall(r"\w+", _predicate(index)))


def _predicate(index: Index) -> str:
    where = index.dialect_kwargs.get("postgresql_where")
    return "true" if where is None else str(where)
