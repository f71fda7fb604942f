"""Keeps a few large parked parents folded, or each result of a `Map` would read all before it."""

from stepwell.machine import Run
from stepwell.machine.stored import LoadCost
from stepwell_postgres.worker.claim import Claim, Grant

_WORTH_KEEPING = 8_192
_MOST_RUNS = 256
_MOST_BYTES = 64 * 2**20


class Parents:
    def __init__(self) -> None:
        # With the time of creation, in case a run is deleted and its id used again.
        self._kept: dict[tuple[str, str, int], tuple[Run, LoadCost]] = {}
        self._bytes = 0

    def keep(self, claim: Claim) -> None:
        run, grant = claim.run, claim.grant
        if claim.cost.cost < _WORTH_KEEPING:
            return
        if run.awaits_children:
            self.take(grant)
            self._kept[grant.scope, grant.id, grant.created_at] = run, claim.cost
            self._bytes += claim.cost.cost
            while len(self._kept) > 1 and (
                len(self._kept) > _MOST_RUNS or self._bytes > _MOST_BYTES
            ):
                self._bytes -= self._kept.pop(next(iter(self._kept)))[1].cost

    def take(self, grant: Grant) -> tuple[Run, LoadCost] | None:
        if found := self._kept.pop((grant.scope, grant.id, grant.created_at), None):
            self._bytes -= found[1].cost
        return found
