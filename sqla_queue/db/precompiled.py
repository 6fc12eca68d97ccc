"""Running the worker's busiest statements straight on libpq, when the driver is psycopg.

With few slots, a cycle is mostly the cost of any statement: SQLAlchemy builds a context, a cursor
and a result, and psycopg parses placeholders and gives up the GIL several times while it waits.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import count
from typing import Any, Self

from sqlalchemy import ClauseElement, Connection, Executable
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.compiler import SQLCompiler

from sqla_queue.db.tenancy import PLACEHOLDER, TRANSLATION
from sqla_queue.internals.expressions import has_expanding_parameters

Rows = Sequence[Sequence[Any]]

_STATEMENTS = "sqla_queue.precompiled"
_FOR_TENANTS = "sqla_queue.precompiled_for_tenants"
MOST_FOR_TENANTS = 200
"""The most statements that a connection keeps prepared for tenants. The server holds a plan of up
to a megabyte for each, so those that were used longest ago make room."""
_numbers = count()


def allow(connection: Connection) -> None:
    """Let `fetch` and `command` use libpq on this connection.

    The connection must have a thread to itself, since libpq blocks even under an async engine.
    """
    if connection.dialect.driver == "psycopg":
        connection.info[_STATEMENTS] = {}


def fetch(connection: Connection, statement: Executable, parameters: Mapping[str, Any]) -> Rows:
    """Like `connection.execute(statement, parameters).all()`.

    The compiled form is remembered for each statement object, so pass one that is built once.
    """
    statements: dict[object, _Precompiled] | None = connection.info.get(_STATEMENTS)
    if statements is not None:
        if translation := connection.get_execution_options().get(TRANSLATION):
            found = _for_tenant(connection, statement, *translation)
        elif statement in statements:
            found = statements[statement]
        else:
            compiled = _compile(connection, statement, {})
            found = statements[statement] = _Precompiled(connection, statement, compiled).prepare()
        if found.is_possible:
            return found.fetch(parameters)
    return connection.execute(statement, parameters).all()


def with_placeholder(
    connection: Connection, statement: Executable, declared: str | None
) -> SQLCompiler:
    """Compile a statement for any tenant, with `PLACEHOLDER` for the `declared` schema."""
    return _compile(connection, statement, {declared: PLACEHOLDER})


def _for_tenant(
    connection: Connection, statement: Executable, declared: str | None, schema: str
) -> "_Precompiled":
    info, key = connection.info, (statement, declared, schema)
    prepared: OrderedDict[object, _Precompiled] = info.setdefault(_FOR_TENANTS, OrderedDict())
    if key in prepared:
        prepared.move_to_end(key)
        return prepared[key]
    templates = info[_STATEMENTS]
    if (statement, declared) not in templates:
        compiled = with_placeholder(connection, statement, declared)
        templates[statement, declared] = _Precompiled(connection, statement, compiled)
    if len(prepared) >= MOST_FOR_TENANTS:
        prepared.popitem(last=False)[1].deallocate()
    prepared[key] = templates[statement, declared].in_schema(schema).prepare()
    return prepared[key]


def command(connection: Connection, sql: str) -> None:
    """Run SQL that returns no rows, such as COMMIT.

    It bypasses psycopg where it can, because psycopg drops all prepared statements on ROLLBACK.
    """
    if _STATEMENTS in connection.info:
        driver: Any = connection.connection.driver_connection
        _run(connection, driver, driver.pgconn.exec_, sql.encode())
    else:
        connection.exec_driver_sql(sql)


class _Precompiled:
    def __init__(self, connection: Connection, statement: Any, compiled: SQLCompiler) -> None:
        from psycopg.adapt import PyFormat

        dialect = connection.dialect
        self._types = [column.type.dialect_impl(dialect) for column in statement.exported_columns]
        self.is_possible = not has_expanding_parameters(compiled) and all(
            column.type.column_expression(column) is None for column in statement.exported_columns
        )
        driver: Any = connection.connection.driver_connection
        self._connection, self._driver, self._libpq = connection, driver, driver.pgconn
        self._converters: dict[int, Callable[[Any], Any]] | None = None
        self._sql = compiled.string.encode(driver.info.encoding)
        binds = [(name, compiled.binds[name]) for name in compiled.positiontup or ()]
        self._binds = [
            (name, bind.value, bind.type.dialect_impl(dialect).bind_processor(dialect))
            for name, bind in binds
        ]
        self._formats = [PyFormat.TEXT] * len(binds)
        self._name: bytes | None = None
        self._preparer = compiled.dialect.identifier_preparer

    def in_schema(self, schema: str) -> Self:
        """A copy for one tenant, of a statement that was compiled with the placeholder."""
        made, name = copy(self), self._preparer.quote_schema(schema)
        made._sql = self._sql.replace(PLACEHOLDER.encode(), name.encode(self._driver.info.encoding))
        return made

    def prepare(self) -> Self:
        from psycopg.adapt import Transformer

        self._adapter = Transformer(self._driver)
        if self.is_possible and self._driver.prepare_threshold is not None:
            self._name = b"sqla_queue_%d" % next(_numbers)
            _run(self._connection, self._driver, self._libpq.prepare, self._name, self._sql)
        return self

    def deallocate(self) -> None:
        if self._name:
            _run(self._connection, self._driver, self._libpq.exec_, b"DEALLOCATE " + self._name)

    def fetch(self, parameters: Mapping[str, Any]) -> Rows:
        values = [
            process(parameters.get(name, given)) if process else parameters.get(name, given)
            for name, given, process in self._binds
        ]
        dumped = self._adapter.dump_sequence(values, self._formats)
        execute = self._libpq.exec_prepared if self._name else self._libpq.exec_params
        result = _run(self._connection, self._driver, execute, self._name or self._sql, dumped)
        self._adapter.set_pgresult(result, set_loaders=self._converters is None or not self._name)
        if self._converters is None:
            dialect = self._connection.dialect
            found = (
                t.result_processor(dialect, result.ftype(n)) for n, t in enumerate(self._types)
            )
            self._converters = {index: each for index, each in enumerate(found) if each}
        return self._adapter.load_rows(0, result.ntuples, self._row if self._converters else tuple)

    def _row(self, values: Sequence[Any]) -> tuple[Any, ...]:
        row = list(values)
        for index, convert in (self._converters or {}).items():
            row[index] = convert(row[index])
        return tuple(row)


def _run(connection: Connection, driver: Any, call: Callable[..., Any], *args: object) -> Any:
    """Call libpq, and raise its errors as `Connection.execute()` would."""
    dbapi = connection.dialect.loaded_dbapi
    try:
        result = call(*args)
        if result.error_message:
            from psycopg.errors import error_from_result

            raise error_from_result(result, driver.info.encoding)
    except dbapi.Error as error:
        if is_lost := driver.closed:
            connection.invalidate(error)
        raise DBAPIError.instance(
            None, None, error, dbapi.Error, connection_invalidated=is_lost
        ) from error
    return result


def _compile(
    connection: Connection, statement: Executable, instead: Mapping[str | None, str]
) -> SQLCompiler:
    dialect_class: Any = type(connection.dialect)
    schemas = {**(connection.get_execution_options().get("schema_translate_map") or {}), **instead}
    assert isinstance(statement, ClauseElement)
    dialect = dialect_class(paramstyle="numeric_dollar")
    dialect.default_schema_name = connection.dialect.default_schema_name
    compiled = statement.compile(
        dialect=dialect,
        schema_translate_map=schemas,
        render_schema_translate=bool(schemas),
    )
    assert isinstance(compiled, SQLCompiler)
    return compiled
