"""Starting and ending async parts: a loop on a thread for blocking callers, and ending tasks."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

import psycopg

from stepwell.logs import log
from stepwell_postgres.transport.forks import at_fork

T = TypeVar("T")

_this_thread = threading.local()


class LoopThread:
    """The thread is a daemon, so that a coroutine that never yields cannot keep a process alive."""

    def __init__(self, name: str) -> None:
        # The default on Windows is one that cannot wait for libpq's sockets.
        self.loop = asyncio.SelectorEventLoop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        _this_thread.loop = self.loop
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            stopped = runner.get_loop().create_task(self._stopping.wait())
            while not stopped.done():
                try:
                    self.loop.run_until_complete(stopped)
                except (SystemExit, KeyboardInterrupt) as error:
                    # asyncio lets these two out of any task. No signal raises them on this thread,
                    # and whoever awaits that task gets them too.
                    log.warning("a task raised %r; its event loop goes on", error)

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(0.1)


def _leave_loop_to_parent() -> None:
    """A child that an async node forks must end, if it returns or yields to its parent's loop."""
    if loop := _this_thread.__dict__.pop("loop", None):
        loop.call_soon(os._exit, 1)
        loop._ready.rotate()  # It must come first, and asyncio has no public way to say so.


at_fork(after_in_child=_leave_loop_to_parent)


async def on_thread(connecting: Callable[[], T]) -> T:
    """Not on the loop's executor, which nodes may have filled, and which an exit waits for."""
    future = concurrent.futures.Future[T]()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(connecting())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=call, name="stepwell-connect", daemon=True).start()
    except RuntimeError as error:  # The system has no more threads for now.
        raise psycopg.OperationalError(str(error)) from None
    return await asyncio.wrap_future(future)


async def end_tasks(tasks: Iterable[asyncio.Task[None]]) -> None:
    """Cancel until they have ended: a timeout that runs out just then can swallow one."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=0.05)
