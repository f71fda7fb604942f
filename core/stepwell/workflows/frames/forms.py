"""How each built-in kind of object is taken apart, and put together again."""

import collections
import itertools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from stepwell.graph.returns import Call
from stepwell.values.records import EMPTY_FACTORIES
from stepwell.values.shape import Unstorable

Parts: TypeAlias = list[Any]


@attrs.frozen(eq=False)
class Form:
    """But for sequences and dicts, the parts are names and values in turn."""

    name: str
    parts: Callable[[Any, Parts], Parts]
    """Of an object, given those that it last had."""
    build: Callable[[Parts], Any] | None = None
    """For an object that is made from its parts."""
    shell: Callable[[], Any] | None = None
    """For one that is made empty and then filled, and so may hold itself."""
    fill: Callable[[Any, Parts], object] | None = None
    is_mutable: bool = True
    is_container: bool = False
    """Whether adding to it is known to leave its items alone."""
    is_iterator: bool = False


def flat(pairs: Iterable[tuple[Any, Any]]) -> Parts:
    return list(itertools.chain.from_iterable(pairs))


def named(parts: Parts) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _items(value: Any, _: Parts) -> Parts:
    return list(value)


def _members(value: Any, before: Parts) -> Parts:
    """In a steady order, so that adding one stores only that."""
    now, earlier = set(map(id, value)), set(map(id, before))
    return [p for p in before if id(p) in now] + [p for p in value if id(p) not in earlier]


def _put_all(value: Any, parts: Parts) -> None:
    for key, item in zip(parts[::2], parts[1::2], strict=True):
        value[key] = item


def _container(name: str, shell: Callable[[], Any], parts: Any, fill: Any) -> Form:
    return Form(name, parts, shell=shell, fill=fill, is_container=True)


def _mapping(name: str, shell: Callable[[], Any]) -> Form:
    return _container(name, shell, lambda value, _: flat(value.items()), _put_all)


def deque_form(maxlen: int | None) -> Form:
    deque = collections.deque
    return _container(f"deque {maxlen}", lambda: deque(maxlen=maxlen), _items, deque.extend)


def _method_parts(method: Any, _: Parts) -> Parts:
    owner, name = method.__self__, method.__name__
    if not _may_own_methods(owner, name) or getattr(owner, name, None) != method:
        raise Unstorable(f"the function {name} cannot be stored; name it in the workflow itself")
    return ["of", owner, "name", name]


def _method(parts: Parts) -> Any:
    _, owner, _, name = parts
    if not _may_own_methods(owner, name):
        raise Unstorable(f"{name!r} is no method")
    return getattr(owner, name)


def _may_own_methods(owner: object, name: str) -> bool:
    """Stored data must not lead to a function that the workflow does not name."""
    return not (owner is None or isinstance(owner, types.ModuleType) or name.startswith("__"))


def _call_parts(call: Call[Any], _: Parts) -> Parts:
    return ["target", call.target, "input", call.input, "timeout", call.timeout]


def _slice_parts(value: slice, _: Parts) -> Parts:
    return ["start", value.start, "stop", value.stop, "step", value.step]


_METHOD = Form("method", _method_parts, _method, is_mutable=False)
BY_CLASS: Mapping[type, Form] = {
    list: _container("list", list, _items, list.extend),
    set: _container("set", set, _members, set.update),
    bytearray: _container("bytearray", bytearray, _items, bytearray.extend),
    dict: _mapping("dict", dict),
    collections.OrderedDict: _mapping("OrderedDict", collections.OrderedDict),
    collections.Counter: _mapping("Counter", collections.Counter),
    tuple: Form("tuple", _items, tuple, is_mutable=False),
    frozenset: Form("frozenset", _items, frozenset, is_mutable=False),
    slice: Form("slice", _slice_parts, lambda parts: slice(*parts[1::2]), is_mutable=False),
    Call: Form("call", _call_parts, lambda parts: Call(**named(parts)), is_mutable=False),
    types.MethodType: _METHOD,
    types.BuiltinMethodType: _METHOD,
}
BY_FACTORY: Mapping[object, Form] = {
    factory: _mapping(
        f"defaultdict {getattr(factory, '__name__', None)}",
        lambda factory=factory: collections.defaultdict(factory),  # type: ignore[misc]
    )
    for factory in (None, *EMPTY_FACTORIES)
}
SEQUENCES = frozenset(["list", "set", "bytearray", "tuple", "frozenset", "deque"])
"""By the first word of their names."""
