"""Large arguments, which are stored once, in a table beside the job's.

PostgreSQL cannot share a large value between two tables, so moving a job to history would write
its payload a second time. Arguments above `LARGE` bytes are therefore left out of `payload`, which
holds their size under the key `LEFT_OUT` instead. Small ones stay, so that queries, indexes and
generated columns still find them. A payload without that key is whole, however large it is.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import msgspec
from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Connection,
    FromClause,
    Insert,
    Integer,
    Numeric,
    Table,
    Text,
    Update,
    bindparam,
    case,
    cast,
    column,
    func,
    select,
    table,
    update,
)
from sqlalchemy.dialects.postgresql import JSONB, insert
from sqlalchemy.orm import InstanceState, QueryContext
from sqlalchemy.orm.attributes import set_committed_value

from sqla_queue.codec.notes import LEFT_OUT, fields, lacks_some
from sqla_queue.db.arrays import array, unnest
from sqla_queue.db.expressions import AnySelect, constant
from sqla_queue.db.keys import looks_up
from sqla_queue.db.precompiled import fetch
from sqla_queue.schema.columns import JobColumns, Key, columns_of, per_model

LARGE = 4096
"""Below this, a second row and a second read would cost more than writing the value again."""

_MOST_BYTES = 2**30


class Claimed(Protocol):
    key: Key
    payload: str


def split(c: JobColumns, payload: bytes) -> tuple[bytes, bytes | None]:
    """What the job's own row holds, and the large arguments as one line of JSON, if it has any."""
    if len(payload) <= LARGE or not c.keeps_history:
        return payload, None
    arguments = fields(payload)
    names = [name for name, value in arguments.items() if len(value) > LARGE]
    if not names:
        return payload, None
    large = msgspec.json.encode({name: arguments.pop(name) for name in names})
    return msgspec.json.encode({**arguments, LEFT_OUT: len(large)}), large.replace(b"\n", b" ")


def split_lines(c: JobColumns, lines: bytearray) -> tuple[bytes | bytearray, list[bytes | None]]:
    """`split()` for payloads that stand one a line. The list is empty if none is large."""
    # A large line covers a whole window of half that size, so most chunks are cleared cheaply.
    step = LARGE // 2
    if all(lines.find(b"\n", at, at + step) >= 0 for at in range(0, len(lines) - step, step)):
        return lines, []
    own, large = zip(*(split(c, line) for line in bytes(lines).split(b"\n")), strict=True)
    return b"\n".join(own), list(large)


def store(connection: Connection, c: JobColumns, jobs: Iterable[tuple[int, bytes | None]]) -> None:
    """Store what `split()` has left out, by job id, in the transaction that inserted the jobs."""
    if large := {job_id: arguments for job_id, arguments in jobs if arguments}:
        lines = b"\n".join(large.values()).decode()
        connection.execute(_store(c), {"large_ids": list(large), "large_lines": lines})


@per_model
def _store(c: JobColumns) -> Insert:
    lines = func.string_to_array(bindparam("large_lines", type_=Text), constant("\n"))
    rows = select(func.unnest(array("large_ids", BigInteger(), {})), cast(func.unnest(lines), JSON))
    statement = insert(c.arguments).from_select(["job_id", "payload"], rows)
    # An id comes up again if somebody truncates the job table and restarts its identity.
    replaced = {"payload": statement.excluded.payload}
    return statement.on_conflict_do_update(index_elements=["job_id"], set_=replaced)


def restore(connection: Connection, c: JobColumns, jobs: Sequence[Claimed]) -> None:
    """Make the payloads of claimed jobs whole. `lacking()` says which need it."""
    by_id = {job.key[0]: job for job in jobs}
    for job_id, large in fetch(connection, _read(c), {"lacking_id": list(by_id)}):
        job = by_id[job_id]
        small = fields(job.payload)
        del small[LEFT_OUT]
        # The texts are joined, which spares parsing the large one twice.
        rest = f",{msgspec.json.encode(small).decode()[1:]}" if small else "}"
        job.payload = large.rstrip()[:-1] + rest


def lacking(jobs: Sequence[Claimed]) -> list[Claimed]:
    # Every claimed job comes by here, so most are spared the call.
    return [job for job in jobs if LEFT_OUT in job.payload and lacks_some(job.payload)]


@per_model
def _read(c: JobColumns) -> AnySelect:
    stored, wanted = c.arguments.c, unnest("lacking", {"id": BigInteger()})
    return select(stored.job_id, cast(stored.payload, Text)).where(
        looks_up(stored.job_id, wanted.c.id)
    )


def whole_payload(c: JobColumns, jobs: FromClause) -> ColumnElement[Any]:
    """The payload of the rows in `jobs`, live or in history, with their large arguments."""
    stored, payload = c.arguments.c, jobs.c[c.payload.key]
    whole = select(_merged(c, payload)).where(looks_up(stored.job_id, jobs.c[c.id.key]))
    found = func.coalesce(whole.correlate(jobs).scalar_subquery(), payload, type_=JSONB)
    return case((_has_size(payload), found), else_=payload)


def putting_back(c: JobColumns, jobs: Table) -> Update:
    """Make every payload in the job table, or in history, whole again."""
    payload = jobs.c[c.payload.key]
    # A lightweight table has no defaults, so the model's `onupdate` columns stay as they are.
    bare = table(jobs.name, column(payload.name), column(c.id.name), schema=jobs.schema)
    own = bare.c[payload.name]
    is_its_own = c.arguments.c.job_id == bare.c[c.id.name]
    return update(bare).where(is_its_own, _has_size(own)).values({own: _merged(c, own)})


def _merged(c: JobColumns, payload: ColumnElement[Any]) -> ColumnElement[Any]:
    """The row's own value wins, in case somebody has corrected an argument with plain SQL."""
    return cast(c.arguments.c.payload, JSONB).op("||")(payload.op("-")(_key()).self_group())


def size_left_out(payload: ColumnElement[Any]) -> ColumnElement[int]:
    """The bytes of a payload's large arguments, known without reading them."""
    size = func.least(func.abs(cast(payload.op("->")(_key()), Numeric)), constant(_MOST_BYTES))
    return case((_has_size(payload), cast(size, Integer)), else_=constant(0))


def _has_size(payload: ColumnElement[Any]) -> ColumnElement[bool]:
    return func.jsonb_typeof(payload.op("->")(_key())) == constant("number")


def _key() -> ColumnElement[str]:
    return cast(constant(LEFT_OUT), Text)


def complete_instance(state: InstanceState[Any], context: QueryContext | None, *_: object) -> None:
    """A listener that makes `Job.payload` whole on an instance that has just been loaded."""
    payload = state.dict.get("payload")
    if not (context and isinstance(payload, dict) and LEFT_OUT in payload and state.identity):
        return
    c = columns_of(state.class_).as_jobs
    assert c
    # The session takes `bind` out of the dict that it is given, and the next instance needs it too.
    found = context.session.connection(bind_arguments=dict(context.bind_arguments)).execute(
        _read(c), {"lacking_id": state.identity[:1]}, execution_options=_translation(context)
    )
    for _, large in found:
        small = {name: value for name, value in payload.items() if name != LEFT_OUT}
        set_committed_value(state.object, "payload", msgspec.json.decode(large) | small)


def _translation(context: QueryContext) -> dict[str, Any]:
    options = context.execution_options
    return {name: options[name] for name in ("schema_translate_map",) if name in options}
