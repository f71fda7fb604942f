"""A field of the state: its type, its reducer, and what a write to it looks like."""

from typing import Annotated, Any, get_args, get_origin

import attrs

from stepwell import reducers
from stepwell.errors import InvalidArgument
from stepwell.graph.refs import field_name
from stepwell.reducers import Reducer
from stepwell.values.containers import ANY, Entries, Items, Members
from stepwell.values.records import Record
from stepwell.values.scalars import DECIMAL, FLOAT, INT, STR, TIMEDELTA
from stepwell.values.shape import Json, Misfit, Shape, type_name


class _Additions(Items):
    """A write to an `append` or `union` field. It need not come back, so any sequence will do."""

    def encode(self, value: Any) -> Json:
        if type(value) in (set, frozenset):
            return Members(type(value), self.item).encode(value)
        if type(value) not in (list, tuple):
            raise Misfit(f"expected a list of {self.item.name} to add, got {type_name(value)}")
        return super().encode(list(value))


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
            return _Additions(list, self.shape.item)
        return self.shape


def find_reducer(annotation: Any, shape: Shape) -> Reducer | None:
    """The reducer in a field's annotation, checked against the field's type."""
    while hasattr(annotation, "__value__"):
        annotation = annotation.__value__
    found = _reducers(annotation)
    if len(found) > 1:
        raise InvalidArgument("it has more than one reducer")
    if _has_inner_reducer(annotation):
        raise InvalidArgument("a reducer must annotate the whole field: Annotated[type, reducer]")
    if not found:
        return None
    reducer = found[0]
    is_sequence = isinstance(shape, Items) and not isinstance(shape, Members)
    fits, needs = {
        "append": (is_sequence, "a list or a tuple[X, ...]"),
        "union": (isinstance(shape, Items), "a list, a tuple[X, ...] or a set"),
        "merge": (isinstance(shape, Entries), "a dict"),
        "sum": (shape in (INT, FLOAT, DECIMAL, TIMEDELTA), "an int, float, Decimal or timedelta"),
    }.get(reducer.kind, (True, ""))
    if not fits:
        raise InvalidArgument(f"reducers.{reducer.kind}() needs {needs}, not {shape.name}")
    if reducer.by is None:
        return reducer
    assert isinstance(shape, Items)
    by, item = field_name(reducer.by), shape.item
    untyped = item is ANY or (isinstance(item, Entries) and item.key is STR)
    if not is_sequence or not (untyped or (isinstance(item, Record) and by in item.fields)):
        raise InvalidArgument(f"union(by={by!r}) needs a list or tuple of items with that field")
    return attrs.evolve(reducer, by=by)


def _reducers(annotation: Any) -> list[Reducer]:
    makers = [getattr(reducers, name) for name in reducers.__all__]
    extras = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    extras = tuple(
        extra() if any(extra is maker for maker in makers) else extra for extra in extras
    )
    if any(callable(extra) and not isinstance(extra, type) for extra in extras):
        # Other libraries take a function here. Ignoring one would overwrite the field silently.
        raise InvalidArgument("a function cannot be a reducer: use one of stepwell.reducers")
    return [extra for extra in extras if isinstance(extra, Reducer)]


def _has_inner_reducer(annotation: Any) -> bool:
    return any(
        any(isinstance(extra, Reducer) for extra in get_args(inner)) or _has_inner_reducer(inner)
        for inner in get_args(annotation)
    )
