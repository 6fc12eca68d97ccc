"""How `drain()` reaches the tenants of a queue with `schemas=`, all on the test's connection."""

from contextlib import ExitStack

from sqlalchemy import Connection
from sqlalchemy.orm import Session

from sqla_queue.connections.translated import translated
from sqla_queue.db.sessions import connection_for
from sqla_queue.worker.definition import QueueDefinition


class Translator(ExitStack):
    """Points the session's connection at one tenant at a time, and back when it is closed."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def parts(self, definition: QueueDefinition) -> list[QueueDefinition]:
        """The tenant that the test has translated its session to, or else each of them."""
        if not (tenancy := definition.tenancy):
            return [definition]
        table = definition.columns.table
        schema = self.connection(definition).schema_for_object(table)
        usual = definition.binds.engine.get_execution_options().get("schema_translate_map") or {}
        if schema and schema != usual.get(table.schema, table.schema):
            return [definition.in_schema(schema)]
        return [definition.in_schema(name) for name in tenancy.names(lambda: self._session)]

    def connection(self, definition: QueueDefinition) -> Connection:
        """The session's connection, which leads to this tenant's tables until the next call."""
        self.close()
        connection = connection_for(self._session, definition.columns)
        if definition.tenancy and definition.schema:
            self.enter_context(translated(connection, definition.tenancy, definition.schema))
        return connection
