"""Deaths that the supervisor writes, and hooks that are killed themselves."""

import pytest


@pytest.mark.parametrize(
    ("hangs", "attempts", "error"),
    [
        ("false", 2, "died of signal 9"),
        pytest.param("true", 1, "its process was killed with SIGKILL", marks=pytest.mark.slow),
    ],
    ids=["crash", "timeout"],
)
def test_hook_writes_once_through_sigkill(app, run, hangs, attempts, error):
    payload = f'{{"hangs": {hangs}}}'
    app.sql("INSERT INTO jobs (task, payload) VALUES ('fatal', CAST(:p AS jsonb))", p=payload)
    supervisor = run("worker", "--processes", 1, "--burst", application="tests.faults.hooked:jobs")

    assert supervisor.exit_code() == 0
    assert app.effects() == [attempts]  # retry_on has no say in a crash, but has in a timeout
    assert app.counts() == {"dead": 1, "done": 1}
    assert error in app.get(1).last_error
    assert "Job 1 (fatal) is dead" in supervisor.output
