"""Names for the indexes and tables that go with a queue's table."""

import hashlib

MAX_IDENTIFIER_BYTES = 63


def suffixed(name: str, suffix: str) -> str:
    """`name_suffix`, shortened where PostgreSQL would cut it. It counts bytes, not characters."""
    whole = f"{name}_{suffix}"
    if len(whole.encode()) <= MAX_IDENTIFIER_BYTES:
        return whole
    tail = f"_{hashlib.sha256(name.encode()).hexdigest()[:8]}_{suffix}"
    head = name.encode()[: MAX_IDENTIFIER_BYTES - len(tail.encode())]
    return head.decode(errors="ignore") + tail
