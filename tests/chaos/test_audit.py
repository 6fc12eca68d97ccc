"""The audit finds what it claims to, in the records of one transaction that are then spoiled."""

import time

import pytest
from sqlalchemy import create_engine, delete, insert, text, update

from tests.chaos import dead_hooks, debounce, workflows, workload
from tests.chaos.audit import audit
from tests.chaos.ledger import Ledger
from tests.chaos.run import Plan
from tests.chaos.tables import Base, Effect, Job, Receipt, Tally

TRANSACTION = 16
NUMBERS = workload.contents(TRANSACTION)
WRITE, BAD_ITEM = NUMBERS["write"][0], NUMBERS["bad_item"][0]
STAGED = NUMBERS["staged"][0]
WORKFLOW = workflows.numbers(TRANSACTION)[0]


@pytest.fixture
def findings_after(url, tmp_path):
    ledger, key, now = Ledger(tmp_path), workload.unique_key(TRANSACTION), int(time.time())
    for event in ("begun", "written", "committed"):
        ledger.note("producer 0", transaction=TRANSACTION, event=event, unique_ids=[1, 1])
    ledger.note("faults over", at=now)
    for _ in range(1 + workload.RATE):  # its sending, and as many starts as may come at once
        ledger.note("burst", at=0)
    effects = [("unique", 1), ("tick", now - 2), ("tick", now - 1), ("tick", now)]
    for kind, numbers in NUMBERS.items():
        for number in numbers:
            ledger.started(number)
            if kind not in (*workload.WITHOUT_SESSION, "bad_item"):
                effects.append((kind, number))
    effects += [("checkpoint", number) for number in NUMBERS["staged"]]
    effects.append((debounce.KIND, debounce.final_version(TRANSACTION)))
    effects += dead_hooks.owed(TRANSACTION)
    increments = 1 + sum(workload.INCREMENTS.values())

    engine = create_engine(url)
    with engine.begin() as connection:
        Base.metadata.create_all(connection)
        connection.execute(insert(Receipt).values(transaction=TRANSACTION, unique_key=key))
        connection.execute(insert(Effect), [effect(*each) | {"key": key} for each in effects])
        connection.execute(insert(Effect), list(effects_of_workflows()))
        connection.execute(update(Effect).where(Effect.kind == "row").values(writer="committer"))
        connection.execute(
            insert(Tally).values(id=workload.tally_of(TRANSACTION), total=increments)
        )

        def findings():
            def query(statement):
                return connection.execute(text(statement)).all()

            return audit(ledger, query, Plan(0, []), seen={}, seconds=0).failures.keys()

        def findings_after(spoil):
            before = findings()
            spoil(ledger) if callable(spoil) else connection.execute(spoil)
            return findings() - before

        yield findings_after
    engine.dispose()


def effect(kind, number):
    return {"kind": kind, "number": number, "started": 0, "seen": 1}


def of_workflow(kind, place, number=WORKFLOW):
    """The steps and children all drew zero."""
    seen = place if kind == workflows.MESSAGE else 0
    return effect(kind, number) | {"key": place, "seen": seen}


def effects_of_workflows():
    for number in workflows.numbers(TRANSACTION):
        for kind, count in workflows.WRITES.items():
            yield from (of_workflow(kind, place, number) for place in range(count))


def without_second(kind):
    return delete(Effect).where(Effect.kind == kind, Effect.number == WORKFLOW, Effect.key == 1)


SPOILED = {
    "lost": delete(Effect).where(Effect.number == WRITE),
    "doubled effects": insert(Effect).values(effect("write", WRITE)),
    "jobs from rolled-back transactions": lambda ledger: ledger.started(
        workload.undone_number(TRANSACTION)
    ),
    "dead without cause": insert(Job).values(task="plain", status="dead"),
    "lost updates": update(Tally).values(total=Tally.total - 1),
    "updates that nobody committed": update(Tally).values(total=Tally.total + 1),
    "commits=True: a commit was lost": lambda ledger: ledger.note(
        "checkpoints", number=STAGED, started=-1
    ),
    "ways to commit that no job took": update(Effect).values(writer="committer"),
    "unique: requests that no run saw": update(Effect)
    .where(Effect.kind == "unique")
    .values(seen=0),
    "limit: started too fast": lambda ledger: ledger.note("burst", at=0),
    "debounce: the last request never ran": delete(Effect).where(Effect.kind == debounce.KIND),
    "debounce: an undone request ran": insert(Effect).values(effect(debounce.KIND, 0)),
    "dead hooks: a death ran none": delete(Effect).where(Effect.kind == dead_hooks.AGAIN),
    "dead hooks: one too many": insert(Effect).values(effect(dead_hooks.AGAIN, 0)),
    "cron: ticks doubled or missed": update(Effect)
    .where(Effect.kind == "tick")
    .values(number=Effect.number * 2),
    "batches: too large, or a bad item kept": insert(Effect).values(effect("item", BAD_ITEM)),
    "steps: a write was lost": without_second(workflows.STEP),
    "steps: a write was doubled": insert(Effect).values(of_workflow(workflows.LAP, 1)),
    "steps: a replay gave another result": update(Effect)
    .where(Effect.kind == workflows.STEP)
    .values(seen=1),
    "messages: lost": without_second(workflows.MESSAGE),
    "messages: taken twice, or never sent": insert(Effect).values(
        of_workflow(workflows.MESSAGE, 1)
    ),
    "messages: out of order": update(Effect)
    .where(Effect.kind == workflows.MESSAGE)
    .values(seen=2 - Effect.seen),
    "children: never ran": without_second(workflows.CHILD),
    "children: started twice": insert(Effect).values(of_workflow(workflows.CHILD, 1)),
}


@pytest.mark.parametrize("finding", SPOILED)
def test_spoiled_records_give_their_finding_and_no_other(findings_after, finding):
    assert findings_after(SPOILED[finding]) == {finding}


@pytest.mark.parametrize(
    ("started", "written", "is_stale"),
    [(-2, -1, False), (-2, 1, True), (4e9, 4e9, True)],
    ids=["before the completing run", "overlapping it", "after it"],
)
def test_a_checkpoint_may_repeat_only_under_an_earlier_claim(
    findings_after, started, written, is_stale
):
    repeat = effect("checkpoint", STAGED) | {"started": started, "written": written}
    expected = {"commits=True: committed without the claim"} if is_stale else set()
    assert findings_after(insert(Effect).values(repeat)) == expected
