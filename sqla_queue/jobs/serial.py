"""Serial keys: the jobs of one key run one at a time, in order.

Such a job is inserted as `waiting`, which claims ignore. Both its insertion and its end leave a
signal (see `signals.py`), on which the key's oldest job is released. Dead jobs hold nobody up.
"""

from collections.abc import Iterable

from sqlalchemy import Connection, Text, Update, func, select, true

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import NOW, constant, still_has_status, update_queue
from sqla_queue.db.keys import looks_up
from sqla_queue.schema.columns import JobColumns, per_model


def release_next(connection: Connection, c: JobColumns, keys: Iterable[str]) -> None:
    """Make the first job of each key pending, unless the key has a pending or running job."""
    connection.execute(_release_next(c), {"keys_key": list(keys)})


@per_model
def _release_next(c: JobColumns) -> Update:
    keys, line = unnest("keys", {"key": Text()}), c.table.alias("line")
    first = (
        select(line.c.id, line.c.status)
        .where(line.c.serial_key == keys.c.key, line.c.status != constant("dead"))
        .order_by(line.c.status, line.c.id)
        .limit(constant(1))
        .lateral("_first_in_line")
    )
    firsts = select(first).select_from(keys.join(first, true())).subquery("_firsts")
    values = {c.status: constant("pending"), c.run_at: func.greatest(c.run_at, NOW)}
    return update_queue(c, values).where(
        looks_up(c.id, firsts.c.id),
        firsts.c.status == constant("waiting"),
        still_has_status(c, "waiting"),
        func.coalesce(c.parents_left, constant(0)) == constant(0),
    )
