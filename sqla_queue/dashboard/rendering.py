"""The templates, and what they may use."""

from datetime import UTC
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse

from sqla_queue.dashboard import job_details, steps
from sqla_queue.dashboard.visit import Visit
from sqla_queue.monitoring import formatting, states
from sqla_queue.passwords import is_secret
from sqla_queue.queries.causes import fixed_parts
from sqla_queue.queries.parsing import key_as_text

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "line": job_details.line,
    "first_line": formatting.first_line,
    "block": job_details.block,
    "summary": job_details.summary,
    "highlighted": job_details.highlighted,
    "number": formatting.format_count,
    "counted": formatting.counted,
    "duration": formatting.format_duration,
    "relative": formatting.relative,
    "utc": lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    "key": key_as_text,
    "fixed_parts": fixed_parts,
    # Browsers rewrite line breaks in a form's values, so names and keys travel percent-encoded.
    "quoted": quote,
    "state": states.job_state,
    "time": states.job_time,
    "worker_badge": states.worker_badge,
    "schedule_badge": states.schedule_badge,
    "schedule_timing": states.schedule_timing,
    "schedule_problem": states.schedule_problem,
    "outcomes": states.schedule_outcomes,
    "last_run": states.last_run,
    "arguments": job_details.arguments,
    "changes": job_details.changes,
    "for_a_list": job_details.for_a_list,
    "has_lapsed": job_details.has_lapsed,
    "has_worker": job_details.has_worker,
    "own_values": job_details.own_values,
    "timeline": steps.timeline,
    "progress": job_details.progress,
}
_templates.tests |= {"secret": is_secret, "masked": job_details.has_password}


def render(visit: Visit, template: str, /, **context: Any) -> HTMLResponse:
    page = _templates.get_template(f"{template}.html")
    return HTMLResponse(page.render(visit=visit, **context))
