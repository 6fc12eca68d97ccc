"""Completes a model that uses one of the mixins, or refuses it with the fix."""

from typing import Any

from sqlalchemy import Column, Connection, Dialect, MetaData, Table, event
from sqlalchemy.orm import MappedColumn, Mapper
from sqlalchemy.orm.attributes import set_attribute

from sqla_queue.errors import DefinitionError
from sqla_queue.schema.checks import add_checks
from sqla_queue.schema.columns import COLUMN_MAP, JobColumns, QueueColumns
from sqla_queue.schema.companions import ROLE, job_tables
from sqla_queue.schema.indexes import add_indexes
from sqla_queue.schema.storage import finish_after_create

QUEUE = "sqla_queue.columns"
"""Key in the `Table.info` of a queue's table: its column map."""

JOBS_LEAVE = (
    "but a job leaves that table when it finishes. Drop the constraint and keep the id in a plain "
    "BigInteger column, or use QueueMixin, whose rows stay where they are"
)


def install(mapper: Mapper[Any], kind: type[QueueColumns], mixin: type) -> None:
    model = mapper.class_
    if COLUMN_MAP in vars(model):
        raise DefinitionError(f"{model.__name__} uses both JobMixin and QueueMixin; keep one")
    _check_columns(mapper, mixin)
    columns = kind(mapper)
    if jobs := columns.as_jobs:
        _check_job_table(jobs)
    type.__setattr__(model, COLUMN_MAP, columns)
    if hasattr(model, "__sqlmodel_relationships__"):
        _allow_in_sqlmodel(model, vars(mixin).keys() & mapper.columns.keys())
    if QUEUE in columns.table.info:  # a subclass that shares its base's table
        return
    columns.table.info[QUEUE] = columns
    columns.table.info[ROLE] = columns.role
    add_indexes(columns)
    add_checks(columns)
    for table in columns.tables:
        event.listen(table, "before_create", _before_create)
        finish_after_create(table)
    for table in columns.table.metadata.tables.values():
        _refuse_foreign_keys(table, table.metadata)


def require_postgresql(dialect: Dialect) -> None:
    if dialect.name != "postgresql":
        raise DefinitionError(
            f"sqla_queue needs PostgreSQL, but this database is {dialect.name}. Use a "
            "postgresql+psycopg:// URL; in tests, the pytest plugin can start a server for you"
        )


def _before_create(_: Table, connection: Connection, **__: Any) -> None:
    require_postgresql(connection.dialect)


@event.listens_for(Table, "after_parent_attach")
def _refuse_foreign_keys(table: Table, metadata: MetaData) -> None:
    for jobs in job_tables(metadata):
        # Targets are compared by name, because resolving a foreign key fails until its table is
        # declared.
        names = {jobs.fullname, jobs.name if jobs.schema == metadata.schema else None}
        targets = (key.target_fullname for key in table.foreign_keys)
        if any(target in names or target.rpartition(".")[0] in names for target in targets):
            raise DefinitionError(
                f"{table.fullname} has a foreign key to {jobs.fullname}, {JOBS_LEAVE}"
            )


def _check_columns(mapper: Mapper[Any], mixin: type) -> None:
    model = mapper.class_.__name__
    for name, declared in vars(mixin).items():
        if not isinstance(declared, MappedColumn):
            continue
        column = mapper.columns.get(name)
        if not isinstance(column, Column):
            raise DefinitionError(
                f"{model} hides or lacks {mixin.__name__}'s column {name!r}. Rename your own "
                "attribute, and declare the table with __tablename__ rather than __table__"
            )
        if column.name != name or not isinstance(column.type, type(declared.column.type)):
            raise DefinitionError(
                f"{model}.{name} replaces a column that {mixin.__name__} needs. Rename your own "
                f"attribute, or put {mixin.__name__} before the base class that declares it"
            )


def _check_job_table(c: JobColumns) -> None:
    model = c.mapper.class_.__name__
    if c.mapper.local_table is not c.table:
        raise DefinitionError(
            f"{model} has a table of its own under a job model, but finished jobs leave the live "
            "table. Use single-table inheritance, or QueueMixin, whose rows stay where they are"
        )
    if [column.name for column in c.table.primary_key] != ["id"]:
        raise DefinitionError(
            f"{model} must keep JobMixin's id as its only primary key. "
            "Make your column unique instead, or use QueueMixin, which takes any key"
        )


def _allow_in_sqlmodel(model: Any, names: set[str]) -> None:
    """Let the mixin's columns be assigned, and be given to the constructor.

    A SQLModel class otherwise drops or refuses attributes that are not its own fields.
    """
    names, assign = names - model.model_fields.keys(), model.__setattr__

    def __setattr__(instance: object, name: str, value: object) -> None:
        (set_attribute if name in names else assign)(instance, name, value)

    @event.listens_for(model, "init")
    def take_keywords(instance: object, _: object, keywords: dict[str, Any]) -> None:
        for name in keywords.keys() & names:
            set_attribute(instance, name, keywords.pop(name))

    type.__setattr__(model, "__setattr__", __setattr__)
