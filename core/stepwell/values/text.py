"""Stored JSON as text. It is all ASCII, so NUL and lone surrogates pass through PostgreSQL."""

import json
from collections.abc import Callable

from stepwell.errors import TooLarge
from stepwell.limits import MAX_DEPTH
from stepwell.values.shape import Json


def _encoder(*, sort_keys: bool) -> Callable[[Json], str]:
    return json.JSONEncoder(
        separators=(",", ":"), allow_nan=False, check_circular=False, sort_keys=sort_keys
    ).encode


dumps = _encoder(sort_keys=False)
canonical = _encoder(sort_keys=True)
"""Equal text for equal values. Unlike `==` it tells `1`, `1.0` and `True` apart."""


def same(one: Json, other: Json) -> bool:
    return one is other or (one == other and canonical(one) == canonical(other))


def too_deep(what: str) -> TooLarge:
    return TooLarge(f"{what} contains itself or is nested deeper than the limit of {MAX_DEPTH}")


def over_limit(what: str, size: int, max_bytes: int, *, exact: bool = True) -> TooLarge:
    return TooLarge(
        f"{what} takes {'' if exact else 'at least '}{size:,} bytes; the limit is {max_bytes:,}. "
        "Keep large data elsewhere and store a reference, or raise the flow's max_bytes"
    )


def measure(what: str, stored: Json, max_bytes: int) -> int:
    """The size of `stored` in bytes, if it is within the limits."""
    # Most writes are a number, for which setting the encoder up would be most of the work.
    text = repr(stored) if type(stored) is int else dumps(stored)
    if len(text) > max_bytes:
        raise over_limit(what, len(text), max_bytes)
    if len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH:
        level = [stored] if type(stored) in (list, dict) else []
        for _ in range(MAX_DEPTH):
            level = [
                part
                for whole in level
                for part in (whole.values() if type(whole) is dict else whole)
                if type(part) in (list, dict)
            ]
            if not level:
                break
        else:
            raise too_deep(what)
    return len(text)
