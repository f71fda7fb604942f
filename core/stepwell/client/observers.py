"""Tells observers of committed moments. Nothing that they do can reach a run."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from stepwell.client.feed import Committed
from stepwell.errors import InvalidArgument
from stepwell.format import NEWEST, load_events
from stepwell.logs import log
from stepwell.machine import Moment
from stepwell.times import to_datetime

Observer: TypeAlias = Callable[[Committed], object]
_Notice: TypeAlias = tuple[str, str, str, int, int, str]
_MOST_NOTICES = 50_000
_MOST_BYTES = 64 * 2**20


def check_observers(observers: Sequence[Observer]) -> list[Observer]:
    if not isinstance(observers, Iterable) or not all(map(callable, found := list(observers))):
        raise InvalidArgument("observers= takes a list of functions of one committed moment")
    return found


class ObserverThread:
    """Calls one observer, in order, on a thread of its own. If that falls far behind, it skips."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._notices = queue.SimpleQueue[_Notice | None]()
        self._bytes_in = self._bytes_out = 0
        self._skipping = False
        self.thread = threading.Thread(target=self._serve, name="stepwell-observer", daemon=True)
        self.thread.start()

    def tell(self, moment: Moment, events: str) -> None:
        """It gets the stored text, so that it shares no value with the run."""
        is_full = (
            self._notices.qsize() >= _MOST_NOTICES or self._bytes_in - self._bytes_out > _MOST_BYTES
        )
        if is_full and not self._skipping:
            log.warning("observer %r lags, and is missing moments", self._observer)
        self._skipping = is_full or (self._skipping and not self._notices.empty())
        if not is_full:
            run = moment.run
            self._bytes_in += len(events)
            self._notices.put((run.scope, run.id, run.flow, run.revision, moment.at, events))

    def close(self) -> None:
        """Its thread ends once it has caught up."""
        self._notices.put(None)

    def _serve(self) -> None:
        with asyncio.Runner() as runner:
            while notice := self._notices.get():
                scope, id, flow, revision, at, text = notice
                self._bytes_out += len(text)
                events = tuple(load_events(NEWEST, text))
                try:
                    called = self._observer(
                        Committed(scope, id, flow, revision, to_datetime(at), events)
                    )
                    if inspect.iscoroutine(called):
                        runner.run(called)
                except BaseException:
                    extra = {"scope": scope, "run_id": id}
                    log.exception("observer %r failed on run %r", self._observer, id, extra=extra)
