"""What a node can return, besides `None` and a mapping of writes."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

import attrs

from stepwell.graph.flow import Definition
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


@attrs.frozen
class Call(Parking):
    """Start a child run of a flow or an activity, and park until it ends.

    Its result goes to the field `into`. If it fails, the outcome is `"error"`.
    """

    target: Definition[Any, Any]
    input: Any = None
    into: object = attrs.field(default=None, kw_only=True)


@attrs.frozen
class All(Parking):
    """Start many children, at most `limit` at a time, and park until they have ended.

    The list of their results goes to `into`, in order. With `errors`, a field that takes a list of
    `ChildFailure`, the others go on when one fails. Without it no more are started, those that are
    running finish, and the outcome is `"error"`.
    """

    calls: Iterable[Call]
    into: object = attrs.field(default=None, kw_only=True)
    limit: int | None = attrs.field(default=None, kw_only=True)
    errors: object = attrs.field(default=None, kw_only=True)


@attrs.frozen
class Map(Parking):
    """`All`, with one `Call` of `target` for each of `inputs`."""

    target: Definition[Any, Any]
    inputs: Iterable[Any]
    into: object = attrs.field(default=None, kw_only=True)
    limit: int | None = attrs.field(default=None, kw_only=True)
    errors: object = attrs.field(default=None, kw_only=True)
