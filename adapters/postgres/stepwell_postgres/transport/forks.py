"""Keeps a forked child away from the connections, locks and threads of its parent."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_generation = 0


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, which Windows lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def this_process() -> tuple[int, int]:
    """Neither part will do alone: ids are reused, and uWSGI forks without calling the hooks."""
    return os.getpid(), _generation


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use.

    A child keeps the values of its ancestors, unused, so that no finalizer touches their sockets.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[tuple[int, int], T] = {}

    def get(self) -> T:
        process = this_process()
        try:
            return self._values[process]
        except KeyError:
            return self._values.setdefault(process, self._make())


_handlers_for_children: dict[int, Any] = {}
_masks: dict[int, set[Any]] = {}
"""The signals that each thread had blocked before the fork that it is making."""


@contextlib.contextmanager
def handlers_not_inherited(*numbers: int) -> Iterator[None]:
    """A child that is forked in the block starts with the handlers from before the block."""
    _handlers_for_children.update({number: signal.getsignal(number) for number in numbers})
    try:
        yield
    finally:
        for number in numbers:
            _handlers_for_children.pop(number, None)


def _block_signals() -> None:
    # Python forgets a signal that reaches a child before the child's hooks have run.
    if numbers := list(_handlers_for_children):
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock_signals() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _begin_child() -> None:
    global _generation
    _generation += 1
    while _handlers_for_children:
        number, handler = _handlers_for_children.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _unblock_signals()
    _masks.clear()


at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_begin_child)
