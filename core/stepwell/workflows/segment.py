"""A compiled workflow, and one stretch of its code: from one durable await to the next."""

import asyncio
import builtins
import itertools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs

from stepwell.errors import InvalidWorkflow
from stepwell.graph.awaits import Await
from stepwell.graph.returns import All, Call, Map, Parking
from stepwell.workflows.frames.catalog import Catalog
from stepwell.workflows.steps import Function, Step

SLEEPS = "{} would not outlast a restart; write `await Sleep(...)`"


@attrs.frozen
class Stop:
    """What the compiler knows of one await."""

    number: int
    described: Await
    variables: Mapping[str, str]
    """The key in the state of each variable that is stored there."""
    optional: Collection[str]
    """The keys of those that are hardly ever read, and are left out if they cannot be stored."""
    step: Step[Any, Any] | None
    answer: str | None
    """For an `Ask`: its field."""
    place: str


@attrs.frozen
class Code:
    function: Callable[..., Any]
    workflow: Function[Any, Any]
    catalog: Catalog
    stops: Mapping[str, Stop]
    """By node, in the order of their numbers."""
    bits: Mapping[str, int]
    """See `Touches`."""
    place: str
    numbered: list[Stop] = attrs.field(init=False)

    @numbered.default
    def _numbered(self) -> list[Stop]:
        return list(self.stops.values())


class Segment:
    """The compiled function calls the methods from `arrive` on, and names nothing else of ours."""

    AssertionError, BaseException = AssertionError, BaseException
    __slots__ = (
        *("_calls", "_code", "_error", "_value", "awaited", "has_left", "refusal", "stop"),
        *("taken", "variables"),
    )

    def __init__(
        self, code: Code, value: Any = None, error: builtins.BaseException | None = None
    ) -> None:
        """The await that it begins at gives `value`, or raises `error`."""
        self._code, self._value, self._error = code, value, error
        self._calls: dict[int, tuple[Any, types.CodeType, int]] = {}
        self.taken: list[Any] = []
        """The items that loops have taken from their iterators."""
        self.has_left = False
        self.refusal: InvalidWorkflow | None = None
        self.stop: Stop | None = None
        """The await at which the function has left, if it has not returned."""
        self.awaited: Any = None
        """The wait, or the arguments of the step."""
        self.variables: dict[str, Any] = {}

    def check(self, is_kept: Callable[[object], bool]) -> None:
        """Raise if the code has done something that is not durable."""
        if self.refusal:
            raise self.refusal
        for call, code, line in self._calls.values():
            if not is_kept(call):
                problem = (
                    f"{call.target.name}(...) is never awaited, so it would not run; add `await`"
                )
                raise self.refuse(problem, f"{code.co_filename}:{line}")

    def made(self, call: Any) -> None:
        caller = sys._getframe(2)
        self._calls[id(call)] = call, caller.f_code, caller.f_lineno

    def used(self, call: Any) -> None:
        self._calls.pop(id(call), None)

    def refuse(self, problem: str, place: str) -> InvalidWorkflow:
        if not place:
            made = [f"{code.co_filename}:{line}" for _, code, line in self._calls.values()]
            place = made[0] if made else self._code.place
        self.refusal = self.refusal or InvalidWorkflow(f"{place}: {problem}")
        return self.refusal

    def arrive(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._value

    def call_step(self, number: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the segment, unless the step's name has been given to something else."""
        stop = self._code.numbered[number - 1]
        if stop.step is None or function is not stop.step:
            return function(*args, **kwargs)
        self.stop, self.awaited = stop, stop.step.parameters.bind(args, kwargs)
        return self

    def is_durable(self, awaited: Any, number: int) -> bool:
        stop = self._code.numbered[number - 1]
        if not isinstance(awaited, Parking):
            if getattr(awaited, "cr_code", None) is asyncio.sleep.__code__:
                awaited.close()
                raise self.refuse(SLEEPS.format("asyncio.sleep"), stop.place)
            return False
        # They are listed here, since a generator may raise, and reads the function's locals.
        if type(awaited) is All:
            awaited = awaited._with(calls=_listed(awaited.calls))
            for call in awaited.calls if type(awaited.calls) is list else ():
                self.used(call)
        elif type(awaited) is Map:
            awaited = awaited._with(inputs=_listed(awaited.inputs))
        else:
            self._calls.pop(id(awaited), None)
        is_step = type(awaited) is Call and awaited.target is stop.step
        self.stop, self.awaited = stop, awaited.input if is_step else awaited
        return True

    def leave(self, variables: dict[str, Any]) -> None:
        self.has_left, self.variables = True, variables.copy()

    def iterate(self, items: Iterable[Any]) -> Iterator[Any]:
        """A deploy may change a list that the module has, so a loop goes through a copy of it."""
        is_named = type(items) in (list, dict, set) and self._code.catalog.is_constant(items)
        return iter(list(items) if is_named else items)

    def again(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Lets a `for` begin a round that it has taken the item for already."""
        return itertools.chain([None], iterator)

    def took(self, item: Any) -> Any:
        self.taken.append(item)
        return item


def _listed(items: Any) -> Any:
    is_plural = isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping)
    return list(items) if is_plural else items
