"""Stand-ins for a bank, a carrier and a mail server, which are slow and fail like real ones."""

import os
import time

SLOW_CARD = "card_slow"
"""Its bank lets the first request for each payment time out."""

_ROUND_TRIP = 0.02
_MAIL_SECONDS = float(os.environ.get("SHOP_MAIL_SECONDS", _ROUND_TRIP))
_timed_out: set[str] = set()


def charge(card: str, cents: int, *, reference: str) -> str:
    """Return the payment's id. Requests with one reference are one payment."""
    time.sleep(_ROUND_TRIP)
    if card == SLOW_CARD and reference not in _timed_out:
        _timed_out.add(reference)
        raise TimeoutError("the bank did not answer")
    return f"paid-{reference}-{cents}"


def refund(card: str, cents: int, *, reference: str) -> None:
    """Requests with one reference are one refund."""
    time.sleep(_ROUND_TRIP)


def book_pickup(*, reference: str) -> str:
    """Return the parcel's tracking code."""
    time.sleep(_ROUND_TRIP)
    return f"parcel-{reference}"


def send_mail(to: str, subject: str) -> None:
    time.sleep(_MAIL_SECONDS)
    if to.endswith(".invalid"):
        raise ConnectionError(f"no mail server for {to}")
