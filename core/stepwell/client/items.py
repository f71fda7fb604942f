"""The items of streams, as readers get them."""

import json
from datetime import datetime
from typing import Any, Generic, TypeVar

import attrs

from stepwell.client.store import StoredItem
from stepwell.format import load_emitted
from stepwell.times import to_datetime
from stepwell.values import read_back
from stepwell.values.shape import Shape

V = TypeVar("V")


@attrs.frozen
class Item(Generic[V]):
    """An item of a named stream. Offsets start at 1 and have no gaps."""

    offset: int
    at: datetime
    value: V


@attrs.frozen
class Emitted:
    """A value that a node emitted while it ran.

    `execution` differs for each call of the node, also when a crash repeats an attempt. A new one
    for the same `visit` supersedes all that came from earlier ones.
    """

    offset: int
    at: datetime
    value: Any
    node: str
    visit: int
    attempt: int
    execution: str


def read_item(shape: Shape, stored: StoredItem) -> Item[Any]:
    value = read_back(shape, json.loads(stored.text), f"item {stored.offset}")
    return Item(stored.offset, to_datetime(stored.at), value)


def read_emitted(stored: StoredItem) -> Emitted:
    return Emitted(stored.offset, to_datetime(stored.at), *load_emitted(stored.text))
