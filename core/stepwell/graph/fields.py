"""A field of the state: its type, its reducer, and what a write to it looks like."""

import functools
import inspect
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, get_args, get_origin

import attrs

from stepwell import reducers
from stepwell.errors import InvalidArgument
from stepwell.graph.refs import field_name
from stepwell.reducers import Reducer
from stepwell.values.annotations import unwrapped
from stepwell.values.containers import DICTS, Entries, Items, Members
from stepwell.values.equipped import DefaultDict, Deque
from stepwell.values.scalars import DECIMAL, FLOAT, INT, TIMEDELTA
from stepwell.values.shape import Json, Misfit, Shape, calling, each, type_name

_REMEDIES: dict[type, str] = {
    Deque: ": a deque is written whole, and a list with append(keep=) keeps its last items",
    DefaultDict: ": a defaultdict is written whole, so declare a plain dict or a Counter",
}


class Additions(Items):
    """A write to an `append` or `union` field. It need not come back, so any sequence will do."""

    def __init__(self, whole: Items, by: object) -> None:
        super().__init__(list, whole.item)
        self._whole = whole
        self.by = None if by is None else str(by)
        self._key = self.item if self.by is None else self.item.part(self.by)

    def key(self, item: Json) -> Hashable:
        """What tells items apart in a `union`. With `by`, it is None for an item without one."""
        assert self._key
        if self.by is not None and (item := self.item.pick(item, self.by)) is None:
            return None
        return self._key.comparable(item)

    def encode(self, value: Any) -> Json:
        if type(value) not in (list, tuple, set, frozenset):
            raise Misfit(f"expected a list of {self.item.name} to add, got {type_name(value)}")
        if type(value) in (set, frozenset) or isinstance(self._whole, Members):
            return self._keyed(Members(frozenset, self.item).encode(calling(frozenset, value)))
        return self._keyed(super().encode(list(value)))

    def check(self, stored: Json) -> Json:
        return self._keyed(self._whole.check(stored))

    def _keyed(self, items: list[Json]) -> list[Json]:
        def require_key(item: Json) -> None:
            # Otherwise all such items would replace one another.
            if self.key(item) is None:
                raise Misfit(f"union(by={self.by!r}) needs a value").within(f".{self.by}")

        if self.by is not None:
            each(require_key, items)
        return items


class Updates(Entries):
    """A write that is folded into a `Counter` or an `OrderedDict`. Any kind of dict will do."""

    def encode(self, value: Any) -> Json:
        return super().encode(dict(value.items()) if type(value) in DICTS else value)


@attrs.frozen(eq=False)
class Field:
    name: str
    shape: Shape
    reducer: Reducer | None
    write: Shape = attrs.field(init=False)

    @write.default
    def _write(self) -> Shape:
        if self.reducer and self.reducer.kind in ("append", "union"):
            assert isinstance(self.shape, Items)
            return Additions(self.shape, self.reducer.by)
        shape, is_folded = self.shape, self.reducer and self.reducer.kind in ("merge", "sum")
        if is_folded and isinstance(shape, Entries) and shape.cls is not dict:
            return Updates(shape.key, shape.value)
        return shape


def find_reducer(annotation: Any, shape: Shape) -> Reducer | None:
    """The reducer in a field's annotation, checked against the field's type."""
    layers = list(_layers(annotation))
    extras = [extra for layer in layers for extra in _extras(layer)]
    if any(inspect.isroutine(extra) or isinstance(extra, functools.partial) for extra in extras):
        # Other libraries take a function here. Ignoring one would overwrite the field silently.
        raise InvalidArgument("a function cannot be a reducer: use one of stepwell.reducers")
    found = [extra for extra in extras if isinstance(extra, Reducer)]
    if len(found) > 1:
        raise InvalidArgument("it has more than one reducer")
    if _has_inner_reducer(layers[-1]):
        raise InvalidArgument("a reducer must annotate the whole field: Annotated[type, reducer]")
    if not found:
        return None
    reducer = found[0]
    is_sequence = isinstance(shape, Items) and not isinstance(shape, Members)
    is_counter = isinstance(shape, Entries) and shape.cls is Counter
    fits, needs = {
        "append": (is_sequence, "a list or a tuple[X, ...]"),
        "union": (isinstance(shape, Items), "a list, a tuple[X, ...] or a set"),
        "merge": (isinstance(shape, Entries), "a dict"),
        "sum": (
            is_counter or shape in (INT, FLOAT, DECIMAL, TIMEDELTA),
            "an int, float, Decimal, timedelta or Counter",
        ),
    }.get(reducer.kind, (True, ""))
    if not fits:
        remedy = _REMEDIES.get(type(shape), "")
        raise InvalidArgument(f"reducers.{reducer.kind}() needs {needs}, not {shape.name}{remedy}")
    if reducer.by is None:
        return reducer
    assert isinstance(shape, Items)
    by = field_name(reducer.by)
    if not is_sequence or shape.item.part(by) is None:
        raise InvalidArgument(f"union(by={by!r}) needs a list or tuple of items with that field")
    return attrs.evolve(reducer, by=by)


def _layers(annotation: Any) -> Iterator[Any]:
    yield annotation
    if (inner := unwrapped(annotation)) is not annotation:
        yield from _layers(inner)


def _extras(annotation: Any) -> list[object]:
    """The metadata of an `Annotated`, where `reducers.sum` stands for `reducers.sum()`."""
    makers = [getattr(reducers, name) for name in reducers.__all__]
    extras = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return [extra() if any(extra is maker for maker in makers) else extra for extra in extras]


def _has_inner_reducer(annotation: Any) -> bool:
    for argument in get_args(annotation):
        layers = list(_layers(argument))
        extras = [extra for layer in layers for extra in _extras(layer)]
        if any(isinstance(extra, Reducer) for extra in extras) or _has_inner_reducer(layers[-1]):
            return True
    return False
