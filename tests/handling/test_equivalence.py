"""A handler cannot tell whether its job shared a commit or had a transaction of its own."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import create_async_engine

from tests.handling.random_handlers import (
    CONTESTED,
    JOBS,
    MODELS,
    RIVALS,
    Account,
    Application,
    Base,
    Scenario,
    in_order,
    starting_rows,
)
from tests.support.app import ASYNC_DRIVER, SYNC_DRIVER
from tests.support.databases import scratch_database

# SQLAlchemy rightly warns of some things that random handlers do.
pytestmark = pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")

QUICK, ALL = 6, 126
NUMBERS = range(1, JOBS + 1)

# A row that a job has inserted has its id by chance, so it goes by its name.
_ROWS = """
    SELECT to_jsonb(t) - 'id' - 'account_id' || jsonb_build_object('account', a.name), t.xmin::text
    FROM {table} AS t LEFT JOIN accounts AS a ON a.id::text = to_jsonb(t) ->> 'account_id'
    ORDER BY t.id
"""
_ENQUEUED = """
    SELECT payload ->> 'author', status, payload ->> 'note' IS NOT NULL, notes.name
    FROM jobs LEFT JOIN notes ON notes.id::text = payload ->> 'note'
    WHERE task = 'follow_up' ORDER BY 1, jobs.id
"""


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(ALL)],
)
def test_shared_commits_and_own_transactions_come_to_the_same(server_url, seed):
    assert_both_ways_agree(server_url, Scenario.draw(seed))


RARE_CASES = {
    "ids follow the order of add()": ["insert", "insert with a colour", "insert"],
    "a second delete is no conflict": ["delete", "flush", "delete"],
    "an expired row is reloaded once": ["roll back", "write NULL"],
    "a savepoint is no conflict": ["move to another parent", "undo a savepoint", "delete"],
}


@pytest.mark.parametrize("case", RARE_CASES)
def test_they_do_in_cases_that_few_seeds_draw(server_url, case):
    scripts = {n: ["overwrite"] for n in NUMBERS} | {2: RARE_CASES[case]}
    listeners = [("refresh", Account, False)]
    assert_both_ways_agree(server_url, Scenario(scripts, listeners, session_options={}))


def assert_both_ways_agree(server_url, scenario):
    shared = play(server_url, scenario, may_share=True)
    own = play(server_url, scenario, may_share=False)

    assert own.most_jobs_in_a_commit == 1
    assert (shared.most_jobs_in_a_commit > 1) is scenario.can_share
    for side in (shared, own):
        assert side.runs == dict.fromkeys(NUMBERS, 1), [
            scenario.scripts[n] for n in NUMBERS if side.runs[n] != 1
        ]
        assert side.rows[CONTESTED]["accounts", f"row {CONTESTED}"]["balance"] == 10 + RIVALS
        assert side.events[None] == [], "A listener ran outside every job's context"
    for number in range(1, JOBS + RIVALS + 1):
        job = f"Job {number}: {scenario.scripts.get(number)}, with {scenario.listeners}"
        assert shared.outcomes[number] == own.outcomes[number], job
        assert shared.rows[number] == own.rows[number], job
        assert in_order(shared.events[number]) == in_order(own.events[number]), job
    assert shared.rows == own.rows
    assert shared.enqueued == own.enqueued
    for number in NUMBERS:
        assert [*shared.rows[number]] == [*own.rows[number]], f"The order of job {number}'s ids"


def play(server_url, scenario, *, may_share):
    """Run the scenario in a new database, and return all that came of it."""
    with scratch_database(server_url) as url:
        engine = create_engine(url.set(drivername=f"postgresql+{SYNC_DRIVER}"))
        async_engine = create_async_engine(url.set(drivername=f"postgresql+{ASYNC_DRIVER}"))
        if not may_share:  # such a listener might set up each transaction for its job
            for each in (engine, async_engine.sync_engine):
                event.listen(each, "begin", lambda connection: None)
        try:
            with engine.begin() as connection:
                Base.metadata.create_all(connection)
                for statement in starting_rows():
                    connection.exec_driver_sql(statement)
            application = Application(scenario, engine, async_engine)
            application.work()
            return results_of(application)
        finally:
            engine.dispose()


def results_of(application):
    rows, jobs_of_commit = defaultdict(dict), defaultdict(set)
    with application.Session() as session:
        for table in (model.__tablename__ for model in MODELS):
            for row, commit in session.execute(text(_ROWS.format(table=table))):
                number = int(row["name"].split()[1].split(".")[0])
                if row["made_by"] != "setup" or row["changed_by"]:
                    jobs_of_commit[commit].add(number)
                if number == CONTESTED:  # whichever rival came last
                    del row["changed_by"]
                rows[number][table, row["name"]] = row
        jobs = [application.jobs.get(session, n) for n in range(1, JOBS + RIVALS + 1)]
        return SimpleNamespace(
            rows=rows,
            most_jobs_in_a_commit=max(map(len, jobs_of_commit.values())),
            outcomes={job.id: outcome_of(job) for job in jobs},
            enqueued=session.execute(text(_ENQUEUED)).all(),
            runs=application.runs,
            events=application.events,
        )


def outcome_of(job):
    """Of an error, only its type counts, since its message may quote a generated id."""
    return job.status, job.attempts, job.result, (job.last_error or "").partition(":")[0]
