"""A cache of parked runs, in case they come back to this worker.

A small one then goes on without a load. A large parent reads only what is new: otherwise each
result of a `Map` would read all before it.
"""

from stepwell.format import LoadCost
from stepwell.machine import Run
from stepwell_postgres.worker.held_run import Claimed, HeldRun

_SMALL = 8_192
_MOST_RUNS = 256
_MOST_BYTES = 64 * 2**20

# With the time of creation, in case a run is deleted and its id used again.
_Key = tuple[str, str, int]
_Folded = tuple[Run, LoadCost]


class _Cache:
    def __init__(self) -> None:
        self._kept: dict[_Key, _Folded] = {}
        self._bytes = 0

    def put(self, key: _Key, run: Run, cost: LoadCost) -> None:
        self.take(key)
        self._kept[key] = run, cost
        self._bytes += cost.cost
        while len(self._kept) > 1 and (len(self._kept) > _MOST_RUNS or self._bytes > _MOST_BYTES):
            self.take(next(iter(self._kept)))

    def take(self, key: _Key) -> _Folded | None:
        if found := self._kept.pop(key, None):
            self._bytes -= found[1].cost
        return found


class ParkedRuns:
    """Each kind has a cache of its own, so that many small runs cannot push a parent out."""

    def __init__(self) -> None:
        self._small, self._parents = _Cache(), _Cache()

    def keep(self, held: HeldRun) -> None:
        if held.cost.cost < _SMALL:
            self._small.put(_key(held.claimed), held.claim.run, held.cost)
        elif held.claim.run.awaits_children:
            self._parents.put(_key(held.claimed), held.claim.run, held.cost)

    def take(self, claimed: Claimed) -> _Folded | None:
        key = _key(claimed)
        return self._small.take(key) or self._parents.take(key)


def _key(claimed: Claimed) -> _Key:
    return claimed.scope, claimed.id, claimed.created_at
