"""Has the garbage collector run less often while a worker is open.

A batch makes a few thousand objects that live for one round trip. By default the collector looks
through them several times meanwhile, and so through all others too, for a fifth of a worker's time.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

from stepwell_postgres.transport.forks import at_fork

_DEFAULTS = (700, 2000)
_RELAXED = 50_000
_lock = threading.Lock()
_found: list[int] = []
"""For each open worker, the threshold from before the first."""


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """A threshold that the application has chosen stays as it is."""
    with _lock:
        found = _found
        found.append(found[0] if found else gc.get_threshold()[0])
        if gc.get_threshold()[0] in _DEFAULTS:
            gc.set_threshold(_RELAXED)
    try:
        yield
    finally:
        with _lock:
            first = found.pop()
            if not _found:
                _restore(first)


def _restore(threshold: int) -> None:
    if gc.get_threshold()[0] == _RELAXED:
        gc.set_threshold(threshold)


def _forget_parents_workers() -> None:
    global _lock, _found
    if _found:
        _restore(_found[0])
    _lock, _found = threading.Lock(), []


at_fork(after_in_child=_forget_parents_workers)
