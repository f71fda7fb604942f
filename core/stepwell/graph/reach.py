"""What a run could still reach from where it stands, if any guard may hold."""

from collections import Counter
from collections.abc import Iterable, Set
from typing import TypeAlias

from stepwell.graph.graph import ERROR, TIMEOUT, Graph, sources_of

Arrivals: TypeAlias = Set[tuple[str, str]]
"""Each half-filled join, with each source that has reached it."""


def stuck_joins(graph: Graph, at: Iterable[str], arrived: Arrivals, mishaps: bool) -> set[str]:
    """The joins that some of their sources have reached or may reach, and that others cannot.

    Only with `mishaps` may a node also fail or time out.
    """
    reached = _reach(graph, at, arrived, mishaps)
    return {join for join in graph.join_names - reached if any(_filling(join, reached, arrived))}


def shared_nodes(graph: Graph, at: Iterable[str]) -> set[str]:
    """The nodes that several branches would each run, since no join lies before them."""
    counts = Counter(node for start in at for node in _reach(graph, [start], set(), False))
    return {node for node in graph.nodes if counts[node] > 1}


def _reach(graph: Graph, at: Iterable[str], arrived: Arrivals, mishaps: bool) -> set[str]:
    successors: dict[str, set[str]] = {}
    for (source, outcome), exits in graph.exits.items():
        if mishaps or outcome not in (ERROR, TIMEOUT):
            successors.setdefault(source, set()).update(exits.targets())
    reached, pending = set(), set(at)
    while pending:
        reached.add(source := pending.pop())
        joins = (join.name for join in graph.joins.get(source, ()))
        filled = {join for join in joins if all(_filling(join, reached, arrived))}
        pending |= (successors.get(source, set()) | filled) - reached
    return reached


def _filling(join: str, reached: Set[str], arrived: Arrivals) -> list[bool]:
    return [node in reached or (join, node) in arrived for node in sources_of(join)]
