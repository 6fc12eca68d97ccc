"""Reading a table's size and statistics where its rows are.

For a table in a distributed schema, the coordinator's catalogue describes an empty shell. The rows
are in a shard on one node, whose name, like those of its indexes, ends in the shard's number.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, TextClause, text
from sqlalchemy.exc import OperationalError

from sqla_queue.db.citus import has_extension
from sqla_queue.db.expressions import constant

_SHARD = text("""
SELECT shardid, pg_catalog.shard_name(logicalrelid, shardid), nodename, nodeport
FROM pg_catalog.pg_dist_partition JOIN pg_catalog.pg_dist_shard USING (logicalrelid)
JOIN pg_catalog.pg_dist_shard_placement USING (shardid)
WHERE logicalrelid = CAST(:table AS oid) AND partmethod = 'n'""")
_ON_NODE = text("""
SELECT success, result FROM pg_catalog.master_run_on_worker(
    ARRAY[CAST(:host AS text)], ARRAY[CAST(:port AS int)], ARRAY[CAST(:query AS text)], false)""")


class Shard(NamedTuple):
    number: int
    name: str
    host: str
    port: int


def shard_of(connection: Connection, table: int | None) -> Shard | None:
    """The one shard of the table with this oid, if it has one."""
    row = has_extension(connection) and connection.execute(_SHARD, {"table": table}).first()
    return Shard(*row) if row else None


def read_about(connection: Connection, query: TextClause, table: int | None) -> Sequence[Any]:
    """The rows of a query on the catalogue, whose one parameter is the oid `table`."""
    if shard := shard_of(connection, table):
        return read_on_node(connection, query, shard)
    return connection.execute(query, {"table": table}).all()


def read_on_node(connection: Connection, query: TextClause, shard: Shard) -> list[Any]:
    """Values come as JSON has them, so a time is text."""
    own = query.text.replace(":table", f"CAST(to_regclass({constant(shard.name)}) AS oid)")
    as_json = f"SELECT coalesce(json_agg(found), '[]') FROM ({own}) AS found"
    answer = run_on_node(connection, as_json, shard)
    rows: list[Any] = json.loads(answer, object_pairs_hook=lambda pairs: [v for _, v in pairs])
    return rows


def run_on_node(connection: Connection, sql: str, shard: Shard) -> str:
    """Run a statement in a transaction of its own, and return its one value."""
    parameters = {"host": shard.host, "port": shard.port, "query": sql}
    has_succeeded, answer = connection.execute(_ON_NODE, parameters).one()
    if not has_succeeded:
        raise OperationalError(None, None, _NodeIsAway(f"{shard.host}:{shard.port}: {answer}"))
    return str(answer)


class _NodeIsAway(Exception):
    """Citus gives the failure as text. This is the error that a query on the node would raise."""

    sqlstate = "08006"
