"""The values of streams, on their way in and out."""

import functools
import json
from datetime import datetime
from typing import Any, Generic, TypeVar

import attrs

from stepwell.errors import InvalidArgument
from stepwell.limits import MAX_BYTES
from stepwell.machine import Task
from stepwell.runtime.store import StoredItem
from stepwell.times import to_datetime
from stepwell.values import from_stored, to_stored
from stepwell.values.annotations import Shapes
from stepwell.values.containers import ANY
from stepwell.values.shape import Json, Shape, Unstorable
from stepwell.values.text import dumps, measure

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


@functools.lru_cache(maxsize=1024)
def _cached_shape(annotation: Any) -> Shape:
    return Shapes().of(annotation)


def shape_of(annotation: Any) -> Shape:
    try:
        return _cached_shape(annotation)
    except (Unstorable, TypeError) as error:
        raise InvalidArgument(f"a stream cannot hold this type: {error}") from None


def stored_item(shape: Shape, value: object, max_bytes: int = MAX_BYTES) -> tuple[Json, int]:
    stored = to_stored(shape, value, "value")
    return stored, measure("the value", stored, max_bytes)


def read_item(shape: Shape, stored: StoredItem) -> Item[Any]:
    value = from_stored(shape, json.loads(stored.text), f"item {stored.offset}")
    return Item(stored.offset, to_datetime(stored.at), value)


def emitted_text(task: Task, holder: int, value: object, max_bytes: int) -> str:
    visit, (stored, _) = task.visit, stored_item(ANY, value, max_bytes)
    execution = f"{visit.number}.{visit.attempt}.{holder:x}"
    return dumps([stored, visit.node, visit.number, visit.attempt, execution])


def read_emitted(stored: StoredItem) -> Emitted:
    value, node, visit, attempt, execution = json.loads(stored.text)
    return Emitted(stored.offset, to_datetime(stored.at), value, node, visit, attempt, execution)
