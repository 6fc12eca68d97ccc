"""Setting up the example shop, and playing its customers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from alembic import command
from alembic.config import Config

from sqla_queue.testing.postgres import temporary_postgres

STORES = ("lisbon", "nairobi", "osaka")
PRICES = {"teapot": 3400, "kettle": 5900, "mug": 1200}

# A wheel carries the repository's alembic.ini, alembic/ and examples/shop in project/.
_PACKAGED = Path(__file__).parent / "project"
PROJECT = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2]


@contextmanager
def open_shop() -> Iterator[ModuleType]:
    """The `shop` package, on a new database that its revisions have migrated."""
    with temporary_postgres() as url:
        os.environ["DATABASE_URL"] = url.render_as_string(hide_password=False)
        command.upgrade(Config(PROJECT / "alembic.ini"), "head")  # puts the shop on the path
        shop = import_module("shop")
        try:
            with shop.Session.begin() as session:
                session.add_all(
                    shop.Product(name=name, cents=cents, stock=shop.tasks.FULL_SHELF)
                    for name, cents in PRICES.items()
                )
            yield shop
        finally:
            shop.engine.dispose()


def basket(
    shop: ModuleType, number: int, *, slow_bank: bool = False, bad_address: bool = False
) -> dict[str, Any]:
    """What the customer with this number passes to `place_order()`."""
    return {
        "store": STORES[number % len(STORES)],
        "email": f"customer{number}@example.{'invalid' if bad_address else 'com'}",
        "card": shop.providers.SLOW_CARD if slow_bank else f"card_{number}",
        "item": list(PRICES)[number // 2 % len(PRICES)],
        "quantity": 1 + number % 2,
    }
