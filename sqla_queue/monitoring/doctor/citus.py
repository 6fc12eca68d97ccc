"""On Citus, where the queue's table is, and whether the nodes have committed all they should."""

from sqla_queue.db.citus import has_extension
from sqla_queue.db.citus_recovery import has_unfinished_commits
from sqla_queue.db.citus_shards import shard_of
from sqla_queue.monitoring.doctor.examination import Examination


def cluster(exam: Examination) -> None:
    if not has_extension(exam.connection):
        return
    shard = shard_of(exam.connection, exam.table.oid)
    node = shard and f"{shard.host}:{shard.port}"
    exam.add_reading("citus", "Citus", f"on {node or 'the coordinator'}", {"node": node})
    if shard:
        exam.cannot_see("WAL, connections and old snapshots are the coordinator's, not the node's")
    if has_unfinished_commits(exam.connection):
        exam.add_finding(
            "unfinished_commit",
            "A node has yet to commit a transaction that the coordinator has committed",
            "Run SELECT recover_prepared_transactions(), and let the workers' role execute that",
        )
