"""Builds the state objects that nodes see, decoding as little as it can."""

from collections.abc import Iterable
from typing import Any

from stepwell.errors import StepwellError
from stepwell.graph.compiler import Program
from stepwell.machine.model.events import Event, Patched
from stepwell.machine.model.patches import Change, changed_by
from stepwell.values import check_constraint, from_stored
from stepwell.values.containers import Entries, Items, Members
from stepwell.values.equipped import Equipped
from stepwell.values.records import Instance
from stepwell.values.shape import Json, Shape

_UNKNOWN = object()


class View:
    """One state of a run, decoded.

    Immutable values are shared, and extended for the next state. A list, set or dict of immutable
    values is kept and copied for each attempt. Anything else is decoded for each attempt.
    """

    __slots__ = ("_kept", "_program", "_stored", "_whole")

    def __init__(self, program: Program, stored: Json) -> None:
        self._program, self._stored = program, stored
        self._kept: dict[str, Any] = {}
        self._whole: object = None

    def state(self) -> Any:
        """A state object that the caller may do anything to."""
        if self._whole is not None:
            return self._whole
        shape = self._program.state
        assert isinstance(shape, Instance)
        try:
            shape.check_keys(self._stored, ())
            state = shape.cls(
                **{field.alias: self._value(field.name) for field in shape.attributes}
            )
            if shape.constrained:
                for name, field_shape in shape.constrained.items():
                    check_constraint(field_shape, getattr(state, name), name)
        except Exception:
            # A whole decode fills in defaults, or raises the `DecodeError` that says what is wrong.
            return from_stored(shape, self._stored, "state")
        if shape.immutable:
            self._whole = state
        return state

    def _value(self, name: str) -> Any:
        shape = self._program.fields[name].shape
        value = self._kept.get(name, _UNKNOWN)
        if value is _UNKNOWN:
            value = from_stored(shape, self._stored[name], name)
            if not shape.immutable and not _is_flat(shape):
                return value
            self._kept[name] = value
        return value if shape.immutable else value.copy()

    def after(self, events: Iterable[Event], stored: Json) -> "View":
        """The view of `stored`, which `events` made of this state.

        This view stays as it is, since a node that has timed out may still be using it.
        """
        if stored is self._stored:
            return self
        view = View(self._program, stored)
        view._kept = self._kept.copy()
        patched = set()
        for event in events:
            if type(event) is Patched:
                for change in event.changes:
                    view._extend(change)
                    patched.add(change.field)
        for name, value in list(view._kept.items()):
            if name in patched:
                # Keys that are stored apart may be equal once decoded.
                if len(value) != len(stored[name]):
                    del view._kept[name]
            elif stored.get(name) is not self._stored[name]:
                del view._kept[name]
        return view

    def _extend(self, change: Change) -> None:
        name, operand = change.field, change.value
        value = self._kept.pop(name, _UNKNOWN)
        shape = self._program.fields[name].shape
        if value is _UNKNOWN or change.op == "set" or isinstance(shape, Members):
            return
        try:
            if change.op == "append":
                operand = from_stored(shape, operand, name)
            elif change.op == "put" and isinstance(shape, Entries):
                operand = from_stored(shape, dict(operand), name).items()
            elif change.op == "put":
                return
        except StepwellError:
            return  # The next attempt decodes the field, and fails with the reason.
        self._kept[name] = changed_by(value, change.op, operand)


def _is_flat(shape: Shape) -> bool:
    if isinstance(shape, Equipped):
        shape = shape.contents
    is_container = isinstance(shape, Entries) or (isinstance(shape, Items) and not shape.frozen)
    return is_container and all(part.immutable for part in shape.parts())
