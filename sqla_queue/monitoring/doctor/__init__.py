"""What is wrong with a queue, what to do about it, and whether it has outgrown PostgreSQL."""

from sqla_queue.monitoring.doctor.checks import diagnose
from sqla_queue.monitoring.doctor.examination import Thresholds
from sqla_queue.monitoring.doctor.results import Diagnosis, Finding, Reading, Severity

__all__ = ["Diagnosis", "Finding", "Reading", "Severity", "Thresholds", "diagnose"]
