"""A pytest plugin for the reused tests. It skips those that cannot run on Citus, and says why."""

import re

import pytest

from tests.citus.layouts import IN_SCHEMA, LAYOUT, LAYOUTS, ON_COORDINATOR, run

BOTH, COORDINATOR, SCHEMA = LAYOUTS, [ON_COORDINATOR], [IN_SCHEMA]
# These go by the server's statistics of a table, and so need tables that are as new.
_READ_COUNTERS = r"/test_plans\.py|behind_an_old_snapshot|test_workers_that_disagree_on_a_limit"
# For each reason, patterns of the tests' ids, and the layouts in which it holds for them.
SKIPPED = {
    "It runs on a plain server of its own, behind PgBouncer": {r"\[.*pooled": BOTH},
    "It needs a second database, and a PREPARE TRANSACTION, which Citus keeps for itself": {
        "test_two_phase_commit_across_binds": BOTH,
    },
    "It counts statements, and on Citus some work takes more of them": {
        "test_an_idle_claim_is_one_statement": BOTH,
        "test_completions_go_with_the_claim_under_a_loose_limit": BOTH,
        "test_jobs_of_one_flush_are_stored_as_each_would_be_alone": BOTH,
        "test_busy_producer_does_not_notify_in_every_transaction": BOTH,
    },
    "It commits and cuts the connection where, on Citus, one more statement has to follow": {
        r"test_a_step_whose_commit_got_no_answer_is_looked_up_and_not_repeated\[True": BOTH,
    },
    "It compares the transaction ids of rows that are on different servers": {
        "test_a_first_run_reads_no_steps_and_jobs_share_their_commits": COORDINATOR,
    },
    "Its own UPDATE calls a volatile function, which Citus refuses on a distributed table": {
        "test_deaths_that_an_older_version_wrote_are_found_once": SCHEMA,
    },
    "On a node, signals are read from the start, so an old snapshot does slow that down": {
        "test_releasing_behind_an_old_snapshot_does_not_walk_finished_jobs": SCHEMA,
    },
    "It makes a trigger, which Citus allows on no distributed table": {
        "test_slow_writes_go_side_by_side": BOTH,
        "test_a_listener_that_sets_the_tenant_sets_it_for_each_jobs_own_write": BOTH,
        "test_no_job_gets_those_of_one_that_a_trigger_has_skipped": SCHEMA,
        r"test_refused_waiting_jobs_are_reported_once_and_go_on_later\[deferred": SCHEMA,
    },
    "Its own query locks rows across shards, which Citus refuses": {
        "test_locked_rows_take_turns_and_never_run_twice": COORDINATOR,
        "test_locked_goes_anywhere_in_the_annotation": COORDINATOR,
        r"test_a_row_that_a_later_step_locks_is_read_afresh\[select": COORDINATOR,
    },
    "A claim's condition cannot read a table that is distributed by a column": {
        r"test_where_may_be_any_condition\[(has|subquery)": COORDINATOR,
    },
    "Jobs share no commit on a table that is distributed by a column": {
        "test_jobs_that_end_together_commit_together": COORDINATOR,
    },
    "It alters an identity column, which Citus refuses on a distributed table": {
        "test_ids_that_other_producers_interrupt_are_all_returned": SCHEMA,
    },
    "It reads the coordinator's counters or plans, which don't show the work of a node": {
        r"/test_plans\.py": SCHEMA,
        "test_many_on_one_moment_and_an_idle_look_behind_an_old_snapshot": SCHEMA,
        "test_workers_that_disagree_on_a_limit_do_not_move_its_jobs_back_and_forth": SCHEMA,
    },
}


def pytest_collection_modifyitems(items):
    for reason, tests in SKIPPED.items():
        patterns = [pattern for pattern, layouts in tests.items() if LAYOUT in layouts]
        for item in items:
            if any(re.search(pattern, item.nodeid) for pattern in patterns):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    reads_counters = re.search(_READ_COUNTERS, item.nodeid)
    run.wants_tables = not (reads_counters or {"app", "shop"}.isdisjoint(item.fixturenames))
