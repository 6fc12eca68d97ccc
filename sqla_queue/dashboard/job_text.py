"""A job's text and values as pages show them: bounded in length, and without secrets."""

import json
import re
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup, escape

from sqla_queue.monitoring.formatting import printable
from sqla_queue.passwords import HIDDEN, is_secret, masked_start

_LONGEST = 50_000
_DEEPEST = 30
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"(:)?|-?\d[\d.eE+-]*|\b(?:true|false|null)\b)')


def line(value: object, longest: int = 300) -> str:
    """One line, with control characters and marks that reverse the text spelled out."""
    return printable(masked_start(str(value), longest))


def block(value: object) -> str:
    return printable(masked_start(str(value).rstrip(), _LONGEST), multiline=True)


def summary(values: object) -> str:
    """Arguments or columns as `name=value` on one line."""
    plain = _redacted(values)
    if not isinstance(plain, dict):
        return line(_json(plain))
    return line(", ".join(f"{name}={_json(value)}" for name, value in plain.items()))


def highlighted(value: object) -> Markup:
    text, end = block(_json(_redacted(value), indent=2)), 0
    parts: list[Markup] = []
    for token in _JSON_TOKEN.finditer(text):
        tone = "blue" if token[2] else "green" if token[1].startswith('"') else "amber"
        parts.append(escape(text[end : token.start()]))
        parts.append(Markup('<span class="toned {}">{}</span>').format(tone, token[1]))
        end = token.end()
    return Markup().join([*parts, escape(text[end:])])


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def _redacted(value: object, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        return "…"
    if isinstance(value, Mapping):
        return {
            str(name): HIDDEN if is_secret(name) else _redacted(item, depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redacted(item, depth + 1) for item in value]
    return value
