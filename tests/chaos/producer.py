"""A producer process of a run. After a kill, it carries on from its ledger."""

import random
import sys
import time
from itertools import count

from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import DBAPIError

from sqla_queue import QueueSession
from tests.chaos import app, dead_hooks, debounce, workload
from tests.chaos.app import flow_control, ledger
from tests.chaos.tables import Parcel, Receipt, Tally

_ROLLED_BACK = 0.1
_BACKLOG = 10_000
_BIG_TENANT, _SMALL_TENANT = {"tenant_id": 1}, {"tenant_id": 2}


def produce(index, seed, least):
    """Stay a backlog ahead of the workers, until there are enough and the faults are over."""
    book = f"producer {index}"
    earlier = ledger.entries(book)
    committed = sum(entry["event"] == "committed" for entry in earlier)
    first = earlier[-1]["transaction"] + workload.PRODUCERS if earlier else index
    for transaction in count(first, workload.PRODUCERS):
        jobs = committed * workload.JOBS_PER_TRANSACTION * workload.PRODUCERS
        if jobs >= least and ledger.entries("faults over"):
            return
        while jobs > ledger.count_starts() + _BACKLOG:
            time.sleep(0.01)
        rolls_back = random.Random(f"{seed} {transaction}").random() < _ROLLED_BACK
        ledger.note(book, transaction=transaction, event="begun")
        try:
            with QueueSession(app.engine) as session:
                unique_ids = _fill(session, transaction)
                ledger.note(book, transaction=transaction, event="written", unique_ids=unique_ids)
                session.rollback() if rolls_back else session.commit()
        except DBAPIError as error:
            ledger.note(book, transaction=transaction, event="failed", error=str(error.orig))
            time.sleep(0.2)
        else:
            event = "rolled back" if rolls_back else "committed"
            ledger.note(book, transaction=transaction, event=event)
            committed += not rolls_back


def _fill(session, transaction):
    """Enqueue the transaction's jobs, and return the ids that its unique requests were given."""
    numbers, key = workload.contents(transaction), workload.unique_key(transaction)
    session.add(Receipt(transaction=transaction, unique_key=key))
    for name in ("plain", "plain_async", "flaky", "write_async", "capped", "paced"):
        if name in numbers:
            task = app.jobs.tasks[name].using(columns=_BIG_TENANT)
            session.enqueue_many(task, [{"number": number} for number in numbers[name]])
    session.enqueue(app.plain.using(columns=_SMALL_TENANT), *numbers["small_tenant"])
    for number in numbers["staged"]:
        session.enqueue(app.staged, number)
    for number in numbers["row"]:
        session.enqueue(Parcel(number=number))
    for kind in ("bad_item", "item"):
        for number in numbers.get(kind, ()):
            session.enqueue(app.store, (number, kind == "bad_item"))

    def write(kind, number, tenant=None, **options):
        task = app.write.using(columns=tenant or {}, **flow_control(**options))
        return session.enqueue(task, number, kind)

    for number in numbers["write"]:
        write("write", number, _BIG_TENANT)
    for number in numbers.get("serial", ()):
        write("serial", number, serial=workload.serial_key(number))
    if "parent" in numbers:
        parents = [write("parent", number) for number in numbers["parent"]]
        write("tail", *numbers["tail"], after=write("join", *numbers["join"], after=parents))

    savepoint = session.begin_nested()
    write("write", workload.undone_number(transaction))
    session.flush()
    savepoint.rollback()

    refresh = app.refresh.using(delay=workload.UNIQUE_DELAY, **flow_control(unique=key))
    requests = [session.enqueue(refresh, key) for _ in range(2)]
    session.flush()
    dead_hooks.request(session, app.doomed, transaction)
    app.request_workflows(session, transaction)
    debounce.request(session, app.reindex, transaction)
    _increment(session, transaction, numbers)  # last, since the row stays locked from here on
    return [request.id for request in requests]


def _increment(session, transaction, numbers):
    """Increment a hot row, and enqueue jobs that do the same."""
    first = insert(Tally).values(id=workload.tally_of(transaction), total=1)
    upsert = first.on_conflict_do_update(index_elements=["id"], set_={"total": Tally.total + 1})
    tally = session.scalar(upsert.returning(Tally))
    for name in workload.INCREMENTS:
        for number in numbers[name]:
            session.enqueue(app.jobs.tasks[name], number, tally)
    session.flush()


if __name__ == "__main__":
    app.end_with_parent()
    produce(*map(int, sys.argv[1:]))
