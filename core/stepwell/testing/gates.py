"""Counts the tickets of limits, in memory and in virtual time."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

import attrs

from stepwell.graph.graph import Graph
from stepwell.limits import MAX_CAPACITY
from stepwell.machine.gates import Gate, capacities
from stepwell.testing.records import MemoryRun


@attrs.define
class _Count:
    flow: str
    gate: Gate
    taken: int = 0
    lines: dict[str, list[tuple[int, int, int, MemoryRun]]] = attrs.Factory(dict)
    """By scope, in the order of their turns."""


class Gates:
    def __init__(
        self, wake: Callable[[MemoryRun], None], later: Callable[[int, Callable[[], None]], None]
    ) -> None:
        self._wake, self._later = wake, later
        self._counts: dict[str, _Count] = {}
        self._arrivals = itertools.count()

    def admit(self, record: MemoryRun, flow: str, gates: Sequence[Gate], now: int) -> bool:
        for id in record.tickets.keys() - {gate.id for gate in gates}:
            self._give_back(record, id)
        for place, gate in enumerate(gates):
            count = self._counts.setdefault(gate.id, _Count(flow, gate))
            if gate.id not in record.tickets:
                record.tickets[gate.id] = False
                rank = -record.run.options.priority, record.run.started_at, next(self._arrivals)
                heapq.heappush(count.lines.setdefault(record.run.scope, []), (*rank, record))
                self._serve(count)
            if not record.tickets[gate.id]:
                for id in record.tickets.keys() & {later.id for later in gates[place + 1 :]}:
                    self._give_back(record, id)
                return False
        for gate in gates:
            if gate.period is not None:
                del record.tickets[gate.id]
                self._later(now + gate.period, functools.partial(self._free, gate.id))
        return True

    def leave(self, record: MemoryRun) -> None:
        for id in list(record.tickets):
            self._give_back(record, id)

    def change_rules(self, graphs: Iterable[Graph]) -> None:
        rules = capacities(graphs)
        for count in self._counts.values():
            if count.flow in rules:
                capacity = rules[count.flow].get(count.gate.rule, MAX_CAPACITY)
                count.gate = attrs.evolve(count.gate, capacity=capacity)
                self._serve(count)

    def _give_back(self, record: MemoryRun, id: str) -> None:
        if record.tickets.pop(id):
            self._free(id)

    def _free(self, id: str) -> None:
        self._counts[id].taken -= 1
        self._serve(self._counts[id])

    def _serve(self, count: _Count) -> None:
        while count.lines and count.taken < count.gate.capacity:
            line = count.lines.pop(scope := next(iter(count.lines)))
            record = heapq.heappop(line)[-1]
            if line:
                count.lines[scope] = line
            if record.tickets.get(count.gate.id) is False:
                record.tickets[count.gate.id] = True
                count.taken += 1
                self._wake(record)
