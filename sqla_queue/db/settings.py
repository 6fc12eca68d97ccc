"""Changing the server's settings, above all the planner's.

A queue's table swings between empty and huge, so its statistics are usually wrong, and a prepared
statement keeps whatever plan suited the empty table. Each of our statements is written for an
index, so the planner settings here rule out the other plans.

A worker's own connections keep the settings, through `configure()`. In the application's
transaction, `steered()` makes them for a statement or two. A statement is planned before it runs,
so it can put them back itself by selecting `RESTORED`, which saves a round trip.

On Citus, statements are planned on the nodes, which get only settings that were made with SET LOCAL
in the same transaction. And a generic plan is never forced there, because that crashes the server
whenever Citus needs a statement's parameters in order to plan it.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property

from sqlalchemy import Connection, Text, bindparam, false, func, literal_column, select, true
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from sqla_queue.db.citus import is_citus
from sqla_queue.db.expressions import AnySelect, constant
from sqla_queue.db.transactions import in_transaction


@dataclass(frozen=True)
class Plans:
    """A set of planner settings."""

    settings: dict[str, str]

    @cached_property
    def statement(self) -> str:
        """SQL that saves the present settings and makes these.

        It selects no column, which spares the driver from building a result.
        """
        wanted = {name: f"'{value}'" for name, value in self.settings.items()}
        return f"SELECT WHERE {_setting(_saving(_NAMES) | wanted)} IS NULL"

    @cached_property
    def on_citus(self) -> tuple[str, str]:
        """The same for Citus, and the SQL that puts the saved settings back."""
        names = [*(name for name in self.settings if name in _FOR_NODES), _PROPAGATES]
        restoring = (
            f"EXECUTE concat('SET LOCAL {name} = ', {_saved(n)});"
            for n, name in enumerate(names, 1)
        )
        saving = f"PERFORM {_setting(_saving(names))};"
        return _block(saving, *_sending_to_nodes(self.settings)), _block(*restoring)


FRESH_PLANS = Plans({"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"})
"""For a statement whose best plan depends on its parameters."""
KEPT_PLANS = Plans(FRESH_PLANS.settings | {"plan_cache_mode": "force_generic_plan"})
"""For a statement that takes longer to plan than to run, so that one plan is reused."""
CLAIM_PLANS = Plans(KEPT_PLANS.settings | {"enable_sort": "off", "enable_incremental_sort": "off"})
"""For claims. If it may sort, the planner can prefer an application's index to the claim index."""
BLOCK_SCANS = FRESH_PLANS.settings | {"enable_indexscan": "off", "enable_tidscan": "on"}
"""For reading chosen blocks of a table by their addresses."""
TABLE_SCANS = {"enable_seqscan": "on", "jit": "off"}
"""For reading a whole table."""

_NAMES = tuple(CLAIM_PLANS.settings)
_SAVED = "sqla_queue.planner"
"""A setting of our own, in which `steered()` saves the application's values."""
_NOT_ON_CITUS = "plan_cache_mode"
_PROPAGATES = "citus.propagate_set_commands"
_FOR_NODES = {*_NAMES, *BLOCK_SCANS, "lock_timeout", "work_mem"} - {_NOT_ON_CITUS}


def _setting(values: dict[str, str]) -> str:
    changes = (f"set_config('{name}', {value}, true)" for name, value in values.items())
    return f"concat({', '.join(changes)})"


def _saving(names: Iterable[str]) -> dict[str, str]:
    present = ", ".join(f"current_setting('{name}')" for name in names)
    return {_SAVED: f"concat_ws(',', {present})"}


def _saved(position: int) -> str:
    return f"split_part(current_setting('{_SAVED}'), ',', {position})"


def _sending_to_nodes(settings: Mapping[str, str]) -> list[str]:
    sent = {name: value for name, value in settings.items() if name in _FOR_NODES}
    return [f"SET LOCAL {k} = {constant(v)};" for k, v in ({_PROPAGATES: "local"} | sent).items()]


def _block(*statements: str) -> str:
    """Of a plain script, Citus would send the nodes the whole text again for each SET in it."""
    return f"DO $settings$ BEGIN {' '.join(statements)} END $settings$"


def setting_locally(connection: Connection, plans: Plans) -> str:
    """SQL that makes planner settings for the rest of the transaction."""
    if is_citus(connection):
        return _block(*_sending_to_nodes(plans.settings))
    return "; ".join(f"SET LOCAL {name} = {value}" for name, value in plans.settings.items())


_RESTORE = "SELECT " + _setting({name: _saved(n) for n, name in enumerate(_NAMES, 1)})
RESTORED = literal_column(f"({_RESTORE})", Text).label("restored")


@dataclass(slots=True)
class Steering:
    may_restore: bool
    """Whether a statement may select `RESTORED`. On Citus, that would run on a node."""
    is_restored: bool = False
    """Set this once a statement that selects `RESTORED` has returned a row."""


@contextmanager
def steered(connection: Connection, plans: Plans = KEPT_PLANS) -> Iterator[Steering]:
    """Make planner settings for a block, and then put the application's back.

    These blocks cannot be nested, because there is only one place to save the earlier values.
    """
    is_plain = not is_citus(connection)
    setting, restoring = (plans.statement, _RESTORE) if is_plain else plans.on_citus
    with in_transaction(connection):
        # A bare cursor takes half the time of SQLAlchemy's execute. Its errors can be ignored,
        # because the block's first statement then fails too, and raises properly.
        with suppress(connection.dialect.loaded_dbapi.Error):
            connection.connection.cursor().execute(setting)
        try:
            yield (steering := Steering(is_plain))
        except Exception as error:
            # After an error in Python the transaction may go on, so it needs its settings.
            if not isinstance(error, DBAPIError):
                with suppress(SQLAlchemyError):
                    connection.exec_driver_sql(restoring).close()
            raise
        if not (is_plain and steering.is_restored):
            connection.exec_driver_sql(restoring).close()


def configure(
    connection: Connection, settings: Mapping[str, str], *, local: bool
) -> dict[str, str]:
    """Change settings, for the transaction if `local`, and return what they were."""
    if on_citus := is_citus(connection):
        settings = {name: value for name, value in settings.items() if name != _NOT_ON_CITUS}
    row = connection.execute(_swap(tuple(settings), local), dict(settings)).one()
    if on_citus and local:
        send_to_nodes(connection, settings)
    return dict(zip(settings, row, strict=False))


def send_to_nodes(connection: Connection, settings: Mapping[str, str]) -> None:
    """On Citus, have the nodes use the settings that concern them, for this transaction."""
    if not _FOR_NODES.isdisjoint(settings):
        connection.exec_driver_sql(_block(*_sending_to_nodes(settings)))


def run_on_nodes_too(connection: Connection, command: str) -> None:
    """Run a command that lasts for the transaction, such as SET CONSTRAINTS.

    Citus passes only SET LOCAL on to the nodes, but with it the whole script that it stands in.
    """
    if is_citus(connection):
        script = constant(f"SET LOCAL jit = off; {command}")
        command = _block(*_sending_to_nodes({}), f"EXECUTE {script};")
    connection.exec_driver_sql(command)


@contextmanager
def configured(connection: Connection, settings: Mapping[str, str]) -> Iterator[None]:
    """Change settings for a block. Slower than `steered()`, but it can be nested within that."""
    before = configure(connection, settings, local=True)
    yield
    configure(connection, before, local=True)


@cache
def _swap(names: tuple[str, ...], local: bool) -> AnySelect:
    scope = true() if local else false()
    return select(
        *(func.current_setting(constant(name)) for name in names),
        *(func.set_config(constant(name), bindparam(name, type_=Text), scope) for name in names),
    )
