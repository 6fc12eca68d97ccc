"""Runs the worker's busiest statements on a psycopg cursor that is kept for each.

With few slots, a cycle is mostly per-statement overhead: psycopg parses a long statement's
placeholders anew every time, and SQLAlchemy builds a context, a cursor and a result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.util import await_only

from sqla_queue.schema.columns import JobColumns, QueueColumns
from sqla_queue.sql.typing import AnySelect

Rows = Sequence[Sequence[Any]]


def fetch(
    connection: Connection, c: QueueColumns, statement: AnySelect, parameters: Mapping[str, Any]
) -> Rows:
    """`connection.execute(statement, parameters).all()`, for a connection of the worker's own."""
    # An application's own key types and discriminators need SQLAlchemy to process them.
    if connection.dialect.driver != "psycopg" or not isinstance(c, JobColumns) or c.mapper.inherits:
        return connection.execute(statement, parameters).all()
    if statement not in connection.info:
        connection.info[statement] = _Precompiled(connection, statement)
    precompiled: _Precompiled = connection.info[statement]
    return precompiled.fetch(connection, parameters)


class _Precompiled:
    def __init__(self, connection: Connection, statement: AnySelect) -> None:
        import psycopg

        self._error = psycopg.Error
        self._is_async = connection.dialect.is_async
        cursor_class: Any = psycopg.AsyncRawCursor if self._is_async else psycopg.RawCursor
        self._cursor = cursor_class(connection.connection.driver_connection)

        dialect_class: Any = type(connection.dialect)
        dialect = dialect_class(paramstyle="numeric_dollar")
        schemas = connection.get_execution_options().get("schema_translate_map")
        compiled = statement.compile(
            dialect=dialect, schema_translate_map=schemas, render_schema_translate=bool(schemas)
        )
        assert isinstance(compiled, SQLCompiler)
        self._sql = compiled.string.encode(self._cursor.connection.info.encoding)
        self._binds = [
            (name, compiled.binds[name].type.dialect_impl(dialect).bind_processor(dialect))
            for name in compiled.positiontup or ()
        ]

    def fetch(self, connection: Connection, parameters: Mapping[str, Any]) -> Rows:
        values = [
            process(parameters[name]) if process else parameters[name]
            for name, process in self._binds
        ]
        try:
            rows: Rows = (
                await_only(self._fetch_async(values))
                if self._is_async
                else self._cursor.execute(self._sql, values).fetchall()
            )
        except self._error as error:
            if is_lost := self._cursor.connection.closed:
                connection.invalidate(error)
            raise DBAPIError.instance(
                None, None, error, self._error, connection_invalidated=is_lost
            ) from error
        return rows

    async def _fetch_async(self, values: list[Any]) -> Any:
        await self._cursor.execute(self._sql, values)
        return await self._cursor.fetchall()
