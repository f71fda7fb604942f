"""What a flow's limits ask of a run before a worker may call its nodes.

A run takes a ticket at each of its gates in turn, and waits at the first that is full. Once it has
them all it is admitted. The ticket of a rate then counts for one period; any other counts until
the run leaves its worker's hands. While it waits it holds no ticket of a later gate, so no two runs
can wait for each other.
"""

import hashlib
from collections.abc import Iterable

import attrs

from stepwell.graph.graph import Graph
from stepwell.machine.model.events import Event, Retrying
from stepwell.machine.model.run import Run
from stepwell.machine.plan import due
from stepwell.values.text import canonical, same


@attrs.frozen
class Gate:
    id: str
    rule: str
    capacity: int
    period: int | None


def needs_admission(graph: Graph, run: Run, now: int) -> bool:
    """Whether the run has nodes due that its limits could hold back."""
    return bool(graph.limits and not run.suspensions and due(run, now))


def gates(graph: Graph, run: Run) -> list[Gate]:
    """The gates that the run must pass. A rate applies only to attempts of the first superstep."""
    found = []
    for rule in graph.limits:
        if rule.period is None or run.is_beginning:
            key = [rule.per_scope and run.scope, rule.key and rule.key(run.state)]
            id = hashlib.sha256(canonical([graph.name, rule.name, key]).encode()).hexdigest()[:32]
            found.append(Gate(id, rule.name, rule.capacity, rule.period))
    return found


def capacities(graphs: Iterable[Graph]) -> dict[str, dict[str, int]]:
    """Each rule's capacity, by flow. A gate whose rule is missing here lets every run through."""
    rules: dict[str, dict[str, int]] = {}
    for graph in graphs:
        rules.setdefault(graph.name, {}).update({rule.name: rule.capacity for rule in graph.limits})
    return rules


def ends_admission(graph: Graph, before: Run, after: Run, events: Iterable[Event]) -> bool:
    """Whether the run must pass its gates again: under a new key, or for a retry under a rate."""
    retries = after.is_beginning and any(type(event) is Retrying for event in events)
    return any(
        retries
        if rule.period
        else rule.key and not same(rule.key(before.state), rule.key(after.state))
        for rule in graph.limits
    )
