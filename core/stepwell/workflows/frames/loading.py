"""From a stored state to a workflow's locals: as objects, or without its code as JSON."""

from collections.abc import Iterator
from typing import Any

from stepwell.errors import DecodeError
from stepwell.graph.awaits import LOCAL
from stepwell.values.shape import Json, Unstorable
from stepwell.values.text import dumps
from stepwell.workflows.frames.catalog import Catalog
from stepwell.workflows.frames.forms import SEQUENCES, Form, named
from stepwell.workflows.frames.frame import CELL, TEXT, Cell, Frame

ARGUMENT = LOCAL + ":"
"""What the key of an argument of the awaited step starts with."""


def is_local(key: str) -> bool:
    """Whether it is the key of one of the user's own."""
    return key.startswith(LOCAL) and key[1:].isidentifier()


def load_frame(catalog: Catalog, state: Json) -> Frame:
    loader = _Loader(catalog, state)
    try:
        roots = loader.load({key: v for key, v in state.items() if key.startswith(LOCAL)})
    except Exception as error:
        problem = error if isinstance(error, Unstorable) else f"{type(error).__name__}: {error}"
        raise DecodeError(f"its locals cannot be rebuilt: {problem}") from error
    garbage = {int(key[1:]) for key in state if key.startswith(CELL)} - loader.cells.keys()
    return Frame(catalog, roots, loader.cells.values(), garbage)


def cells_of(state: Json, values: list[Json]) -> Iterator[int]:
    """The numbers of the cells that the values reach, each after those that it holds."""
    seen: set[int] = set()
    stack: list[tuple[int | None, Iterator[Json]]] = [(None, iter(values))]
    while stack:
        number, parts = stack[-1]
        inner = next((p[0] for p in parts if type(p) is list and p[0] not in seen), None)
        if inner is not None:
            seen.add(inner)
            stored = state[f"{CELL}{inner}"]
            stack.append((inner, iter(stored if type(stored) is list else ())))
            continue
        stack.pop()
        if number is not None:
            yield number


class _Loader:
    def __init__(self, catalog: Catalog, state: Json) -> None:
        self._catalog, self._state = catalog, state
        self.cells: dict[int, Cell] = {}

    def load(self, roots: dict[str, Json]) -> dict[str, Any]:
        order = list(cells_of(self._state, list(roots.values())))
        # All that can be made empty are, so that cycles find them.
        for number in order:
            if (form := self._form(number)).shell:
                self.cells[number] = Cell(number, form.shell(), form, [])
        # In a cycle, a set or a dict may come before a key whose hash needs its attributes.
        for number in sorted(order, key=self._must_wait):
            if (cell := self.cells.get(number)) is None:
                self._build(number)
            elif cell.form.fill:
                cell.parts = self._parts(number)
                cell.form.fill(cell.value, cell.parts)
        return {key: self._value(stored) for key, stored in roots.items()}

    def _must_wait(self, number: int) -> bool:
        """All must, but an instance that holds only what is there already or is a string."""
        if (cell := self.cells.get(number)) is None or cell.form.is_container:
            return True
        held = (part[0] for part in self._state[cell.key] if type(part) is list)
        return not all(n in self.cells or self._form(n) is TEXT for n in held)

    def _form(self, number: int) -> Form:
        stored = self._state[f"{CELL}{number}"]
        return TEXT if type(stored) is str else self._catalog.form_named(stored[0])

    def _parts(self, number: int) -> list[Any]:
        return [self._value(part) for part in self._state[f"{CELL}{number}"][1:]]

    def _build(self, number: int) -> Cell:
        if (form := self._form(number)).build is None:
            cell = Cell(number, self._state[f"{CELL}{number}"], form, [])
        else:
            value = form.build(parts := self._parts(number))
            # A rebuilt iterator may be of another class than the one that was stored.
            cell = Cell(
                number, value, self._catalog.form_of(value) if form.is_iterator else form, parts
            )
            if cell.form.name != form.name:
                cell.form = form_of_spent(form)
        self.cells[number] = cell
        return cell

    def _value(self, stored: Json) -> Any:
        if type(stored) is list:
            return (self.cells.get(stored[0]) or self._build(stored[0])).value
        return self._catalog.from_inline(stored) if type(stored) is dict else stored


def form_of_spent(form: Form) -> Form:
    """An iterator that has ended, or is broken, stays as it is."""
    return Form(form.name, form.parts, is_mutable=False, is_iterator=True)


def plain_locals(state: Json) -> dict[str, Json]:
    """An instance becomes an object of its attributes. A cycle is cut, with a note in its place."""
    roots = {key[1:]: value for key, value in state.items() if is_local(key)}
    done: dict[int, Json] = {}

    def plain(stored: Json) -> Json:
        if type(stored) is list:
            return done.get(stored[0], "(itself)")
        return next(iter(stored.values())) if type(stored) is dict else stored

    for number in cells_of(state, list(roots.values())):
        stored = state[f"{CELL}{number}"]
        if type(stored) is str:
            done[number] = stored
            continue
        parts = list(map(plain, stored[1:]))
        if stored[0].partition(" ")[0] in SEQUENCES:
            done[number] = parts
        elif len(parts) == 1:
            done[number] = parts[0]
        else:
            parts[::2] = [key if type(key) is str else dumps(key) for key in parts[::2]]
            done[number] = {k: v for k, v in named(parts).items() if not k.startswith(_OWN)}
    return {name: plain(stored) for name, stored in roots.items()}


def simple_locals(part: Json) -> dict[str, Json]:
    """Like `plain_locals`, for part of a state. It leaves out all objects that have parts."""
    texts = {k: v for k, v in part.items() if k.startswith(CELL) and type(v) is str}
    simple = {
        key: stored
        for key, stored in part.items()
        if is_local(key) and (type(stored) is not list or f"{CELL}{stored[0]}" in texts)
    }
    return plain_locals(simple | texts)


_OWN = ("__pydantic_", "_attrs_cached_hash", "_stepwell_")


def arguments_in(frame: Frame) -> dict[str, Any]:
    return {k.removeprefix(ARGUMENT): v for k, v in frame.roots.items() if k.startswith(ARGUMENT)}


def only_arguments(state: Json) -> Json:
    """An undo needs no local, so a class that a deploy has removed must not stop it."""
    return {k: v for k, v in state.items() if k.startswith(ARGUMENT) or not k.startswith(LOCAL)}
