"""Checks the values that are published or emitted, and gives their stored form."""

import functools
from typing import Any

from stepwell.errors import InvalidArgument
from stepwell.format import dump_emitted
from stepwell.limits import MAX_BYTES
from stepwell.machine import Task
from stepwell.values import to_stored
from stepwell.values.annotations import Shapes
from stepwell.values.constraints import Constrained
from stepwell.values.containers import ANY
from stepwell.values.shape import Json, Shape, Unstorable
from stepwell.values.sizes import screen_size
from stepwell.values.text import measure


@functools.lru_cache(maxsize=1024)
def _cached_shape(annotation: Any) -> Shape:
    shapes = Shapes()
    shape, constraint = shapes.of(annotation), shapes.constraint(annotation)
    return Constrained(shape, constraint) if constraint else shape


def shape_of(annotation: Any) -> Shape:
    try:
        return _cached_shape(annotation)
    except (Unstorable, TypeError) as error:
        raise InvalidArgument(f"a stream cannot hold this type: {error}") from None


def stored_item(shape: Shape, value: object, max_bytes: int = MAX_BYTES) -> tuple[Json, int]:
    screen_size("the value", value, max_bytes)
    stored = to_stored(shape, value, "value")
    return stored, measure("the value", stored, max_bytes)


def emitted_text(task: Task, holder: int, value: object, max_bytes: int) -> str:
    visit, (stored, _) = task.visit, stored_item(ANY, value, max_bytes)
    execution = f"{visit.number}.{visit.attempt}.{holder:x}"
    return dump_emitted(stored, visit.node, visit.number, visit.attempt, execution)
