"""What a run's nodes have emitted and the run's next commit will carry."""

import asyncio
import threading
from collections.abc import Callable

from stepwell.errors import TooLarge
from stepwell.execution.attempt import Attempt
from stepwell.execution.items import emitted_text


class Output:
    """Items get their offsets here, so a commit that is sent twice stores them once.

    They travel with commits so that they are fenced by the claim, and stored before the run ends.
    """

    def __init__(self, emitted: int, holder: int, wake: Callable[[], None]) -> None:
        self.emitted = emitted
        """The last offset that is known to be stored."""
        self.texts: list[str] = []
        self._wake: Callable[[], None] | None = wake
        self._holder, self._loop = holder, asyncio.get_running_loop()
        self._size, self._lock = 0, threading.Lock()

    def emit(self, attempt: Attempt, value: object) -> None:
        """Any thread may call it."""
        limit = attempt.program.graph.max_bytes
        text = emitted_text(attempt.task, self._holder, value, limit)
        with self._lock:
            if (wake := self._wake) is None:
                return
            if self._size > 2 * limit:
                raise TooLarge(
                    f"{self._size:,} bytes are emitted and not yet stored; the limit is twice the "
                    "flow's max_bytes. Emit less, or let the worker's loop run in between"
                )
            self._size += len(text)
            self.texts.append(text)
            if len(self.texts) == 1:
                self._loop.call_soon_threadsafe(wake)

    def close(self) -> None:
        """Ignore what comes later. This also spares the garbage collector a cycle."""
        self._wake = None

    def stored(self, count: int) -> None:
        with self._lock:
            self._size -= sum(map(len, self.texts[:count]))
            del self.texts[:count]
            self.emitted += count
            if self.texts and self._wake:
                self._loop.call_soon(self._wake)
