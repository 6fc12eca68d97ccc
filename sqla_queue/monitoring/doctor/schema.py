"""Whether the tables are what the models describe, and the claim is planned as it was written."""

import re
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Index, Table, select, text

from sqla_queue.db.catalog import locate
from sqla_queue.db.citus_shards import shard_of
from sqla_queue.db.explain import plan_nodes
from sqla_queue.db.schema_check import verify_schema
from sqla_queue.db.settings import CLAIM_PLANS, configure
from sqla_queue.errors import SchemaError
from sqla_queue.jobs.claim import pick_in_order
from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.schema.indexes import OURS
from sqla_queue.schema.storage import storage_settings

_SMALL_TABLE = 1_000
_DECORATION = re.compile(r'::\w+|[()"\s]')
_INDEXES = text("""
SELECT relname, indisvalid, indisunique, pg_get_expr(indpred, indrelid) AS predicate,
       ARRAY(SELECT pg_get_indexdef(indexrelid, part, true)
             FROM generate_series(1, indnkeyatts) AS part) AS parts
FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = :table""")
_OPTIONS = text("""
SELECT option_name FROM pg_class, pg_options_to_table(reloptions)
WHERE oid = :table""")


def drift(exam: Examination) -> None:
    try:
        verify_schema(exam.connection, exam.columns)
    except SchemaError as error:
        summary, _, remedy = str(error).partition(". ")
        exam.add_finding("schema_drift", summary, remedy, critical=True)
        return
    if problems := [each for table in exam.columns.tables for each in _differences(exam, table)]:
        exam.add_finding(
            "schema_drift",
            f"The database differs from the models: {'; '.join(problems)}",
            "Run `alembic revision --autogenerate` and `alembic upgrade head`. "
            "Rebuild an invalid index with REINDEX INDEX CONCURRENTLY",
        )


def claim_plan(exam: Examination) -> None:
    c, table = exam.columns, exam.table
    expected = next(index.name for index in c.table.indexes if index.info.get(OURS) == "claim")
    configure(exam.connection, CLAIM_PLANS.settings, local=True)
    nodes = plan_nodes(exam.connection, select(pick_in_order(c, [], 10)))
    suffix = f"_{shard.number}" if (shard := shard_of(exam.connection, table.oid)) else ""
    scans = [node for node in nodes if node.get("Relation Name") == table.name + suffix]
    ways = {node.get("Index Name") for node in scans} - {f"{expected}{suffix}"}
    # On a small table, the planner may fairly take any index to be as good as another.
    if None in ways or (ways and exam.tuples.live > _SMALL_TABLE):
        way = "the whole table" if None in ways else f"index {min(map(str, ways))}"
        exam.add_finding(
            "bad_claim_plan",
            f"A claim would read {way} in place of index {expected}",
            f"Restore {expected} if it is missing or invalid, and run ANALYZE {table.sql}. "
            "If the planner still prefers an index of your own, make that one partial",
        )


def _differences(exam: Examination, table: Table) -> Iterator[str]:
    oid = {"table": locate(exam.connection, table).oid}
    found = {row.relname: row for row in exam.connection.execute(_INDEXES, oid)}
    ours = [i for i in table.indexes if OURS in i.info or table is not exam.columns.table]
    for index in sorted(ours, key=lambda index: str(index.name)):
        if (row := found.get(index.name)) is None:
            yield f"index {index.name} is missing"
        elif not row.indisvalid:
            yield f"index {index.name} is invalid"
        elif _shape(exam, index) != (
            [*map(_plain, row.parts)],
            row.indisunique,
            _plain(row.predicate),
        ):
            yield f"index {index.name} has another definition"
    options = set(exam.connection.scalars(_OPTIONS, oid))
    if missing := [name for name in storage_settings(table) if name not in options]:
        yield f"{table.name} lacks the storage settings {', '.join(missing)}"


def _shape(exam: Examination, index: Index) -> tuple[list[str], bool, str]:
    predicate = index.dialect_options["postgresql"]["where"]
    options: Any = {"dialect": exam.connection.dialect, "compile_kwargs": {"include_table": False}}
    parts = [
        _plain(part.compile(**options)) for part in index.expressions if not isinstance(part, str)
    ]
    return parts, bool(index.unique), _plain(predicate)


def _plain(sql: object) -> str:
    """Without the brackets and casts that the server adds."""
    return "" if sql is None else _DECORATION.sub("", str(sql)).lower()
