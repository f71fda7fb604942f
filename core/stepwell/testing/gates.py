"""Counts the tickets of limits, in memory and in virtual time."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

import attrs

from stepwell.graph.graph import Graph
from stepwell.limits import MAX_CAPACITY
from stepwell.machine.gates import Gate, capacities
from stepwell.testing.kept import Kept


@attrs.define
class _Count:
    flow: str
    gate: Gate
    taken: int = 0
    lines: dict[str, list[tuple[int, int, int, Kept]]] = attrs.Factory(dict)
    """By scope, in the order of their turns."""


class Gates:
    def __init__(
        self, wake: Callable[[Kept], None], later: Callable[[int, Callable[[], None]], None]
    ) -> None:
        self._wake, self._later = wake, later
        self._counts: dict[str, _Count] = {}
        self._arrivals = itertools.count()

    def admit(self, kept: Kept, flow: str, gates: Sequence[Gate], now: int) -> bool:
        for id in kept.tickets.keys() - {gate.id for gate in gates}:
            self._give_back(kept, id)
        for place, gate in enumerate(gates):
            count = self._counts.setdefault(gate.id, _Count(flow, gate))
            if gate.id not in kept.tickets:
                kept.tickets[gate.id] = False
                rank = -kept.run.terms.priority, kept.run.started_at, next(self._arrivals)
                heapq.heappush(count.lines.setdefault(kept.run.scope, []), (*rank, kept))
                self._serve(count)
            if not kept.tickets[gate.id]:
                for id in kept.tickets.keys() & {later.id for later in gates[place + 1 :]}:
                    self._give_back(kept, id)
                return False
        for gate in gates:
            if gate.period is not None:
                del kept.tickets[gate.id]
                self._later(now + gate.period, functools.partial(self._free, gate.id))
        return True

    def leave(self, kept: Kept) -> None:
        kept.admitted = False
        for id in list(kept.tickets):
            self._give_back(kept, id)

    def change_rules(self, graphs: Iterable[Graph]) -> None:
        rules = capacities(graphs)
        for count in self._counts.values():
            if count.flow in rules:
                capacity = rules[count.flow].get(count.gate.rule, MAX_CAPACITY)
                count.gate = attrs.evolve(count.gate, capacity=capacity)
                self._serve(count)

    def _give_back(self, kept: Kept, id: str) -> None:
        if kept.tickets.pop(id):
            self._free(id)

    def _free(self, id: str) -> None:
        self._counts[id].taken -= 1
        self._serve(self._counts[id])

    def _serve(self, count: _Count) -> None:
        while count.lines and count.taken < count.gate.capacity:
            line = count.lines.pop(scope := next(iter(count.lines)))
            kept = heapq.heappop(line)[-1]
            if line:
                count.lines[scope] = line
            if kept.tickets.get(count.gate.id) is False:
                kept.tickets[count.gate.id] = True
                count.taken += 1
                self._wake(kept)
