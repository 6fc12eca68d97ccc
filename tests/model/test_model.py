import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.model.machine import JobMachine, RowMachine


@pytest.mark.timeout(600)
@pytest.mark.parametrize("machine", [JobMachine, RowMachine])
@pytest.mark.parametrize("examples", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_the_queue_agrees_with_the_model(app, machine, examples):
    app.jobs.task(name="nothing")(lambda: None)
    queue = app.jobs if machine is JobMachine else app.emails

    @seed(examples)
    def make():
        return machine(app, queue)

    run_state_machine_as_test(
        make,
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
