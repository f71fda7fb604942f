"""Reducers say how a write combines with a field: `Annotated[int, reducers.sum()]`.

They are data, so that they are part of a flow's fingerprint. Writes of one superstep are folded
in the order of their nodes' names.
"""

from typing import Literal

import attrs

from stepwell.limits import check_count

__all__ = ["append", "first", "last", "merge", "sum", "union"]


@attrs.frozen
class Reducer:
    """How a field takes its writes. The functions of this module make them."""

    kind: Literal["last", "first", "append", "union", "merge", "sum"]
    keep: int | None = None
    by: object = None


def last() -> Reducer:
    """The last write wins. Unlike a plain field, nodes of one superstep may disagree."""
    return Reducer("last")


def first() -> Reducer:
    """The run's first write that is not `None` wins. Later writes are ignored."""
    return Reducer("first")


def append(*, keep: int | None = None) -> Reducer:
    """A write is a sequence of items, added to a list or tuple. Only the last `keep` stay."""
    return Reducer("append", keep=None if keep is None else check_count("keep", keep))


def union(*, by: object = None) -> Reducer:
    """A write is a sequence of items; those not yet in the list, tuple or set are added.

    With `by`, the name of a field of the items, an item replaces the one with the same key.
    """
    return Reducer("union", by=by)


def merge() -> Reducer:
    """A write is a dict, whose entries are put into the field's dict."""
    return Reducer("merge")


def sum() -> Reducer:
    """A write is added to an int, a float, a `Decimal`, a `timedelta`, or a `Counter`'s counts."""
    return Reducer("sum")
