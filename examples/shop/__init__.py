"""A small shop whose orders are charged, confirmed and shipped by jobs."""

from shop import providers, returns, tasks
from shop.checkout import OutOfStock, place_order
from shop.database import Session, engine, jobs
from shop.models import Job, Order, Product

__all__ = [
    "Job",
    "Order",
    "OutOfStock",
    "Product",
    "Session",
    "engine",
    "jobs",
    "place_order",
    "providers",
    "returns",
    "tasks",
]
