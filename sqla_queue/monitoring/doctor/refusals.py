"""The jobs that workers pass over, because the database refuses to write their rows."""

from sqla_queue.monitoring.doctor.examination import Examination
from sqla_queue.monitoring.formatting import listed


def refused_jobs(exam: Examination) -> None:
    # Several workers meet the same rows, so the one that knows of most speaks for each cause.
    reports = sorted((each for w in exam.workers for each in w.refusals), key=lambda r: r.count)
    for report in {each.message: each for each in reports}.values():
        jobs = listed(report.examples, total=report.count)
        exam.add_finding(
            "refused_job",
            f"{'Job' if report.count == 1 else 'Each of jobs'} {jobs}: {report.message}",
            "Mend the rows, or the constraint, trigger or policy. Workers try again by themselves",
            critical=True,
        )
