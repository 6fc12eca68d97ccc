"""What happens after checkout. A task's changes to an order commit with its job's completion."""

from sqlalchemy import select, update

from shop import providers
from shop.database import jobs
from shop.models import Order, Product
from sqla_queue import Context

FULL_SHELF = 1000


@jobs.task(queue="payments", priority=10, max_attempts=5, backoff=1)
def charge_card(order: Order) -> str:
    payment = providers.charge(order.card, order.cents, reference=f"order-{order.id}")
    order.paid = True
    return payment


@jobs.task(queue="mail", max_attempts=3, backoff=0.5)
def send_receipt(order: Order) -> None:
    providers.send_mail(order.email, f"Your receipt for order {order.id}")
    order.receipt_sent = True


@jobs.task(queue="warehouse")
def ship(order: Order) -> None:
    order.shipped = True


@jobs.task(queue="warehouse", cron="* * * * *")
def restock(ctx: Context) -> None:
    ctx.session.execute(update(Product).values(stock=FULL_SHELF))


@jobs.task(queue="mail", priority=-10, unique=True)
def send_newsletter(ctx: Context, store: str) -> int:
    """Write to a store's latest customers."""
    customers = select(Order.email).where(Order.store == store, Order.receipt_sent)
    addresses = ctx.session.scalars(customers.order_by(Order.id.desc()).limit(500)).all()
    ctx.session.rollback()  # the mailing is long, and needs no transaction
    for sent, address in enumerate(addresses, start=1):
        providers.send_mail(address, f"News from {store}")
        ctx.progress(sent, len(addresses), address)
    return len(addresses)
