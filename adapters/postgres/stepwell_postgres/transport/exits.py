"""Keeps `sys.exit()` in a node's subtask from ending an event loop that is the application's.

asyncio lets `SystemExit` and `KeyboardInterrupt` out of any task, through the loop. `LoopThread`
just resumes its loop. Another's loop cannot be resumed, so there they must not leave the task.
"""

import asyncio
import contextlib
import inspect
import os
from collections.abc import Coroutine, Iterator
from typing import Any


class _Factory:
    """Wraps the tasks that descend from ours. A task is ours if its code is in `folders`."""

    def __init__(self, earlier: Any, folders: tuple[str, ...]) -> None:
        self.earlier, self._folders = earlier, (*folders, __file__)
        self.users = 0

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> Any:
        if not self._is_ours(work) and inspect.iscoroutine(work):
            parent = asyncio.current_task(loop)
            if parent and self._is_ours(parent.get_coro()):
                task = self._make(loop, _contained(work), options)
                task.add_done_callback(lambda _: work.close())  # It may never have begun.
                return task
        return self._make(loop, work, options)

    def _make(self, loop: asyncio.AbstractEventLoop, work: Any, options: dict[str, Any]) -> Any:
        if self.earlier:
            return self.earlier(loop, work, **options)
        return asyncio.Task(work, loop=loop, **options)

    def _is_ours(self, work: object) -> bool:
        code = getattr(work, "cr_code", None)
        return bool(code and code.co_filename.startswith(self._folders))


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"a task of the node raised {error!r}") from error


@contextlib.contextmanager
def exits_contained(*callers: type) -> Iterator[None]:
    """On the running loop, for nodes that are called from the packages that define `callers`."""
    loop = asyncio.get_running_loop()
    found = loop.get_task_factory()
    folders = tuple(os.path.dirname(inspect.getfile(cls)) + os.sep for cls in callers)
    factory = found if isinstance(found, _Factory) else _Factory(found, folders)
    loop.set_task_factory(factory)
    factory.users += 1
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.earlier)
