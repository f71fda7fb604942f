"""The `upgrade=` option: its functions, by the version that each takes."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

from stepwell.errors import InvalidArgument
from stepwell.limits import check_id

Step: TypeAlias = Callable[[Any], Any]
Upgrade: TypeAlias = Step | Mapping[Any, Step | None]
"""As users give it. A key is a `version`, or None; a value of None says that nothing changes."""

UNVERSIONED: Final = ""
"""Stands for the `version` None."""
EVERY_VERSION: Final = "\n"
"""The key of a plain function. No `version` can be this."""

# A longer run of digits may be a commit's hash, which says nothing of the order.
_NUMBERED = re.compile(r"v?(\d{1,6}(?:[.-]\d{1,6})*)", re.ASCII)


def number_of(version: str) -> tuple[int, ...] | None:
    """What orders versions such as "2", "v1.10" and "2030-01-31". No version is below them all."""
    if version == UNVERSIONED:
        return ()
    found = _NUMBERED.fullmatch(version)
    return tuple(map(int, re.split("[.-]", found[1]))) if found else None


def show(version: str) -> str:
    """A version as it is written in `upgrade=`."""
    return repr(version or None)


def by_version(option: str, given: object) -> dict[str, Step | None]:
    """The functions of an option that takes one, or a mapping from versions to them."""
    if given is None or callable(given):
        return {} if given is None else {EVERY_VERSION: given}
    if not isinstance(given, Mapping) or not all(s is None or callable(s) for s in given.values()):
        raise InvalidArgument(
            f"{option} takes a function of the state, or a dict of them by version, not {given!r}"
        )
    return {
        UNVERSIONED if key is None else check_id(f"a version in {option}", key): step
        for key, step in given.items()
    }


def check_upgrade(given: object, version: str | None) -> dict[str, Step | None]:
    """The steps in the order of their chain: by number if all have one, and otherwise as given."""
    steps, own = by_version("upgrade=", given), version or UNVERSIONED
    for key in steps.keys() - {EVERY_VERSION}:
        numbers = number_of(key), number_of(own)
        is_later = numbers[0] is not None and numbers[1] is not None and numbers[0] > numbers[1]
        if key == own or is_later or version is None:
            raise InvalidArgument(
                f"upgrade= is keyed by the older version that each function takes, and {show(key)} "
                f"is not older than this flow's version={show(own)}"
            )
    if any(number_of(key) is None for key in steps):
        return dict(sorted(steps.items(), key=lambda step: step[0] != UNVERSIONED))
    return dict(sorted(steps.items(), key=lambda step: number_of(step[0]) or ()))
