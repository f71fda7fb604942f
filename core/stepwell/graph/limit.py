"""How many runs of a flow may run at once, or begin in a period, across all workers."""

from collections.abc import Callable, Sequence

import attrs

from stepwell.errors import InvalidArgument, TooLarge
from stepwell.graph.guards import describe_field, follow
from stepwell.graph.refs import Ref, target
from stepwell.limits import MAX_CAPACITY, check_count
from stepwell.times import Duration, seconds, span
from stepwell.values.records import Instance, Record
from stepwell.values.shape import Json
from stepwell.values.text import dumps


def _period(per: Duration) -> float:
    return seconds("a limit's period", per)


@attrs.frozen(kw_only=True, eq=False)
class Limit:
    """At most `concurrency` runs are in workers' hands, and at most `rate` begin in any `per`.

    It counts over all workers and scopes. With `key`, a field of the state or of an activity's
    input, each value is counted apart; with `per_scope`, each scope is.
    """

    concurrency: int | None = None
    rate: int | None = None
    per: float = attrs.field(default=1.0, converter=_period)
    key: object = None
    per_scope: bool = False

    def __attrs_post_init__(self) -> None:
        if self.concurrency is None and self.rate is None:
            raise InvalidArgument("a limit needs concurrency=, rate= or both")
        for what, count in [("concurrency", self.concurrency), ("rate", self.rate)]:
            if count is not None and check_count(what, count) > MAX_CAPACITY:
                raise TooLarge(f"a limit's {what} may be at most {MAX_CAPACITY:,}")


def check_limits(limits: Limit | Sequence[Limit]) -> tuple[Limit, ...]:
    several = tuple(limits) if isinstance(limits, list | tuple) else (limits,)
    checked = tuple(limit for limit in several if isinstance(limit, Limit))
    if len(checked) < len(several):
        raise InvalidArgument(f"limits= takes a Limit(...) or a list of them, not {limits!r}")
    return checked


def describe_limits(limits: Sequence[Limit], state: Instance, input: str | None) -> list[Json]:
    """The stored rules, in the order in which a run passes them.

    A run keeps what it has passed while it waits for the next, so the narrowest come first: one
    customer's backlog must not sit on the slots that all share. Then rates come before slots,
    which runs under way need too.
    """
    rules: dict[str, Json] = {}
    for limit in limits:
        key = None if limit.key is None else _key_path(limit.key, state, input)
        for capacity, period in [(limit.concurrency, None), (limit.rate, span("per", limit.per))]:
            name = dumps([not key, not limit.per_scope, period is None, period, key])
            if capacity and (name not in rules or capacity < rules[name]["capacity"]):
                rules[name] = {"name": name, "capacity": capacity, "period": period, "key": key}
                rules[name]["per_scope"] = bool(limit.per_scope)
    return [rule for _, rule in sorted(rules.items())]


def _key_path(key: object, state: Instance, input: str | None) -> Json:
    if input is None or not isinstance(key, str | Ref):
        return describe_field(key, state)[0]["field"]
    steps = target(key)[1] if isinstance(key, Ref) else key.split(".")
    try:
        return describe_field(Ref(state.cls, (input, *steps)), state)[0]["field"]
    except InvalidArgument:
        if isinstance(key, str) and key == input:  # All of it, as it has no field of that name.
            return [input]
        raise


@attrs.frozen
class Rule:
    """One count of a `Limit`. Its `name` stays when only its capacity changes."""

    name: str
    capacity: int
    period: int | None
    """For a rate."""
    key: Callable[[Json], Json] | None
    per_scope: bool

    @classmethod
    def read(cls, stored: Json, state: Record) -> "Rule":
        return cls(
            name=stored["name"],
            capacity=stored["capacity"],
            period=stored["period"],
            key=stored["key"] and follow(state, stored["key"])[0],
            per_scope=stored["per_scope"],
        )
