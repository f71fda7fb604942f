"""Builds the reader and the writer of each format from the layouts."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn_from_attrs, make_dict_unstructure_fn_from_attrs

from stepwell.errors import DecodeError, NewerFormat
from stepwell.format.events import EVENTS
from stepwell.format.layout import Layout
from stepwell.format.records import CHOICES, MESSAGES, RECORDS
from stepwell.values.shape import Json

NEWEST = 2
"""The newest format that this version reads and writes."""

_LAYOUTS = {layout.cls: layout for layout in [*EVENTS.values(), *MESSAGES.values(), *RECORDS]}


class NotInFormat(LookupError):
    """A value uses an event, a key or a choice that a later format added."""


class _Choices(dict[str, str]):
    def __missing__(self, value: str) -> str:
        raise NotInFormat(f"this format has no choice {value!r}")


class Codec:
    """One format. `writer(cls)` turns an object into JSON, and `reader(cls)` turns that back."""

    def __init__(self, format: int) -> None:
        self.format = format
        converter = self._converter = cattrs.Converter(detailed_validation=False)
        # Without these, cattrs would store a class that has no layout under its Python names.
        converter.register_unstructure_hook_factory(attrs.has, self._make_writer)
        converter.register_structure_hook_factory(attrs.has, self._make_reader)
        converter.register_unstructure_hook_factory(_is_literal, self._make_choice_writer)
        converter.register_structure_hook_func(_is_literal, _one_of)
        for cls in (str, int, bool):
            converter.register_structure_hook(cls, _exactly)
        # Users' values are JSON already. cattrs would copy them.
        converter.register_unstructure_hook_func(lambda type: type is Any, cattrs.fns.identity)
        converter.register_structure_hook_func(_has_int_keys, self._read_with_int_keys)
        self.writer: Callable[[type], Callable[[Any], Json]]
        self.writer = functools.cache(converter.get_unstructure_hook)
        self.reader: Callable[[type], Callable[..., Any]]
        self.reader = functools.cache(converter.get_structure_hook)

    def _layout(self, cls: type) -> Layout:
        if _LAYOUTS[cls].since > self.format:
            raise NotInFormat(f"format {self.format} has no {cls.__name__}")
        return _LAYOUTS[cls]

    def _make_writer(self, cls: type) -> Callable[[Any], Json]:
        layout, fields = self._layout(cls), attrs.fields_dict(cls)
        # A class's own defaults may change, so only the layout's say what is left out.
        defaults = {
            name: _CODECS[-1].reader(fields[name].type)(key.default, fields[name].type)  # type: ignore[arg-type]
            for name, key in layout.keys.items()
            if key.default is not attrs.NOTHING
        }
        known = [name for name, key in layout.keys.items() if key.since <= self.format]
        later = {name: defaults[name] for name in layout.keys if name not in known}
        write: Callable[[Any], Json] = make_dict_unstructure_fn_from_attrs(
            [fields[name].evolve(default=defaults.get(name, attrs.NOTHING)) for name in known],
            cls,
            self._converter,
            _cattrs_omit_if_default=True,
            **_renames(layout),
        )

        def write_unless_later(value: Any) -> Json:
            if any(getattr(value, name) != default for name, default in later.items()):
                raise NotInFormat(f"format {self.format} cannot hold this {cls.__name__}")
            return write(value)

        return write_unless_later if later else write

    def _make_reader(self, cls: type) -> Callable[..., Any]:
        layout = self._layout(cls)
        defaults = {
            k.name: k.default for k in layout.keys.values() if k.default is not attrs.NOTHING
        }
        # Keys that a later format added take their defaults, and those may be of its classes.
        read: Callable[[Json, type], Any] = make_dict_structure_fn_from_attrs(
            [field.evolve(default=attrs.NOTHING, kw_only=True) for field in attrs.fields(cls)],
            cls,
            _CODECS[-1]._converter,
            _cattrs_forbid_extra_keys=True,
            **_renames(layout),
        )
        return lambda stored, _=cls: read(defaults | stored, cls)

    def _make_choice_writer(self, literal: Any) -> Callable[[str], str]:
        since = CHOICES[literal]
        assert since.keys() == set(get_args(literal)), f"CHOICES does not match {literal}"
        known = _Choices({value: value for value in since if since[value] <= self.format})
        return known.__getitem__

    def _read_with_int_keys(self, table: Json, cls: Any) -> dict[int, Any]:
        """JSON has made text of the keys."""
        return {int(key): self._converter.structure(v, cls.__args__[1]) for key, v in table.items()}


def _renames(layout: Layout) -> dict[str, Any]:
    return {name: cattrs.override(rename=key.name) for name, key in layout.keys.items()}


def _is_literal(cls: Any) -> bool:
    return get_origin(cls) is Literal


def _has_int_keys(cls: Any) -> bool:
    return get_origin(cls) is dict and cls.__args__[0] is int


def _one_of(value: object, literal: Any) -> object:
    """Before 26.2, cattrs raises a bare `Exception` for this kind of damage."""
    if value not in literal.__args__:
        raise ValueError(f"{value!r} is not one of {literal.__args__}")
    return value


def _exactly(value: Any, cls: type) -> Any:
    if type(value) is not cls:
        raise TypeError(f"expected {cls.__name__}")
    return value


_CODECS = [Codec(format) for format in range(1, NEWEST + 1)]


def codec_of(format: object, what: str) -> Codec:
    """The codec that reads `what`, which was stored in `format`."""
    if type(format) is not int or format < 1:
        raise DecodeError(f"{what} is damaged (its format is {format!r:.20})")
    if format > NEWEST:
        raise NewerFormat(what, format)
    return _CODECS[format - 1]


def in_oldest_format(write: Callable[[Codec, Any], Json], value: Any) -> tuple[int, Json]:
    """The oldest format that can hold `value`, and what `write` makes of it in that."""
    for codec in _CODECS:
        try:
            return codec.format, write(codec, value)
        except NotInFormat:
            if codec.format == NEWEST:
                raise
    raise AssertionError("there is always a format")
