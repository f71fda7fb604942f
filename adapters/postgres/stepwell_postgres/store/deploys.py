"""Goes through the unfinished runs of other versions, to check, adopt or count them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from stepwell.client.ops import Op
from stepwell.errors import DecodeError
from stepwell.execution.survey import FlowReport, Survey
from stepwell.format import LoadCost
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.transition import transition
from stepwell.graph.upgrades import Step
from stepwell.machine import Moment, Run
from stepwell.machine.lifecycle.adoption import can_serve
from stepwell_postgres.store import commits, hints
from stepwell_postgres.store.identity import new_token
from stepwell_postgres.store.loading import RunWithInbox, read_runs
from stepwell_postgres.store.runs import PostgresStore, register
from stepwell_postgres.transport.requests import MOST_BYTES, Rows, call

Key: TypeAlias = tuple[str, str]

_BATCH = 500
_TRIES = 3
"""For a run that changes between its load and its commit."""
_MOST_EXAMINED = 20_000
"""By one call of `status`, which health checks repeat."""


class Surveyor:
    """A check, or with `moves` an adoption, of the runs of `programs`' flows."""

    def __init__(
        self,
        store: PostgresStore,
        programs: Mapping[str, Program],
        scope: str | None,
        *,
        moves: bool,
        downgrades: Mapping[str, Step | None] | None = None,
        actor: str | None = None,
    ) -> None:
        self._store, self._programs, self._scope, self._moves = store, programs, scope, moves
        self._options = downgrades, actor
        self._surveys: dict[str, Survey] = {}

    def reports(self) -> list[FlowReport]:
        return [copy.deepcopy(survey.report) for survey in self._surveys.values()]

    def begin(self) -> Op[list[tuple[str, str]]]:
        """Returns the flow and the fingerprint of each version whose runs are to be looked at."""
        store, programs, others = self._store, self._programs.values(), []
        for program in programs if self._moves else ():
            yield register(program.graph, serving=False)
        for name in dict.fromkeys(program.graph.name for program in programs):
            own = [program for program in programs if program.graph.name == name]
            self._surveys[name] = Survey((yield from store.lineage(name)), own, *self._options)
        query = call("count_unfinished", store.identity.epoch, self._scope, False)
        for name, fingerprint, count, _ in (yield query):
            if fingerprint in self._programs:
                self._surveys[name].report.current += count
            elif name in self._surveys:
                others.append((name, fingerprint))
        return others

    def batches(self, flow: str, fingerprint: str) -> Op[list[list[Key]]]:
        store, survey = self._store, self._surveys[flow]
        rows = yield call(
            "list_unfinished", store.identity.epoch, self._scope, fingerprint, True, None
        )
        try:
            if survey.leaves((yield from store.graph(fingerprint))):
                survey.count_newer([(scope, id) for scope, id, *_ in rows])
                return []
        except DecodeError as error:
            for scope, id, *_ in rows:
                survey.count_suspended(str(error), (scope, id))
            return []
        return list(_batches(rows))

    def examine(self, flow: str, keys: Sequence[Key]) -> Op[None]:
        survey = self._surveys[flow]
        for _ in range(_TRIES):
            adoptions = yield from self._adoptions(survey, keys)
            moved = (yield from self._commit(adoptions)) if self._moves else [True] * len(adoptions)
            keys = []
            for (_, moment), has_moved in zip(adoptions, moved, strict=True):
                if has_moved:
                    survey.count_moved(moment)
                else:
                    keys.append((moment.run.scope, moment.run.id))
            if not keys:
                return
        survey.report.running += len(keys)

    def _adoptions(self, survey: Survey, keys: Sequence[Key]) -> Op[list[tuple[Graph, Moment]]]:
        adoptions = []
        for key, found in zip(keys, (yield from _load(self._store, keys)), strict=True):
            if isinstance(found, DecodeError):
                survey.count_suspended("it cannot be read: describe it to see why", key)
            elif found is None or (run := found.loaded.run).ending:
                continue
            elif survey.has(run.fingerprint):
                survey.report.current += 1
            elif survey.leaves(old := (yield from self._store.graph(run.fingerprint))):
                survey.count_newer([key])
            elif adoption := survey.adoption(old, run, found.messages, found.loaded.now):
                adoptions.append(adoption)
        return adoptions

    def _commit(self, adoptions: Sequence[tuple[Graph, Moment]]) -> Op[list[bool]]:
        identity, token = self._store.identity, new_token()
        entries = [commits.entry_of(graph, m, token, give_up=True) for graph, m in adoptions]
        verdicts = (yield from commits.commit(identity, None, entries)) if entries else []
        feeds = {hints.feed(moment.run.scope) for _, moment in adoptions}
        yield from hints.announce(identity.channel, [hints.ANY_DUE, *feeds])
        return [verdict in ("ok", "has_messages") for verdict in verdicts]


class UnservedCounter:
    """Counts the runs that no live worker's code fits, from the stored graphs alone."""

    def __init__(self, store: PostgresStore) -> None:
        self._store = store
        self._verdicts: dict[tuple[object, ...], bool] = {}
        """Those of the last count, so that a page that is kept open reads no run twice."""

    def count(self) -> Op[tuple[int, int]]:
        """Returns that, and how many more it has not examined."""
        store, known, verdicts = self._store, self._verdicts, dict[tuple[object, ...], bool]()
        unserved = unexamined = 0
        query = call("count_unfinished", store.identity.epoch, None, True)
        for flow, fingerprint, count, mismatched in (yield query):
            try:
                old, lineage = (
                    (yield from store.graph(fingerprint)),
                    (yield from store.lineage(flow)),
                )
                newer = lineage.successors(old, (yield from store.deployed(flow)))
            except DecodeError:
                unexamined += count
                continue
            unserved += mismatched if newer else count
            if not newer or any(transition(lineage, old, new).fits_all for new in newer):
                continue
            room = _MOST_EXAMINED - len(verdicts)
            rows = yield call(
                "list_unfinished", store.identity.epoch, None, fingerprint, False, room
            )
            unexamined += max(count - mismatched - room, 0)
            code = lineage, *newer
            verdicts |= {key: known[key] for r in rows if (key := (code, *r[:3])) in known}
            for keys in _batches([row for row in rows if (code, *row[:3]) not in known]):
                for found in (yield from _load(store, keys)):
                    run = found.loaded.run if isinstance(found, RunWithInbox) else None
                    if run and run.fingerprint == fingerprint and not run.ending:
                        fits = can_serve(lineage, newer, old, run)
                        verdicts[code, run.scope, run.id, run.revision] = fits
        self._verdicts = verdicts
        return unserved + sum(not fits for fits in verdicts.values()), unexamined


def _load(store: PostgresStore, keys: Sequence[Key]) -> Op[list[RunWithInbox | DecodeError | None]]:
    return read_runs(store.identity, [(Run(*key), LoadCost()) for key in keys])


def _batches(rows: Rows) -> Iterator[list[Key]]:
    batch: list[Key] = []
    size = 0
    for scope, id, _, run_bytes in rows:
        batch.append((scope, id))
        size += run_bytes
        if len(batch) >= _BATCH or size >= MOST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
