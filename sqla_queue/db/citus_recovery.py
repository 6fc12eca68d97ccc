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
_CONNECT_TIMEOUT = {"citus.node_connection_timeout": "1s"}

_RECORDS = table("pg_dist_transaction", schema="pg_catalog")
# Each commit that a node hides. One that doesn't answer may hide any of those it took part in.
_UNFINISHED = text("""
SELECT gid, success FROM pg_catalog.pg_dist_transaction JOIN pg_catalog.pg_dist_node USING (groupid)
JOIN pg_catalog.run_command_on_workers($$SELECT string_agg(gid, ' ') FROM pg_prepared_xacts$$)
    USING (nodename, nodeport)
WHERE NOT success OR gid = ANY(string_to_array(result, ' '))""")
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
    is_hidden = bool(_hidden(connection, recovers=recovers))
    now = time.monotonic()
    connection.info[_LOOK] = _Look(is_hidden, now + _SPACING * (now - began))
    if is_hidden and not last.is_hidden:
        logger.warning(
            "No job of %s starts until Citus has recovered a commit that a node may still hide. "
            "Once every node is up, a worker does that if its role may execute %s",
            *(c.table.name, _RECOVER),
        )
    return is_hidden


@per_model
def _is_at_risk(c: QueueColumns) -> AnySelect:
    return select(exists().select_from(_RECORDS) & may_commit_apart(c.table))


def has_unfinished_commits(connection: Connection) -> bool:
    """Whether a node hides a transaction that the coordinator has committed and is done with."""
    return has_extension(connection) and any(_hidden(connection, recovers=False).values())


def _hidden(connection: Connection, *, recovers: bool) -> dict[str, bool]:
    """The commits that may be hidden, each with whether its node has confirmed that."""
    with in_transaction(connection), configured(connection, _CONNECT_TIMEOUT):
        before = {row.gid: row.success for row in connection.execute(_UNFINISHED)}
        if not any(before.values()):
            return before
        wait_for_nodes(connection)
        if recovers and connection.scalar(_MAY_RECOVER):
            connection.execute(text(f"SELECT {_RECOVER}"))
        return {gid: is_sure for gid, is_sure in connection.execute(_UNFINISHED) if gid in before}
