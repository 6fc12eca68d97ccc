"""Placing an order."""

from shop.models import Order, Product
from shop.tasks import charge_card, send_receipt, ship
from sqla_queue import QueueSession


class OutOfStock(Exception):
    pass


def place_order(
    session: QueueSession, *, store: str, email: str, card: str, item: str, quantity: int = 1
) -> Order:
    """Add an order and its jobs to the session's transaction: all of them commit, or none."""
    product = session.get_one(Product, item, with_for_update=True)
    order = Order(
        store=store,
        email=email,
        card=card,
        product_name=product.name,
        quantity=quantity,
        cents=product.cents * quantity,
    )
    session.add(order)

    columns = {"store": store}
    payment = session.enqueue(charge_card.using(columns=columns), order=order)
    session.enqueue(send_receipt.using(columns=columns, after=[payment]), order=order)
    session.enqueue(ship.using(columns=columns, after=[payment]), order=order)

    if quantity > product.stock:
        raise OutOfStock(f"{quantity:,} x {product.name} wanted, {product.stock:,} in stock")
    product.stock -= quantity
    return order
