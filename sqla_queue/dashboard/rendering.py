"""The templates, and what they may use."""

from datetime import UTC
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse

from sqla_queue.dashboard import formatting, jobs, news
from sqla_queue.dashboard.visit import Visit
from sqla_queue.monitoring.spelling import format_duration
from sqla_queue.operations.reading.typed import key_as_text

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "line": formatting.line,
    "block": formatting.block,
    "summary": formatting.summary,
    "highlighted": formatting.highlighted,
    "compact": formatting.compact,
    "counted": formatting.counted,
    "duration": format_duration,
    "utc": lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    "key": key_as_text,
    # Browsers rewrite line breaks in a form's values, so names and keys travel percent-encoded.
    "quoted": quote,
    "state": jobs.state,
    "arguments": jobs.arguments,
    "changes": jobs.changes,
    "own_values": jobs.own_values,
    "progress": jobs.progress,
}


def render(visit: Visit, template: str, /, **context: Any) -> HTMLResponse:
    page = _templates.get_template(f"{template}.html")
    return HTMLResponse(page.render(visit=visit, news=news.read(visit.query), **context))
