"""The few edits that make one list of objects into another, found in time in proportion to them."""

import itertools
import operator
from collections.abc import Iterable
from typing import TypeAlias

from stepwell.workflows.frames.forms import Parts

Edit: TypeAlias = tuple[int, int, Parts]
"""At a place, so many parts give way to others. The place counts after the earlier edits."""

_MOST_EDITS = 32
_ANCHOR = 4
"""So many parts in a row show that the lists are in step again."""
_SKIPS = sorted(itertools.product(range(9), repeat=2), key=sum)[1:]


def edits(old: Parts, new: Parts) -> list[Edit]:
    """Parts count as the same only if they are the same object."""
    found: list[Edit] = []
    here = there = _common(old, new)
    # A short rest, such as an iterator's place, is cheaper to write again than to search.
    while here + _ANCHOR < len(old) and there < len(new) and len(found) < _MOST_EDITS:
        skip = next((s for s in _SKIPS if _is_in_step(old, new, here + s[0], there + s[1])), None)
        if skip is None:
            break
        found.append((there, skip[0], new[there : there + skip[1]]))
        here, there = here + skip[0], there + skip[1]
        same = _common(old[here:], new[there:])
        here, there = here + same, there + same
    if here == len(old) and there == len(new):
        return found
    gone, come = old[here:], new[there:]
    end = _common(reversed(gone), reversed(come))
    return [*found, (there, len(gone) - end, come[: len(come) - end])]


def _is_in_step(old: Parts, new: Parts, here: int, there: int) -> bool:
    rest = old[here : here + _ANCHOR]
    return bool(rest) and _common(rest, new[there : there + _ANCHOR]) == len(rest)


def _common(one: Iterable[object], other: Iterable[object]) -> int:
    """How many parts are the same from the start on."""
    return bytes(itertools.chain(map(operator.is_, one, other), [0])).index(0)
