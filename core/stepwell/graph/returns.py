"""What a node can return, besides `None` and a mapping of writes."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

import attrs

from stepwell.graph.parts import Signal
from stepwell.times import Duration

Writes: TypeAlias = Mapping[Any, Any]
"""From a field, as a name or a reference, to the value written."""


@attrs.frozen
class Replace:
    """A write that sets its field to `value`, bypassing the reducer."""

    value: Any


@attrs.frozen
class Route:
    """Finish with the outcome `label`, which edges pick with `on=`."""

    label: str
    writes: Writes | None = None


@attrs.frozen(kw_only=True)
class Parking:
    """What every parking form takes.

    `writes` apply when the wait opens. At `timeout`, a duration or an aware datetime, the wait
    ends with the outcome `"timeout"`. A signal in `unless` ends it with that signal's outcome.
    """

    writes: Writes | None = None
    timeout: Duration | datetime | None = None
    unless: Sequence[Signal | str] | Signal | str = ()


@attrs.frozen
class Sleep(Parking):
    """Park for a duration, or until an aware datetime."""

    until: Duration | datetime


@attrs.frozen(init=False)
class Wait(Parking):
    """Park until the first of `signals` arrives. Its value goes to its field."""

    signals: tuple[Signal | str, ...]

    def __init__(
        self,
        *signals: Signal | str,
        writes: Writes | None = None,
        timeout: Duration | datetime | None = None,
        unless: Sequence[Signal | str] | Signal | str = (),
    ) -> None:
        self.__attrs_init__(signals, writes=writes, timeout=timeout, unless=unless)


@attrs.frozen
class Ask(Parking):
    """Park until someone answers. The answer goes to the field `into`.

    `id` names the question; by default it is made from the node and the visit. `data` is JSON
    for whoever answers.
    """

    prompt: str
    into: object = attrs.field(kw_only=True)
    id: str | None = attrs.field(default=None, kw_only=True)
    data: Any = attrs.field(default=None, kw_only=True)
