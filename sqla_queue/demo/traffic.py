"""Customers who keep coming, so that the dashboard has something to show."""

import itertools
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType

from sqla_queue.demo.shop import STORES, basket

_ORDERS_PER_SECOND = 6
_ORDERS_PER_NEWSLETTER = 30
_ORDERS_PER_RETURN = 25
_PARCELS_UNDER_WAY = 3


@contextmanager
def live_traffic(shop: ModuleType) -> Iterator[None]:
    """Place orders and work their jobs in the background."""
    closing = threading.Event()
    customers = threading.Thread(target=_keep_ordering, args=(shop, closing), name="customers")
    with shop.jobs.worker(grace=1):
        customers.start()
        try:
            yield
        finally:
            closing.set()
            customers.join()


def _keep_ordering(shop: ModuleType, closing: threading.Event) -> None:
    returns = []
    for number in itertools.count():
        wishes = basket(shop, number, slow_bank=number % 9 == 1, bad_address=number % 70 == 2)
        with suppress(shop.OutOfStock), shop.Session.begin() as session:
            order = shop.place_order(session, **wishes)
            if number % _ORDERS_PER_RETURN == 0:
                take_back = shop.returns.take_back.using(columns={"store": order.store}, delay=3)
                returns.append(session.enqueue(take_back, order))
            if len(returns) > _PARCELS_UNDER_WAY:
                shop.jobs.send(session, "inspected", shop.returns.Inspection(), to=returns.pop(0))
            if number % _ORDERS_PER_NEWSLETTER == 0:
                store = random.choice(STORES)
                newsletter = shop.tasks.send_newsletter.using(columns={"store": store}, delay=3)
                session.enqueue(newsletter, store=store)
        if closing.wait(random.expovariate(_ORDERS_PER_SECOND)):
            return
