"""`Layout` and `Key`, with which `events` and `records` say how a class is stored."""

from typing import Any

import attrs

from stepwell.values.shape import Json


@attrs.frozen
class Key:
    """A key of a JSON object. It is left out when its value is `default`, which is stored JSON."""

    name: str
    default: Json
    since: int = attrs.field(default=1, kw_only=True)
    """The format that added it. In older ones, the attribute always has the default."""


class Layout:
    """The key of each attribute of `cls`, in stored order. A plain string is a required key."""

    def __init__(self, cls: type[Any], /, *, since: int = 1, **keys: Key | str) -> None:
        self.cls, self.since = cls, since
        self.keys = {
            name: Key(key, attrs.NOTHING) if isinstance(key, str) else key
            for name, key in keys.items()
        }
        if unmatched := self.keys.keys() ^ attrs.fields_dict(cls).keys():
            raise TypeError(f"{cls.__name__} and its layout disagree about {sorted(unmatched)}")
