"""Containers that hold a setting besides their items: a `deque` and a `defaultdict`.

No annotation tells a `maxlen` or a factory, so each value stores its own. Both are described as
records, which a process without the flow's code already knows how to check and convert.
"""

import reprlib
from collections import defaultdict, deque
from typing import Any

from stepwell.values.containers import Entries, Items, as_dict
from stepwell.values.records import EMPTY_BUILT_INS, Record
from stepwell.values.scalars import INT, Choice
from stepwell.values.shape import Json, Misfit, Shape, calling
from stepwell.values.unions import Nullable

ITEMS = "items"
"""The key of the items in the stored form."""

_FACTORIES = {factory.__name__: factory for factory in EMPTY_BUILT_INS}
_MAXLEN = Nullable(INT)
_FACTORY = Nullable(Choice("a factory", _FACTORIES))


class Equipped(Record):
    """`contents` is the shape of the items alone, which is all that `==` and guards look at."""

    def __init__(self, contents: Items | Entries, setting: str, shape: Shape) -> None:
        super().__init__(contents.name)
        self.cls, self.contents = contents.cls, contents
        self.fields = {ITEMS: contents, setting: shape}
        self.defaulted, self._setting = {setting}, setting

    def _constant_defaults(self) -> dict[str, Any]:
        return {self._setting: None}

    def encode(self, value: Any) -> Json:
        return {ITEMS: self.contents.encode(value), **setting_of(value)}

    def _parts(self, stored: Json) -> tuple[Any, Any]:
        parts = super().decode(self.defaults | as_dict(self, stored))
        return parts[ITEMS], parts[self._setting]


class Deque(Equipped):
    def __init__(self, item: Shape) -> None:
        super().__init__(Items(deque, item), "maxlen", _MAXLEN)

    def decode(self, stored: Json) -> Any:
        items, maxlen = self._parts(stored)
        if maxlen is not None and maxlen < len(items):
            raise Misfit(f"a maxlen of {maxlen} cannot hold {len(items)} items")
        return calling(lambda maxlen: deque(items, maxlen), maxlen)


class DefaultDict(Equipped):
    def __init__(self, key: Shape, value: Shape) -> None:
        super().__init__(Entries(key, value, defaultdict), "factory", _FACTORY)

    def decode(self, stored: Json) -> Any:
        entries, name = self._parts(stored)
        entries.default_factory = _FACTORIES.get(name)
        return entries


def setting_of(value: deque[Any] | defaultdict[Any, Any]) -> dict[str, Json]:
    """The part of the stored form that is not the items."""
    if isinstance(value, deque):
        return {"maxlen": value.maxlen}
    factory = value.default_factory
    if factory is None:
        return {"factory": None}
    for name, known in _FACTORIES.items():
        if factory is known:
            return {"factory": name}
    raise Misfit(
        f"the factory {getattr(factory, '__name__', None) or reprlib.repr(factory)} would not "
        f"come back: use one of {', '.join(_FACTORIES)}"
    )
