"""Python's own iterators over built-in containers, as a container and a place in it."""

import collections
import gc
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from stepwell.values.shape import Unstorable
from stepwell.workflows.frames.forms import Form, Parts

_BROKEN = "broken"
"""The place of an iterator whose container has changed size, and that raises when it is used."""
_VIEWS = ("keys", "values", "items")


def _form(name: str, parts: Callable[[Any, Parts], Parts], build: Callable[[Parts], Any]) -> Form:
    return Form(f"iterator {name}", parts, build, is_iterator=True)


def _index_parts(iterator: Any, _: Parts) -> Parts:
    _, (over,), *state = iterator.__reduce__()
    return ["over", over, "at", state[0]] if state else ["over", (), "at", None]


def _by_index(start: Callable[[Any], Any]) -> Callable[[Parts], Any]:
    def build(parts: Parts) -> Any:
        _, over, _, at = parts
        if at == _BROKEN:
            return _broken({*()}, lambda members: members.add(0))
        # A list may have shrunk, and Python would then move the place.
        length = len(over) if type(over) is list else None
        if length is not None and at is not None:
            over.extend([None] * min(at + 1 - length, 10**7))
        iterator = start(over)
        if at is not None:
            iterator.__setstate__(at)
        if length is not None:
            del over[length:]
        return iterator

    return build


def _broken(container: Any, grow: Callable[[Any], object]) -> Iterator[Any]:
    iterator: Iterator[Any] = iter(container)
    grow(container)
    return iterator


def _left(iterator: Any) -> int | str:
    """How many items are to come."""
    try:
        return operator.length_hint(iterator) or len(iterator.__reduce__()[1][0])
    except RuntimeError:
        return _BROKEN


def _set_parts(iterator: Any, before: Parts) -> Parts:
    """A set's order differs from process to process, so what is left of it is stored as a list."""
    if isinstance(left := _left(iterator), str):
        return ["over", (), "at", left]
    over = before[1] if before and before[1] else iterator.__reduce__()[1][0]
    return ["over", over, "at", len(over) - left]


def _dict_behind(iterator: Any) -> Any:
    return next((found for found in gc.get_referents(iterator) if isinstance(found, dict)), None)


def _dict_parts(view: str, is_reversed: bool) -> Callable[[Any, Parts], Parts]:
    def parts(iterator: Any, _: Parts) -> Parts:
        over = _dict_behind(iterator)
        return ["over", over, "left", _left(iterator), "view", view, "reversed", is_reversed]

    return parts


def _ordered_parts(iterator: Any, _: Parts) -> Parts:
    """Only what is left of it tells which of an `OrderedDict`'s views an iterator is of."""
    over, left = _dict_behind(iterator), _left(iterator)
    if isinstance(left, str) or not left:
        return ["over", None, "left", left, "view", "keys", "reversed", False]
    rest = iterator.__reduce__()[1][0]
    view, is_reversed = next(
        (view, is_reversed)
        for view, is_reversed in itertools.product(_VIEWS, (False, True))
        if all(map(_is_same, _over_dict(["", over, "", left, "", view, "", is_reversed]), rest))
    )
    return ["over", over, "left", left, "view", view, "reversed", is_reversed]


def _is_same(one: Any, other: Any) -> bool:
    are_pairs = type(one) is type(other) is tuple and len(one) == len(other) == 2
    return one is other or (are_pairs and all(map(operator.is_, one, other)))


def _over_dict(parts: Parts) -> Iterator[Any]:
    over, left, view, is_reversed = parts[1::2]
    if left == _BROKEN:
        return _broken({}, lambda entries: entries.update(key=0))
    if over is None:
        return iter(())
    items = getattr(over, _VIEWS[_VIEWS.index(view)])()
    iterator: Iterator[Any] = reversed(items) if is_reversed else iter(items)
    collections.deque(itertools.islice(iterator, max(len(over) - left, 0)), 0)
    return iterator


def _deque_form(name: str, cls: Any) -> Form:
    def parts(iterator: Any, _: Parts) -> Parts:
        over, at = iterator.__reduce__()[1]
        return ["over", over, "at", at]

    return _form(name, parts, lambda parts: cls(*parts[1::2]))


def _enumerate_parts(iterator: Any, _: Parts) -> Parts:
    over, count = iterator.__reduce__()[1]
    return ["over", over, "count", count]


def _zip_parts(iterator: Any, _: Parts) -> Parts:
    _, several, *strict = iterator.__reduce__()
    return ["strict", any(strict), *(part for over in several for part in ("over", over))]


def _count_parts(iterator: Any, _: Parts) -> Parts:
    """Only its `repr` tells its place in every version of Python."""
    if not (found := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(iterator))):
        raise Unstorable("a count can be stored only if it is of ints; write a `while` loop")
    return ["at", int(found[1]), "step", int(found[2] or 1)]


def _forms() -> Iterator[tuple[type, Form]]:
    forward = _form("forward", _index_parts, _by_index(iter))
    start: Any
    sample: Any
    for sample in ([], (), "a", "é", b"", bytearray(), range(1), range(2**64)):
        yield type(iter(sample)), forward
    backward = _form("backward", _index_parts, _by_index(reversed))
    yield from ((type(reversed(sample)), backward) for sample in ([0], (0,)))
    yield type(iter({0})), _form("forward", _set_parts, _by_index(iter))
    for view, start in itertools.product(_VIEWS, (iter, reversed)):
        parts = _dict_parts(view, start is reversed)
        yield type(start(getattr({}, view)())), _form("of dict", parts, _over_dict)
    yield (
        type(iter(collections.OrderedDict[int, int]())),
        _form("of dict", _ordered_parts, _over_dict),
    )
    for start in (iter, reversed):
        cls = type(start(collections.deque[int]()))
        yield cls, _deque_form(f"of deque {start.__name__}", cls)
    yield enumerate, _form("enumerate", _enumerate_parts, lambda parts: enumerate(*parts[1::2]))
    yield itertools.count, _form("count", _count_parts, lambda p: itertools.count(*p[1::2]))
    yield zip, _form("zip", _zip_parts, lambda parts: zip(*parts[3::2], strict=parts[1]))


BY_CLASS = dict(_forms())
