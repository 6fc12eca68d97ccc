"""Keeping jobs from starting while a node of Citus hides a transaction that has committed.

A crash can come between the two phases of a commit. The coordinator then shows its part, such as a
job, while a node shows the state from before, until Citus recovers the transaction up to a minute
later. The coordinator keeps a record of each node's part, but only the node knows if it is done.
"""

import time
from typing import NamedTuple

from sqlalchemy import Connection, exists, select, table, text

from sqla_queue.db.citus import has_extension, is_citus, may_commit_apart
from sqla_queue.db.citus_commits import wait_for_nodes
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.settings import configured
from sqla_queue.db.transactions import in_transaction
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import QueueColumns, per_model

logger = get_logger("sqla_queue.worker")

_SPACING = 5
"""Asking the nodes takes a connection to each, so a look holds for this many times its duration."""
_LOOK = "sqla_queue.citus_recovery"
# Without this, a node that has gone silent would hold the question up for half a minute.
_PATIENCE = {"citus.node_connection_timeout": "1s"}

_RECORDS = table("pg_dist_transaction", schema="pg_catalog")
_UNFINISHED = text("""
SELECT gid FROM pg_catalog.pg_dist_transaction WHERE gid IN (
    SELECT unnest(string_to_array(result, ' ')) FROM pg_catalog.run_command_on_workers(
        $$SELECT string_agg(gid, ' ') FROM pg_prepared_xacts$$) WHERE success)""")
_RECOVER = "pg_catalog.recover_prepared_transactions()"
_MAY_RECOVER = text(f"SELECT has_function_privilege('{_RECOVER}', 'EXECUTE')")


class _Look(NamedTuple):
    is_hidden: bool = False
    holds_until: float = 0.0


def must_wait(connection: Connection, c: QueueColumns, *, recovers: bool) -> bool:
    """Whether a queue's jobs might now miss a part of what committed with them.

    With `recovers`, it has Citus finish such commits if the role may. The connection must then be
    in no transaction that has reached a node.
    """
    if not is_citus(connection):
        return False
    # A new connection, as after a crash of the coordinator, has no earlier look to go by.
    last: _Look = connection.info.get(_LOOK, _Look())
    is_recent = time.monotonic() < last.holds_until
    if is_recent and not last.is_hidden:
        return False
    if not (has_extension(connection) and connection.scalar(_is_at_risk(c))):
        return False
    if is_recent:
        return True
    began = time.monotonic()
    is_hidden = _is_any_hidden(connection, recovers=recovers)
    now = time.monotonic()
    connection.info[_LOOK] = _Look(is_hidden, now + _SPACING * (now - began))
    if is_hidden and not last.is_hidden:
        logger.warning(
            "No job of %s starts until Citus has recovered a commit that a node still hides. "
            "A worker does that at once if its role may execute %s",
            *(c.table.name, _RECOVER),
        )
    return is_hidden


@per_model
def _is_at_risk(c: QueueColumns) -> AnySelect:
    return select(exists().select_from(_RECORDS) & may_commit_apart(c.table))


def has_unfinished_commits(connection: Connection) -> bool:
    """Whether a node hides a transaction that the coordinator has committed and is done with."""
    return has_extension(connection) and _is_any_hidden(connection, recovers=False)


def _is_any_hidden(connection: Connection, *, recovers: bool) -> bool:
    with in_transaction(connection), configured(connection, _PATIENCE):
        if not (prepared := set(connection.scalars(_UNFINISHED))):
            return False
        wait_for_nodes(connection)
        if recovers and connection.scalar(_MAY_RECOVER):
            connection.execute(text(f"SELECT {_RECOVER}"))
        return not prepared.isdisjoint(connection.scalars(_UNFINISHED))
