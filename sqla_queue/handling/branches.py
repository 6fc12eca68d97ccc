"""Tasks that an async handler has started, and has left in the middle of using `ctx.session`.

`asyncio.gather()` does that when one of its calls fails. The session cannot close under them.
"""

import asyncio
from typing import Any

from greenlet import getcurrent, greenlet


class Branches(dict[asyncio.Task[Any] | None, greenlet]):
    """Each call on an async session runs in a greenlet of its own, which ends with the call."""

    def note_use(self) -> None:
        if getcurrent().parent is not None:
            self[asyncio.current_task()] = getcurrent()

    def left_behind(self) -> list[asyncio.Task[Any]]:
        return [task for task, call in self.items() if task and call and call is not getcurrent()]
