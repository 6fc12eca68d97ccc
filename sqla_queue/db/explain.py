"""Asking the server how it runs a statement."""

import json
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ClauseElement, Connection, Executable
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

PlanNode = dict[str, Any]


class _Explain(Executable, ClauseElement):
    inherit_cache = False

    def __init__(self, statement: ClauseElement, flags: str) -> None:
        self.statement = statement
        self.flags = flags


@compiles(_Explain)
def _explain(element: _Explain, compiler: SQLCompiler, **options: Any) -> str:
    return f"EXPLAIN ({element.flags}) {compiler.process(element.statement, **options)}"


def plan_nodes(
    connection: Connection, statement: ClauseElement, *, analyze: bool = False
) -> list[PlanNode]:
    """Every node of the statement's plan. With `analyze`, the statement is also run."""
    flags = "ANALYZE, BUFFERS, TIMING false, FORMAT JSON" if analyze else "FORMAT JSON"
    plan = connection.execute(_Explain(statement, flags)).scalar_one()
    plan = json.loads(plan) if isinstance(plan, str) else plan
    return list(_nodes(plan[0]["Plan"]))


def _nodes(node: PlanNode) -> Iterator[PlanNode]:
    yield node
    for child in node.get("Plans", ()):
        yield from _nodes(child)
    for task in node.get("Distributed Query", {}).get("Job", {}).get("Tasks", ()):  # on Citus
        for [remote] in task["Remote Plan"]:
            yield from _nodes(remote["Plan"])
