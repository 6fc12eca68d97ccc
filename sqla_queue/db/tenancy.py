"""`schemas=`: which schemas hold a queue's tables, and how a statement is sent to one of them.

Statements are built and compiled once for all tenants. SQLAlchemy's `schema_translate_map` writes
the schema's name into the SQL as it is sent, so no connection keeps any state of a tenant's.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.orm import Session
from sqlalchemy.util import LRUCache

from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import QueueColumns
from sqla_queue.schema.companions import MAX_IDENTIFIER_BYTES

logger = get_logger("sqla_queue.worker")

Schemas = Iterable[str] | Callable[[], Iterable[str]] | Callable[[Session], Iterable[str]]

TRANSLATION = "sqla_queue_translation"
"""An execution option: the schema that the model declares, and the tenant's that replaces it."""
PLACEHOLDER = "sqla_queue_any_tenant"
"""Stands for a tenant's schema in SQL that is compiled once and then copied for each."""


class Tenancy:
    def __init__(self, c: QueueColumns, given: Schemas) -> None:
        self.declared = c.table.schema
        self._function: Callable[..., Iterable[str]]
        self._takes_session = False
        self._faults: set[str] = set()
        self._latest: list[str] = []
        if callable(given):
            self._function, self._takes_session = given, _takes_session(given)
        else:
            self._function = checked(given, "schemas=").copy
        # The engines of all tenants share this, or each would compile every statement again.
        self._compiled: LRUCache[Any, Any] = LRUCache(1_000)

    def names(self, session: Callable[[], Session]) -> list[str]:
        """The tenants' schemas as they are now, in order of name."""
        found = self._function(session()) if self._takes_session else self._function()
        names, faults = _sorted_out(found, "The function of schemas=")
        if faults and not names:
            raise ArgumentError(faults[0])
        # One tenant's row, such as that of one who has no schema yet, must not stop all others.
        for fault in set(faults) - self._faults:
            logger.warning("%s. That one is left out", fault)
        self._faults, self._latest = set(faults), names
        return names

    def lists(self, schema: str, connection: Connection) -> bool:
        if schema in self._latest:
            return True
        with Session(connection, join_transaction_mode="rollback_only") as session:
            return schema in self.names(lambda: session)

    def options(self, present: Mapping[str, Any], schema: str) -> dict[str, Any]:
        """The execution options to add to the `present` ones, to reach a tenant's tables."""
        others = present.get("schema_translate_map") or {}
        return {
            "schema_translate_map": {**others, self.declared: schema},
            "compiled_cache": present.get("compiled_cache", self._compiled),
            TRANSLATION: (self.declared, schema),
        }


def schema_of(connection: Connection) -> str | None:
    """The tenant that one of the library's own connections is translated to, if any."""
    schema: str | None = connection.get_execution_options().get(TRANSLATION, (None, None))[1]
    return schema


def checked(given: Any, source: str) -> list[str]:
    names, faults = _sorted_out(given, source)
    if faults:
        raise ArgumentError(faults[0])
    return names


def _sorted_out(given: Any, source: str) -> tuple[list[str], list[str]]:
    """The usable names, and what is wrong with each of the others.

    Names are taken as they are: PostgreSQL tells `Acme` from `acme`, and allows spaces.
    """
    found = [given] if isinstance(given, str) else given
    if not isinstance(found, Iterable):
        raise ArgumentError(f"{source} must give the names of schemas, not {given!r:.80}")
    names, faults = set(), []
    for name in found:
        if not (isinstance(name, str) and name and name.isprintable()):
            faults.append(
                f"{source} must give each schema's name as printable text, not {name!r:.80}"
            )
        # PostgreSQL would cut the name short, and two tenants could end up in one schema.
        elif len(name.encode()) > MAX_IDENTIFIER_BYTES:
            faults.append(
                f"A schema's name has at most {MAX_IDENTIFIER_BYTES} bytes, unlike {name!r:.80}"
            )
        else:
            names.add(str.__str__(name))
    return sorted(names), faults


def _takes_session(function: Callable[..., object]) -> bool:
    fix = "For a query, give it one parameter, which gets a sync Session even on an async engine"
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError(f"schemas= takes a plain `def`. {fix}")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return False
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p for p in parameters if p.default is p.empty and p.kind not in variadic]
    if len(required) > 1 or any(p.kind is p.KEYWORD_ONLY for p in required):
        raise DefinitionError(f"The function of schemas= is called with no arguments. {fix}")
    return bool(required)
