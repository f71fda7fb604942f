"""The order of a flow's versions, which runs follow forward only.

Graphs are ordered by their `version=`, and within one by when the store first saw them. Numbered
versions go by their numbers, and others by when they were first seen. A new graph never changes
the order of two that are known, so no run can go round in a circle.
"""

import functools
from collections.abc import Iterable
from typing import TypeAlias

import attrs

from stepwell.graph.graph import Graph
from stepwell.graph.upgrades import UNVERSIONED, number_of

Rank: TypeAlias = tuple[int, tuple[int, ...], int]


@attrs.frozen
class StoredVersion:
    """What a store remembers of a graph."""

    fingerprint: str
    version: str
    upgraded: frozenset[str] = frozenset()
    """The versions for which its `upgrade=` has had a function."""
    is_trusted: bool = True
    """If not, a tenant has stored it, and it has no say in the order of others."""

    @classmethod
    def of(cls, graph: Graph) -> "StoredVersion":
        upgraded = frozenset(key for key, has_function in graph.upgrades.items() if has_function)
        return cls(graph.fingerprint, graph.version, upgraded)


@attrs.frozen(slots=False, cache_hash=True)
class Lineage:
    """The graphs of one flow's name, as the store first saw them. Any other counts as seen last."""

    stored: tuple[StoredVersion, ...] = ()

    def with_graph(self, graph: Graph, *, as_first: bool = False) -> "Lineage":
        """The lineage after a store has seen `graph`, perhaps again and with other upgrades."""
        new, stored = StoredVersion.of(graph), list(self.stored)
        if (at := self._positions.get(graph.fingerprint)) is None:
            stored.insert(0 if as_first else len(stored), new)
        else:
            stored[at] = attrs.evolve(new, upgraded=new.upgraded | stored[at].upgraded)
        return Lineage(tuple(stored))

    def is_older(self, one: Graph | StoredVersion, other: Graph | StoredVersion) -> bool:
        """Of two that the store has not seen, `other` counts as seen later."""
        return one.fingerprint != other.fingerprint and self._place(one, 0) < self._place(other, 1)

    def newest_first(self, graphs: Iterable[Graph]) -> list[Graph]:
        numbered = sorted(enumerate(graphs), key=lambda pair: self._place(pair[1], pair[0]))
        return [graph for _, graph in reversed(numbered)]

    def successors(self, old: Graph, graphs: Iterable[Graph]) -> list[Graph]:
        """Those of `graphs` that may adopt a run of `old`, newest first."""
        return self.newest_first(g for g in graphs if g.name == old.name and self.is_older(old, g))

    def knows(self, version: str) -> bool:
        return version in self._first_seen

    def precedes(self, version: str, other: str) -> bool:
        """For two values of `version=`."""
        return self._rank(version, len(self.stored)) < self._rank(other, len(self.stored))

    def _place(self, graph: Graph | StoredVersion, unseen: int) -> tuple[Rank, int]:
        seen = self._positions.get(graph.fingerprint, len(self.stored) + unseen)
        return self._rank(graph.version, seen), seen

    def _rank(self, version: str, seen: int) -> Rank:
        """A numbered version goes just before the first that was seen with a higher number."""
        if version == UNVERSIONED:
            return -1, (), 0
        seen, number = self._first_seen.get(version, seen), number_of(version)
        if number is None:
            return seen, (), seen
        higher = next((at for other, at in self._numbered if other >= number), seen)
        return min(seen, higher), number, seen

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {stored.fingerprint: at for at, stored in enumerate(self.stored)}

    @functools.cached_property
    def _first_seen(self) -> dict[str, int]:
        first: dict[str, int] = {}
        for at, stored in enumerate(self.stored):
            if stored.is_trusted:
                first.setdefault(stored.version, at)
        return first

    @functools.cached_property
    def _numbered(self) -> list[tuple[tuple[int, ...], int]]:
        return [(number, at) for v, at in self._first_seen.items() if (number := number_of(v))]
