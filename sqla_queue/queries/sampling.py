"""Reading every nth block of a table that is too large to read whole.

Unlike TABLESAMPLE's, the blocks are evenly spaced and can be kept to a part of the table. Rows
stand roughly in order of arrival, so even spacing gives much closer estimates.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    FromClause,
    Table,
    cast,
    func,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy.types import UserDefinedType

from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus_shards import read_about
from sqla_queue.db.expressions import AnySelect, TableOid, constant
from sqla_queue.db.settings import BLOCK_SCANS, TABLE_SCANS, configured

SAMPLED_BLOCKS = 1_000

_SIZES = text("""
SELECT coalesce(pg_relation_size(relid), 0) / current_setting('block_size')::int
FROM (SELECT CAST(:table AS oid) UNION SELECT relid::oid FROM pg_partition_tree(CAST(:table AS oid))
) AS parts (relid)""")

Summary = Callable[[FromClause], AnySelect]


@dataclass(frozen=True)
class BlockSample:
    """Some blocks of a table, in each of its partitions. Without `blocks`, all of it."""

    blocks: Sequence[int] | None = None
    weight: int = 1
    """How many rows each row read stands for."""

    @property
    def is_partial(self) -> bool:
        return self.blocks is not None

    def read(self, connection: Connection, rows: AnySelect, summary: Summary) -> Sequence[Any]:
        """Run `summary` over the sampled part of `rows`, which is a plain SELECT on one table."""
        source: FromClause = rows.subquery("sampled")
        if self.blocks is not None:
            blocks = unnest("blocks", {"number": BigInteger()}, {"blocks_number": self.blocks})
            in_block = rows.where(
                literal_column("ctid") >= _address(blocks.c.number),
                literal_column("ctid") < _address(blocks.c.number + constant(1)),
            )
            each = in_block.offset(constant(0)).correlate(blocks).lateral("in_block")
            joined = select(each, blocks.c.number.label("block_number"))
            source = joined.select_from(blocks.join(each, true())).subquery("sampled")
        with configured(connection, BLOCK_SCANS if self.is_partial else TABLE_SCANS):
            return connection.execute(summary(source)).all()


WHOLE = BlockSample()


def sizes(connection: Connection, table: Table) -> Sequence[int]:
    """The length in blocks of the table, or of each of its partitions."""
    oid = connection.scalar(select(TableOid(table)))
    return [row[0] for row in read_about(connection, _SIZES, oid)]


def spread_over(lengths: Sequence[int], blocks: int) -> BlockSample:
    """A sample of about `blocks` blocks in all, from partitions of these lengths."""
    step = math.ceil(sum(lengths) / blocks)
    return BlockSample(range(step // 2, max(lengths), step), step) if step > 1 else WHOLE


def sample_of(connection: Connection, table: Table, *, whole_up_to: int = 0) -> BlockSample:
    """The whole table if it is small or has up to about `whole_up_to` rows, or else a sample."""
    sample = spread_over(sizes(connection, table), SAMPLED_BLOCKS)
    if sample.is_partial and whole_up_to:
        rows = select(constant(1).label("one")).select_from(table)
        [(count,)] = sample.read(connection, rows, lambda seen: select(func.count(seen.c.one)))
        if count * sample.weight <= whole_up_to:
            return WHOLE
    return sample


class _Tid(UserDefinedType[str]):
    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "tid"


def _address(block: Any) -> Any:
    return cast(func.concat(constant("("), block, constant(",0)")), _Tid())
