"""The page that asks before a plan is carried out, and its answer."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sqla_queue.dashboard import receipts
from sqla_queue.dashboard.plans import Plan
from sqla_queue.dashboard.receipts import Receipt
from sqla_queue.dashboard.rendering import render
from sqla_queue.dashboard.visit import Notice, Visit
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import ArgumentError
from sqla_queue.monitoring import consequences
from sqla_queue.monitoring.job_changes import DISCARD, RESCHEDULE
from sqla_queue.monitoring.named_queues import declared_queues
from sqla_queue.queries import records
from sqla_queue.queries.parsing import duration_from_text, value_from_text

_PREVIEWED = 10


def confirm(visit: Visit) -> Response:
    return _ask(visit, _receipt(visit, visit.query))


def confirmed(visit: Visit) -> Response:
    receipt = _receipt(visit, visit.visitor.form, lock=True)

    def carry_out() -> Notice:
        plan = msgspec.convert(receipt.plan, Plan)
        return plan.carry_out(visit, **_move(visit) if plan.change is RESCHEDULE else {})

    discards = receipt.plan and receipt.plan["verb"] == DISCARD.verb
    back = "dead" if discards and receipt.back.startswith("job?") else receipt.back  # it is gone
    try:
        return receipts.settle(visit, replace(receipt, back=back), carry_out)
    except ArgumentError as error:  # shown beside the form, where it can be mended
        visit.session.rollback()
        response = _ask(visit, receipt, problem=str(error))
        response.status_code = 400
        return response


def _receipt(visit: Visit, fields: QueryParams, *, lock: bool = False) -> Receipt:
    receipt = receipts.read(visit, fields.get("plan", ""), lock=lock)
    if receipt is None:
        raise HTTPException(404, "A confirmation lasts for an hour. Choose the jobs again")
    return receipt


def _ask(visit: Visit, receipt: Receipt, problem: str | None = None) -> Response:
    back = receipts.back_url(visit, receipt.back)
    if receipt.notice:
        return render(visit, "confirmed", receipt=receipt, back=back)
    plan, queue = msgspec.convert(receipt.plan, Plan), visit.queue
    keys, c = plan.keys(visit), visit.source.columns
    some = (records.get(connection_for(visit.session, c), c, key) for key in keys[-_PREVIEWED:])
    return render(
        visit,
        "confirm",
        receipt=receipt,
        plan=plan,
        back=back,
        problem=problem,
        warning=consequences.warning(plan.change, queue, visit.session, keys),
        jobs=[job for job in some if job][::-1],
        queues=sorted(declared_queues(queue)),
    )


def _move(visit: Visit) -> dict[str, Any]:
    """The arguments for `reschedule()` that were typed."""
    form = visit.visitor.form
    when, priority, queue = (form.get(name, "").strip() for name in ("when", "priority", "queue"))
    if not (when or priority or queue):
        raise ArgumentError("Fill in what to change")
    move = _timing(when) if when else {}
    if priority:
        move["priority"] = value_from_text(visit.source.columns.priority, priority)
    return move | {"queue": queue or None}


def _timing(typed: str) -> dict[str, Any]:
    """From `now`, `in 2h`, `90s`, or a time, which is in UTC as on the pages unless it says."""
    words = typed.lower().removeprefix("in ")
    with suppress(ArgumentError):
        return {"delay": 0 if words == "now" else duration_from_text(words)}
    try:
        moment = datetime.fromisoformat(typed.upper().removesuffix("UTC").strip())
    except ValueError:
        raise ArgumentError(
            f"{typed!r:.80} is neither a delay such as 2h nor a time such as 2030-01-31 09:30"
        ) from None
    return {"run_at": moment if moment.tzinfo else moment.replace(tzinfo=UTC)}
