"""A workflow's locals as objects, and the patches that keep the stored state equal to them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from stepwell.graph.awaits import LOCAL
from stepwell.machine.model.patches import Change
from stepwell.values.scalars import STR
from stepwell.values.shape import Json, Misfit, Unstorable
from stepwell.workflows.frames.catalog import LONGEST_INLINE, NOT_INLINE, Catalog, Literal
from stepwell.workflows.frames.edits import edits
from stepwell.workflows.frames.forms import Form, Parts

CELL = "#"
TEXT = Form("text", lambda *_: [], is_mutable=False)
"""A long string. Its cell is the string itself."""
_ALWAYS_SWEPT = 256
"""Up to so many parts, garbage goes at once. Beyond, it goes at a cost that follows the writes."""


class UnstorableLocal(Exception):
    def __init__(self, key: str, problem: str) -> None:
        self.name, self.problem = key.removeprefix(LOCAL), problem


class Touched(NamedTuple):
    """The objects that may have changed."""

    deep: list[Any]
    """With all that they hold."""
    shallow: list[Any]
    added_to: list[Any]


UNTOUCHED = Touched([], [], [])


class Cell:
    __slots__ = ("form", "key", "number", "parts", "problem", "value")

    def __init__(self, number: int, value: Any, form: Form, parts: Parts) -> None:
        self.number, self.key, self.value, self.form = number, f"{CELL}{number}", value, form
        self.parts = parts
        """As they are stored."""
        self.problem: str | None = None


class Frame:
    """After an error in `save` it is of no more use."""

    def __init__(
        self,
        catalog: Catalog,
        roots: dict[str, Any] | None = None,
        cells: Iterable[Cell] = (),
        garbage: Collection[int] = (),
    ) -> None:
        """`garbage` are the numbers of stored cells that no local reaches."""
        self._catalog, self.roots = catalog, roots or {}
        self._cells = {id(cell.value): cell for cell in cells}
        self._garbage = [Change("drop", f"{CELL}{number}") for number in garbage]
        numbers = [*garbage, *(cell.number for cell in self._cells.values())]
        self._numbers = itertools.count(max(numbers, default=0) + 1)
        self._fresh: list[Cell] = []
        self._has_problems = False
        self._weight = self._credit = 0

    @property
    def has_cells(self) -> bool:
        return bool(self._cells)

    def holds(self, value: object) -> bool:
        return id(value) in self._cells

    def save(
        self,
        roots: dict[str, Any],
        touched: Touched = UNTOUCHED,
        optional: Collection[str] = (),
        origin_of: Callable[[str], Json] = lambda text: None,
        *,
        sweeps: bool = False,
    ) -> list[Change]:
        """The changes that store `roots`. Raises `UnstorableLocal`, or drops an `optional` one.

        `origin_of` gives the path of a long string that the state has already.
        """
        changes, self._garbage, before, self.roots = self._garbage, [], self.roots, roots
        if touched is not UNTOUCHED:
            self._compare_all(touched, changes)
        for key, value in roots.items():
            if before.get(key, NOT_INLINE) is not value:
                changes.append(Change("set", key, self._encode(value)))
        for key in before:
            if key not in roots:
                changes.append(Change("drop", key))
        if not self._cells:
            return changes
        added = self._store_fresh(changes, origin_of)
        self._credit += 1
        if sweeps or self._has_problems or self._weight < max(_ALWAYS_SWEPT, 8 * self._credit):
            changes = self._sweep(changes, added, optional, before)
        return changes

    def _encode(self, value: Any) -> Json:
        kind = type(value)
        if kind is int and -(2**63) < value < 2**63:
            return value
        if (
            value is None
            or kind is bool
            or (kind is str and len(value) <= LONGEST_INLINE and value.isascii())
        ):
            return value
        if (cell := self._cells.get(id(value))) is None:
            cell = Cell(0, value, TEXT, [])
            try:
                if (stored := self._catalog.inline(value)) is not NOT_INLINE:
                    return stored
                form = TEXT if kind is str else self._catalog.form_of(value)
                cell = Cell(next(self._numbers), value, form, form.parts(value, []))
                if kind is str:
                    STR.encode(value)
            except (Unstorable, Misfit) as error:
                cell = Cell(next(self._numbers), value, TEXT, [])
                cell.problem, self._has_problems = getattr(error, "problem", str(error)), True
            self._cells[id(value)] = cell
            self._fresh.append(cell)
        return [cell.number]

    def _store_fresh(self, changes: list[Change], origin_of: Callable[[str], Json]) -> set[str]:
        for cell in self._fresh:  # It grows meanwhile, so no depth of nesting is too much.
            if cell.form is not TEXT:
                stored = [cell.form.name, *map(self._encode, cell.parts)]
                changes.append(Change("set", cell.key, stored))
            elif path := not cell.problem and origin_of(cell.value):
                changes.append(Change("copy", cell.key, path))
            else:
                changes.append(Change("set", cell.key, cell.value))
            self._credit += 1 + len(cell.parts)
        added, self._fresh = {cell.key for cell in self._fresh}, []
        return added

    def _children(self, cell: Cell) -> Iterator[Cell]:
        return filter(None, map(self._cells.get, map(id, cell.parts)))

    def _compare_all(self, touched: Touched, changes: list[Change]) -> None:
        lists = [value for value in touched.added_to if type(value) is list]
        others = [value for value in touched.added_to if type(value) is not list]
        for cell in self._suspects(touched.deep, touched.shallow + others):
            self._compare(cell, changes)
        for cell in filter(None, map(self._cells.get, map(id, lists))):
            if items := cell.value[len(cell.parts) :]:
                cell.parts += items
                changes.append(Change("append", cell.key, list(map(self._encode, items))))
                self._credit += len(items)

    def _suspects(self, deep: Iterable[Any], shallow: Iterable[Any]) -> list[Cell]:
        cells, found = self._cells, dict[Cell, None]()
        pending = list(filter(None, map(cells.get, map(id, deep))))
        surface = list(filter(None, map(cells.get, map(id, shallow))))
        for cell in surface:
            if cell.form.is_iterator:
                surface += [inner for inner in self._children(cell) if inner.form.is_iterator]
            elif not cell.form.is_container:
                pending.append(cell)
        while pending:
            if (cell := pending.pop()) not in found:
                found[cell] = None
                pending += self._children(cell)
        return [cell for cell in found | dict.fromkeys(surface) if cell.form.is_mutable]

    def _compare(self, cell: Cell, changes: list[Change]) -> None:
        old = cell.parts
        try:
            new = cell.form.parts(cell.value, old)
        except Unstorable as error:
            cell.problem, self._has_problems = str(error), True
            return
        if not cell.form.is_container and len(old) == len(new):
            new = [was if _are_equal(was, now) else now for was, now in zip(old, new, strict=True)]
        cell.parts = new
        for at, count, items in edits(old, new):
            stored = list(map(self._encode, items))
            is_append = not count and at + len(items) == len(new)
            # The cell's first item is the name of its form.
            operand = stored if is_append else [at + 1, count, stored]
            changes.append(Change("append" if is_append else "splice", cell.key, operand))
            self._credit += len(items)

    def _sweep(
        self,
        changes: list[Change],
        added: set[str],
        optional: Collection[str],
        before: Mapping[str, Any],
    ) -> list[Change]:
        reached: set[Cell] = set()
        void = set()
        for key in sorted(self.roots, key=optional.__contains__):
            own = self._reach(self.roots[key], reached)
            problem = self._has_problems and next((c.problem for c in own if c.problem), None)
            if problem and key not in optional:
                raise UnstorableLocal(key, problem)
            if problem:
                void.add(key)
                del self.roots[key]
            else:
                reached |= own
        self._weight, self._credit = sum([1 + len(cell.parts) for cell in reached]), 0
        self._has_problems = False
        if len(reached) == len(self._cells):
            return changes
        void |= {cell.key for cell in self._cells.values() if cell not in reached}
        self._cells = {id(cell.value): cell for cell in reached}
        stored = (key for key in void - added if key in before or key.startswith(CELL))
        return [c for c in changes if c.field not in void] + [
            Change("drop", k) for k in sorted(stored)
        ]

    def _reach(self, value: Any, known: set[Cell]) -> set[Cell]:
        first = self._cells.get(id(value))
        found, pending = set[Cell](), [first] if first else []
        while pending:
            if (cell := pending.pop()) not in found and cell not in known:
                found.add(cell)
                pending += self._children(cell)
        return found


def _are_equal(one: Any, other: Any) -> bool:
    """Some parts are made anew each time that an object is taken apart."""
    return type(one) is type(other) and type(one) in (int, str, range, Literal) and one == other
