"""Taking an order back: one job of several steps, which may wait two weeks for the parcel."""

from dataclasses import dataclass
from datetime import timedelta

from shop import providers
from shop.database import jobs
from shop.models import Order
from sqla_queue import Context


@dataclass
class Inspection:
    """What the warehouse sends to the job once it has the parcel."""

    damage_cents: int = 0


@jobs.task(queue="returns", backoff=0.5)
def take_back(ctx: Context, order: Order) -> str:
    ctx.step("book pickup", providers.book_pickup, reference=f"return-{order.id}")
    try:
        inspection = ctx.wait_for("inspected", Inspection, timeout=timedelta(days=14))
    except TimeoutError:
        return "never sent back"
    cents = ctx.step("refund", refund, order, inspection)
    ctx.step("tell customer", providers.send_mail, order.email, f"We refunded {cents} cents")
    return "refunded"


def refund(order: Order, inspection: Inspection) -> int:
    """The change to the order commits with the step, so no retry makes it twice."""
    cents = max(order.cents - inspection.damage_cents, 0)
    providers.refund(order.card, cents, reference=f"return-{order.id}")
    order.cents -= cents
    return cents
