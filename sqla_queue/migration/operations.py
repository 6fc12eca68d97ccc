"""Building blocks of a revision. Each is written out as plain Alembic operations."""

import logging
import re
import textwrap
from collections.abc import Sequence

from alembic.autogenerate import renderers
from alembic.autogenerate.api import AutogenContext
from alembic.autogenerate.render import render_op
from alembic.operations.ops import ExecuteSQLOp, MigrateOperation, OpContainer, UpgradeOps
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.schema import ExecutableDDLElement

from sqla_queue.internals.alembic import is_in_external_transaction
from sqla_queue.migration.tables import QueueTable

# A driver's dialect would double percent signs, and `op.execute()` would double them again. So SQL
# is compiled for plain PostgreSQL.
DIALECT = PGDialect(paramstyle="named")  # type: ignore[no-untyped-call]
PREPARER = DIALECT.identifier_preparer

# Under "alembic", because the stock env.py switches off the loggers that alembic.ini doesn't name.
logger = logging.getLogger("alembic.sqla_queue")

_LIKE_A_PARAMETER = re.compile(r"(?<![:\w]):(?=\w)")
_WRAPPER = textwrap.TextWrapper(
    76, expand_tabs=False, replace_whitespace=False, drop_whitespace=False
)


class Reversible(OpContainer):
    """Operations for the upgrade, with those that take their place in the downgrade."""

    def __init__(
        self, forward: Sequence[MigrateOperation] = (), backward: Sequence[MigrateOperation] = ()
    ) -> None:
        super().__init__(forward)
        self.backward = backward

    def reverse(self) -> "Reversible":
        return Reversible(self.backward, self.ops)


class Autocommit(OpContainer):
    """Operations that cannot run inside a transaction."""


class Execute(ExecuteSQLOp):
    """An `op.execute()` whose SQL is wrapped over several lines if it is long."""


class Script(OpContainer):
    """Statements that a revision keeps in a variable, because it runs them more than once."""

    def __init__(self, name: str, comment: str, statements: Sequence[str]) -> None:
        super().__init__()
        self.name, self.comment, self.statements = name, comment, statements


class RunScript(OpContainer):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.name = script.name


class Imports(OpContainer):
    """Modules for the head of the revision."""

    def __init__(self, modules: set[str]) -> None:
        super().__init__()
        self.modules = modules


def escape_colons(sql: str) -> str:
    return _LIKE_A_PARAMETER.sub(r"\\:", sql)


def execute(statement: str | ExecutableDDLElement) -> ExecuteSQLOp:
    sql = statement if isinstance(statement, str) else str(statement.compile(dialect=DIALECT))
    return Execute(escape_colons(sql))


def after_creating(upgrade: UpgradeOps, table: QueueTable, operation: MigrateOperation) -> None:
    """Let `operation` follow the table's creation, be that in the upgrade or in the downgrade."""
    if table.create:
        upgrade.ops.insert(upgrade.ops.index(table.create) + 1, Reversible(forward=[operation]))
    elif table.drop:
        upgrade.ops.insert(upgrade.ops.index(table.drop), Reversible(backward=[operation]))


@renderers.dispatch_for(Reversible)
def _render_all(context: AutogenContext, container: OpContainer) -> list[str]:
    return [line for operation in container.ops for line in render_op(context, operation)]


@renderers.dispatch_for(Execute)
def _render_execute(context: AutogenContext, operation: Execute) -> str:
    pieces = _pieces(str(operation.sqltext))
    sql = pieces[0] if len(pieces) == 1 else "".join(f"\n    {piece}" for piece in pieces) + "\n"
    return f"{_prefix(context)}execute({sql})"


@renderers.dispatch_for(Script)
def _render_script(_: AutogenContext, script: Script) -> list[str]:
    statements = ("\n    ".join(_pieces(escape_colons(each))) for each in script.statements)
    listed = "".join(f"\n    {each}," for each in statements)
    return [f"# {script.comment}", f"{script.name} = [{listed}\n]"]


@renderers.dispatch_for(RunScript)
def _render_run(context: AutogenContext, run: RunScript) -> list[str]:
    return [f"for statement in {run.name}:", f"{_prefix(context)}execute(statement)", ""]


@renderers.dispatch_for(Imports)
def _render_imports(context: AutogenContext, imports: Imports) -> list[str]:
    context.imports.update(f"import {module}" for module in imports.modules)
    return []


@renderers.dispatch_for(Autocommit)
def _render_autocommit(context: AutogenContext, block: Autocommit) -> list[str]:
    # autocommit_block() fails inside a transaction that env.py opened.
    if is_in_external_transaction(context):
        logger.warning(
            "This revision commits in steps, to block no writer, which it cannot do in the "
            "transaction that env.py has open. There, use engine.connect() instead of "
            "engine.begin(), and call connection.commit() before context.configure()"
        )
    return [
        "# Works without blocking writers. The block commits what came before it, so keep that",
        "# safe to run twice. It fails if env.py holds a transaction of its own open.",
        f"with {_prefix(context)}get_context().autocommit_block():",
        *_render_all(context, block),
        "",  # ends the indentation
    ]


def _pieces(sql: str) -> list[str]:
    return [repr(piece) for piece in _WRAPPER.wrap(sql)]


def _prefix(context: AutogenContext) -> str:
    return context.opts["alembic_module_prefix"] or ""
