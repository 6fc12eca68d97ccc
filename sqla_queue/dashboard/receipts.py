"""Making each change once, and telling what it did.

A change leaves a receipt in the registry table, in its own transaction. When a double click or a
reload asks for it again, at any process, the receipt answers. Anybody can craft a URL, so the next
page's URL names only the receipt, never the text to show.
"""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

import msgspec
from sqlalchemy import update
from sqlalchemy.dialects.postgresql import insert
from starlette.responses import RedirectResponse, Response

from sqla_queue.dashboard.visit import Notice, Visit
from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW, Condition, from_now
from sqla_queue.db.registry import Kind
from sqla_queue.db.sessions import connection_for

KEPT_FOR = 3600.0


@dataclass(frozen=True)
class Receipt:
    name: str
    at: datetime
    back: str
    """The page to go on to, as `Visit.here` gave it."""
    plan: Any = None
    """What is to be confirmed."""
    notice: Notice | None = None
    """What was done, once it is."""


def once(visit: Visit, change: Callable[[], Notice]) -> Response:
    """Make a change and commit it, unless the same form of the same page has asked for it."""
    form = visit.visitor.form
    request = f"{visit.request.url.path} {form}" if "once" in form else secrets.token_hex()
    name = hashlib.sha256(request.encode()).hexdigest()[:32]
    _add(visit, name, None)
    receipt = read(visit, name, lock=True)
    assert receipt
    return settle(visit, receipt, change)


def ask(visit: Visit, plan: object) -> Response:
    """Keep a plan, and lead to the page that asks whether to carry it out."""
    name = secrets.token_hex(16)
    _add(visit, name, plan)
    visit.session.commit()
    return RedirectResponse(visit.url("confirm", plan=name), 303)


def settle(visit: Visit, receipt: Receipt, change: Callable[[], Notice]) -> Response:
    """Make the change of a locked receipt, unless it has been made."""
    if receipt.notice is None:
        data = {"back": receipt.back, "notice": msgspec.to_builtins(change())}
        settled = update(visit.source.columns.registry).values(data=data, updated_at=NOW)
        _execute(visit, settled.where(_is_named(visit, receipt.name)))
    visit.session.commit()
    return RedirectResponse(back_url(visit, receipt.back, did=receipt.name), 303)


def read(visit: Visit, name: str, *, lock: bool = False) -> Receipt | None:
    if not (name.isascii() and name.isalnum()):
        return None
    c = visit.source.columns
    entries = registry.entries(c, Kind.RECEIPT).where(_is_named(visit, name), ~_is_old(visit))
    entry = _execute(visit, entries.with_for_update() if lock else entries).first()
    if entry is None:
        return None
    return msgspec.convert({"name": name, "at": entry.updated_at, **entry.data}, Receipt)


def notice_of(visit: Visit) -> Notice | None:
    """What the change that led to this page did."""
    receipt = read(visit, visit.query.get("did", ""))
    return receipt.notice if receipt else None


def back_url(visit: Visit, back: str, **more: str) -> str:
    """A form could name any URL to go back to, so only this queue's pages are built."""
    page, _, query = back.partition("?")
    url = visit.url(page if page.isalpha() else "", **more)
    return f"{url}{'&' if '?' in url else '?'}{query}" if query else url


def _add(visit: Visit, name: str, plan: object) -> None:
    c = visit.source.columns
    _execute(visit, registry.remove_unlocked(c, Kind.RECEIPT, _is_old(visit)))
    back = quote(visit.visitor.form.get("back", ""), safe="?=&%+")
    data = {"back": back, "plan": msgspec.to_builtins(plan)}
    entry = insert(c.registry).values(kind=Kind.RECEIPT.value, name=name, data=data, updated_at=NOW)
    _execute(visit, entry.on_conflict_do_nothing())


def _is_named(visit: Visit, name: str) -> Condition:
    entry = visit.source.columns.registry.c
    return (entry.kind == Kind.RECEIPT.value) & (entry.name == name)


def _is_old(visit: Visit) -> Condition:
    return visit.source.columns.registry.c.updated_at < from_now(-KEPT_FOR)


def _execute(visit: Visit, statement: Any) -> Any:
    return connection_for(visit.session, visit.source.columns).execute(statement)
