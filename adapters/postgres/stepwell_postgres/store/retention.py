"""Pruning and compaction, in batches that are each one short statement."""

import attrs

from stepwell.client.ops import Op
from stepwell.errors import DecodeError, InvalidArgument
from stepwell.format import LARGEST_RUN, dump_events, load_run
from stepwell.logs import log
from stepwell.machine import Run
from stepwell.machine.lifecycle.compaction import baseline, needs_children_from
from stepwell.times import SECOND, Duration, seconds
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.requests import MOST_ITEMS, call

_WORTH_COMPACTING = 50
"""The fewest moments worth a baseline, which holds the whole state."""


def _age(age: Duration | None) -> float | None:
    return None if age is None else seconds("an age to keep things for", age, zero=True)


def _interval(every: Duration) -> float:
    return seconds("every", every)


@attrs.frozen(kw_only=True)
class Retention:
    """How long to keep things. What has no age here is kept for ever.

    `runs`: a finished run with its descendants, from its end. `items`: those of named streams,
    once every consumer has acked them. `history`: the past of a long unfinished run, which is then
    compacted. A worker applies it `every` so often.
    """

    runs: float | None = attrs.field(default=None, converter=_age)
    items: float | None = attrs.field(default=None, converter=_age)
    history: float | None = attrs.field(default=None, converter=_age)
    every: float = attrs.field(default=600.0, converter=_interval)


@attrs.define
class Pruned:
    """What has been deleted, or in a dry run would be. `compacted` counts runs that go on."""

    runs: int = 0
    moments: int = 0
    items: int = 0
    compacted: int = 0


def check_retention(retention: Retention | None) -> Retention | None:
    if not isinstance(retention, Retention | None):
        raise InvalidArgument(f"retention= takes Retention(...), not {retention!r}")
    return retention


@attrs.define
class Pruning:
    """One pass. `pruned` grows as it goes."""

    identity: Identity
    scope: str | None = None
    dry: bool = False
    pruned: Pruned = attrs.Factory(Pruned)

    def apply(self, retention: Retention) -> Op[Pruned]:
        now = yield from self.identity.clock.ask()
        for age, part in [
            (retention.runs, self._runs),
            (retention.items, self._items),
            (retention.history, self._histories),
        ]:
            if age is not None:
                yield from part(max(now - round(age * SECOND), 0))
        return self.pruned

    def _runs(self, before: int) -> Op[None]:
        place, more = [0, "", "", None], True
        while more:
            query = call("prune_runs", self.identity.epoch, self.scope, before, self.dry, *place)
            [(*place, runs, moments, more)] = yield query
            self.pruned.runs += runs
            self.pruned.moments += moments

    def _items(self, before: int) -> Op[None]:
        place, more = [self.scope or "", ""], True
        while more:
            query = call("prune_items", self.identity.epoch, self.scope, before, self.dry, *place)
            [(*place, items, more)] = yield query
            self.pruned.items += items

    def _histories(self, before: int) -> Op[None]:
        place = [self.scope or "", ""]
        while rows := (yield call("read_lengthy", self.identity.epoch, self.scope, before, *place)):
            for scope, id, created_at, compacted, revision in rows:
                place = [scope, id]
                if revision and revision - compacted > _WORTH_COMPACTING:
                    try:
                        run = yield from self._fold(Run(scope, id), revision)
                    except DecodeError as error:
                        log.warning("run %r in scope %r is not compacted: %s", id, scope, error)
                        continue
                    yield from self._compact(run, created_at, revision - compacted - 2, before)

    def _fold(self, run: Run, revision: int) -> Op[Run]:
        """Fold up to `revision`, or to the baseline of another caller that is compacting it too."""
        while run.revision < revision:
            where = self.identity.epoch, run.scope, run.id, run.revision
            rows = yield call("read_moments", *where, min(revision - run.revision, MOST_ITEMS))
            if not rows:
                raise DecodeError("its history ends early")
            rows = [row for row in rows if row[0] <= revision] or rows[:1]
            run = load_run(run, [row[2:] for row in rows], rows[-1][0])
        return run

    def _compact(self, run: Run, created_at: int, count: int, before: int) -> Op[None]:
        event, pruned = baseline(run), self.pruned
        format, text = dump_events([event]) if event else (None, None)
        if text is None or len(text) > LARGEST_RUN:
            return
        where, more = (self.identity.epoch, run.scope, run.id), True
        # Trimming comes first: once compacted, the run may not be looked at again for long.
        while more:
            ended = min(before, needs_children_from(run) or before)
            [(runs, moments, items, more)] = yield call("trim_run", *where, before, ended, self.dry)
            pruned.runs += runs
            pruned.moments += moments
            pruned.items += items
        pruned.compacted += 1
        pruned.moments += count * self.dry
        while count and not self.dry:
            query = call("compact_run", *where, created_at, run.revision, format, text)
            [(count,)], text = (yield query), None
            pruned.moments += count
