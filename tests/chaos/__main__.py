"""`python -m tests.chaos`: move jobs through faults, audit them, and exit 1 on any finding."""

import shutil
import subprocess
import sys
import tempfile

import click

from tests.chaos import faults, hosts
from tests.chaos.run import Plan, carry_out

SCENARIOS = ["faults", "hosts", "failover", "supervised", "unfenced", "unchecked"]
HARM_WITHOUT = {"fencing": "doubled effects", "checking": "lost updates"}
RESUMES_WITHIN = 5


def plan_of(scenario, jobs, fault_count, seed):
    side_jobs = min(jobs, 20_000)
    match scenario:
        case "faults":
            return Plan(jobs, faults.mixed(fault_count, seed), seed)
        case "hosts":
            cuts = [faults.cut_off_host] * 2 + [faults.cut_off_handler_until_the_end]
            cuts += [faults.cut_off_committer_until_the_end]
            return Plan(side_jobs, cuts, seed, on_hosts=True)
        case "failover":
            return Plan(side_jobs, [faults.kill_worker, faults.promote_standby], seed)
        case "supervised":
            deaths = [faults.kill_supervised_process] * 2 + [faults.kill_worker]
            outages = [faults.freeze_worker, faults.stall_connections, faults.crash_server]
            options = ("--processes=1", "--max-jobs=3000")
            return Plan(side_jobs, deaths + outages + deaths, seed, worker_options=options)
        case "unfenced":
            return Plan(10_000, [faults.freeze_worker] * 6, seed, without="fencing")
        case "unchecked":
            return Plan(10_000, [], seed, without="checking")


def passes(plan, keep):
    folder = tempfile.mkdtemp(prefix="sqla-queue-chaos-")
    click.echo(f"The ledger and the logs are in {folder}, and stay there if this fails.")
    report = carry_out(plan, folder)
    click.echo(report)
    if plan.without:
        harm = HARM_WITHOUT[plan.without]
        click.echo(f"{plan.without.capitalize()} was taken out, so the audit has to find {harm}.")
        has_passed = harm in report.failures
    else:
        has_passed = not report.failures and max(report.resumptions, default=0) <= RESUMES_WITHIN
    if has_passed and not keep:
        shutil.rmtree(folder)
    click.echo("Passed.\n" if has_passed else "Failed.\n")
    return has_passed


@click.command(context_settings={"show_default": True})
@click.argument("scenarios", nargs=-1, type=click.Choice(SCENARIOS))
@click.option("--jobs", type=click.IntRange(10_000), default=1_000_000, help="At least this many.")
@click.option("--faults", "fault_count", type=click.IntRange(0), default=200)
@click.option("--seed", default=1)
@click.option("--keep", is_flag=True, help="Keep the ledger and the logs of a run that passes.")
@click.option("--in-private-network", is_flag=True, hidden=True)
def main(scenarios, jobs, fault_count, seed, keep, in_private_network):
    """Run the given scenarios, or all of them."""
    results = []
    for scenario in scenarios or SCENARIOS:
        plan = plan_of(scenario, jobs, fault_count, seed)
        if plan.on_hosts and not in_private_network:
            options = [f"--jobs={jobs}", f"--seed={seed}", "--in-private-network"]
            options += ["--keep"] * keep
            again = [sys.executable, "-m", "tests.chaos", scenario, *options]
            results.append(subprocess.call(hosts.in_private_network(again)) == 0)
        else:
            click.echo(f"Scenario {scenario}, seed {seed}")
            results.append(passes(plan, keep))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
