"""The threads that `def` nodes run on, and the way back from them to an event loop."""

import asyncio
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable

_IDLE_SECONDS = 30


class Threads:
    """A pool in which a job never waits for another to end.

    `ThreadPoolExecutor` will not do: a node that hangs past its timeout would use up one of a
    fixed number of threads, and would keep the process from exiting.

    While jobs are queued, one thread is being woken for them, and it wakes another before it starts
    a job. So one thread does many short jobs in a row, and they do not each pay for a wake-up.
    """

    def __init__(self) -> None:
        self._jobs = deque[Callable[[], object]]()
        self._idle: list[threading.Lock] = []
        self._lock = threading.Lock()
        self._coming = self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        if not self._coming:
            try:
                self._call_thread()
            except RuntimeError:
                self._jobs.remove(job)
                raise

    def close(self) -> None:
        """Let each thread end once it is idle."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()

    def _call_thread(self) -> None:
        with self._lock:
            if self._coming:
                return
            if self._idle:
                self._idle.pop().release()
            else:
                threading.Thread(target=self._serve, name="stepwell-node", daemon=True).start()
            self._coming = True

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            with self._lock:
                self._coming = False
            while job := self._take():
                job()
                del job
            with self._lock:
                if self._closed:
                    return
                self._idle.append(bell)
            if not bell.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if not bell.acquire(blocking=False):
                        self._idle.remove(bell)
                        return

    def _take(self) -> Callable[[], object] | None:
        try:
            job = self._jobs.popleft()
        except IndexError:
            return None
        if self._jobs and not self._coming:
            # If the system has no more threads, the rest wait for those that there are.
            with contextlib.suppress(RuntimeError):
                self._call_thread()
        return job


class Returns:
    """`call_soon_threadsafe`, with one wake-up of the loop for all that come before it runs."""

    def __init__(self) -> None:
        self._calls = deque[Callable[[], object]]()
        self._announced = False

    def add(self, loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
        self._calls.append(call)
        if not self._announced:
            self._announced = True
            with contextlib.suppress(RuntimeError):  # The loop may have closed while a node ran.
                loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        self._announced = False
        while self._calls:
            self._calls.popleft()()


_RETURNS = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Returns]()


def returns_to(loop: asyncio.AbstractEventLoop) -> Returns:
    return _RETURNS.get(loop) or _RETURNS.setdefault(loop, Returns())
