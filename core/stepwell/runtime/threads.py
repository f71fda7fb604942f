"""The threads that `def` nodes run on."""

import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 30


class Threads:
    """A pool that starts a thread whenever none is idle.

    `ThreadPoolExecutor` will not do: a node that hangs past its timeout would use up one of a
    fixed number of threads, and would keep the process from exiting.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._closed = False

    def submit(self, job: Callable[[], object]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="stepwell-node", daemon=True).start()
        self._jobs.put(job)

    def close(self) -> None:
        """Let each thread end once it is idle."""
        self._closed = True
        self._jobs.put(None)

    def _serve(self) -> None:
        while not self._closed:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            if job:
                job()
                del job
                self._idle.release()
        self._jobs.put(None)
