"""The `Store` that clients and handles use, as operations on PostgreSQL."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from stepwell.errors import DecodeError, RunNotFound
from stepwell.graph.graph import DOCUMENT_FORMAT, Graph
from stepwell.machine import Moment, Run
from stepwell.machine.stored import LoadCost, Outcome, load_outcome
from stepwell.runtime.store import Header, Loaded, Op, Outgoing, Receipt, StoredMoment
from stepwell.values.text import dumps
from stepwell_postgres import commits, hints
from stepwell_postgres.identity import Identity, new_token
from stepwell_postgres.io.requests import (
    MOST_BYTES,
    MOST_ITEMS,
    Batch,
    Query,
    Transaction,
    Watch,
    call,
)
from stepwell_postgres.loading import read_runs

_LARGEST_BIGINT = 2**63 - 1


@attrs.frozen
class Sighting:
    header: Header
    ended: bool
    outcome: str | None


def sight(keys: Sequence[tuple[str, str]]) -> Op[list[Sighting | None]]:
    """The row of each (scope, id), if it exists."""
    sightings: list[Sighting | None] = [None] * len(keys)
    batch = dumps([{"scope": scope, "id": id} for scope, id in keys])
    for number, flow, fingerprint, ended, outcome in (yield call("read_headers", batch)):
        sightings[number - 1] = Sighting(Header(flow, fingerprint), ended, outcome)
    return sightings


def register(graph: Graph, *, serving: bool) -> Query:
    texts = dumps(graph.document), dumps(graph.settings)
    return call("register_flow", graph.fingerprint, graph.name, *texts, serving)


class PostgresStore:
    identity: Identity
    """Set by the client when it opens, before any operation runs."""

    def __init__(self) -> None:
        self._graphs: dict[str, Graph] = {}
        self._served_at: dict[str, int | None] = {}

    def new_id(self) -> str:
        # Led by the time, so that new runs share index pages.
        return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"

    def now(self) -> Op[int]:
        yield from ()
        return self.identity.clock.now()

    def graph(self, fingerprint: str) -> Op[Graph]:
        if fingerprint not in self._graphs:
            rows = yield call("read_flow", fingerprint)
            self._graphs[fingerprint] = _read_graph(fingerprint, rows)
        return self._graphs[fingerprint]

    def latest_graph(self, flow: str) -> Op[Graph | None]:
        for fingerprint, served_at in (yield call("latest_flow", flow)):
            if self._served_at.get(fingerprint) != served_at:
                # A worker has opened since, and may have brought other defaults and limits.
                self._graphs[fingerprint] = _read_graph(
                    fingerprint, (yield call("read_flow", fingerprint))
                )
                self._served_at[fingerprint] = served_at
            return (yield from self.graph(fingerprint))
        return None

    def register(self, graph: Graph) -> Op[None]:
        if graph.fingerprint not in self._graphs:
            yield Batch(self._register, [graph])

    def _register(self, graphs: list[Graph]) -> Op[list[Graph]]:
        for graph in graphs:
            if graph.fingerprint not in self._graphs:
                yield register(graph, serving=False)
                self._graphs[graph.fingerprint] = graph
        return graphs

    def create(self, graph: Graph, moments: Sequence[Moment]) -> Op[list[StoredMoment | None]]:
        earlier: list[StoredMoment | None] = []
        batch, token = Batch(self._start, []), new_token()
        for moment in moments:
            entry = commits.first_entry_of(graph, moment, token)
            batch.items.append(entry)
            batch.size += len(entry.events)
            if moment is moments[-1] or len(batch.items) >= MOST_ITEMS or batch.size >= MOST_BYTES:
                earlier += yield batch
                batch = Batch(self._start, [])
        return earlier

    def _start(self, entries: list[commits.Entry]) -> Op[list[StoredMoment | None]]:
        return commits.start(self.identity, entries)

    def header(self, scope: str, id: str) -> Op[Header | None]:
        [sighting] = yield Batch(sight, [(scope, id)])
        return sighting.header if sighting else None

    def load(self, scope: str, id: str) -> Op[Loaded | None]:
        return _refresh(Run(scope, id))

    def moments(self, scope: str, id: str, after: int, limit: int | None) -> Op[list[StoredMoment]]:
        bounds = [min(number, _LARGEST_BIGINT) for number in (after, limit or _LARGEST_BIGINT)]
        return [StoredMoment(*row) for row in (yield call("read_moments", scope, id, *bounds))]

    def send(self, scope: str, id: str, signal: Outgoing) -> Op[Receipt]:
        graph = signal.graph
        [(receipt, woken)] = yield call(
            "send_signal",
            *(self.identity.epoch, scope, id, graph.fingerprint, graph.max_unread),
            *(signal.id, new_token(), signal.digest, signal.name, dumps(signal.value)),
        )
        if receipt == "accepted":
            hint = hints.due(graph.fingerprint) if woken else hints.MAIL + hints.run_key(scope, id)
            yield from hints.announce(self.identity.channel, [hint])
        return receipt  # type: ignore[no-any-return]

    def command(self, loaded: Loaded, decide: Callable[[Loaded], Moment]) -> Op[None]:
        run, identity = loaded.run, self.identity
        graph = yield from self.graph(run.fingerprint)

        def locked() -> Op[None]:
            yield call("lock_run", identity.epoch, run.scope, run.id)
            fresh = yield from _refresh(run)
            if fresh is None:
                raise RunNotFound(f"scope {run.scope!r} has no run {run.id!r}")
            entry = commits.entry_of(graph, decide(fresh), None, release=True)
            [verdict] = yield from commits.commit(identity, None, [entry])
            assert verdict in ("ok", "mail"), verdict

        yield Transaction(locked)
        # If a worker holds the run, it should read the new moment now.
        held = hints.MAIL + hints.run_key(run.scope, run.id)
        yield from hints.announce(identity.channel, [hints.due(run.fingerprint), held])

    def wait(
        self, scope: str, id: str, timeout: float | None
    ) -> Op[tuple[Header, Outcome | None] | None]:
        try:
            sighting = yield Watch(scope, id, timeout)
        except TimeoutError:
            [sighting] = yield Batch(sight, [(scope, id)])
        if sighting is None:
            return None
        return sighting.header, sighting.outcome and load_outcome(sighting.outcome)


def _refresh(run: Run) -> Op[Loaded | None]:
    [reading] = yield from read_runs([(run, LoadCost())], inbox_bytes=0)
    if isinstance(reading, DecodeError):
        raise reading
    return (
        Loaded(reading.run, reading.now, reading.claimed, reading.left_behind) if reading else None
    )


def _read_graph(fingerprint: str, rows: list[Any]) -> Graph:
    try:
        document, settings = map(json.loads, rows[0])
        if document["format"] > DOCUMENT_FORMAT:
            raise DecodeError(f"flow {document['name']!r} is in a newer format; upgrade Stepwell")
        graph = Graph(document, settings)
    except (LookupError, TypeError, ValueError, AttributeError):
        graph = None
    if graph is None or graph.fingerprint != fingerprint:
        raise DecodeError(f"the stored flow {fingerprint} is missing or damaged")
    return graph
