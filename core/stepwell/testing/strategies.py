"""Hypothesis strategies for the values of a flow's declared types."""

from datetime import UTC, datetime
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st

from stepwell.errors import StepwellError
from stepwell.values import to_stored
from stepwell.values.containers import Entries, Fixed, Items
from stepwell.values.custom import Custom
from stepwell.values.equipped import Equipped
from stepwell.values.models import Model
from stepwell.values.records import Instance, Record
from stepwell.values.scalars import Choice, PathText, Scalar
from stepwell.values.shape import Json, Shape
from stepwell.values.unions import Nullable, OneOf

_MOST_ITEMS = 4


def stored_values(
    shape: Shape, given: st.SearchStrategy[Any] | None = None
) -> st.SearchStrategy[Json]:
    """The stored forms of `given` values, which must fit, or else of any that do."""

    def stored(value: object) -> Json:
        try:
            return to_stored(shape, value, "value")
        except StepwellError:
            if given is not None:
                raise
            reject()

    return (_values(shape) if given is None else given).map(stored)


def _values(shape: Shape) -> st.SearchStrategy[Any]:
    match shape:
        case Scalar() if shape.cls is datetime:
            return st.datetimes(timezones=st.just(UTC))
        case PathText():
            return st.text("ab./", max_size=2 * _MOST_ITEMS).map(shape.cls)
        case Scalar() | Model() | Custom():
            return st.from_type(shape.cls)
        case Choice():
            return st.sampled_from(shape.values)
        case Items():
            return st.lists(_values(shape.item), max_size=_MOST_ITEMS).map(shape.cls)
        case Fixed():
            return st.tuples(*map(_values, shape.items))
        case Entries():
            keys, values = _values(shape.key), _values(shape.value)
            return st.dictionaries(keys, values, max_size=_MOST_ITEMS).map(shape.holding)
        case Equipped():
            return _values(shape.contents)
        case Nullable():
            return st.none() | _values(shape.inner)
        case OneOf():
            return st.one_of([_values(member) for member in shape.members.values()])
        case Record():  # It may contain itself.
            return st.deferred(lambda: _records(shape))
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=_MOST_ITEMS,
    )


def _records(shape: Record) -> st.SearchStrategy[Any]:
    fields = st.fixed_dictionaries({name: _values(part) for name, part in shape.fields.items()})
    if not isinstance(shape, Instance):
        return fields

    def build(values: dict[str, Any]) -> object:
        try:
            return shape.cls(**{field.alias: values[field.name] for field in shape.attributes})
        except Exception:  # Its own validators.
            reject()

    return fields.map(build)
