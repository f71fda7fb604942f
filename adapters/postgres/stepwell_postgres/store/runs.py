"""The `Store` that clients and handles use, as operations on PostgreSQL."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import attrs

from stepwell.client.ops import Op
from stepwell.client.search import RunSummary, Search
from stepwell.client.store import (
    CANCEL_ID,
    Header,
    LoadedRun,
    Outgoing,
    Receipt,
    existing,
)
from stepwell.errors import DecodeError, NewerFormat
from stepwell.execution.telemetry import Telemetry
from stepwell.format import LoadCost, StoredMoment, dump_content, load_graph, load_outcome
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage, StoredVersion
from stepwell.machine import Moment, Run
from stepwell.machine.model.commands import Terminate
from stepwell.machine.model.messages import Message, RunOutcome, Signalled
from stepwell.times import to_datetime
from stepwell.values.text import canonical, dumps
from stepwell_postgres.store import commits, damage, hints
from stepwell_postgres.store.identity import new_token
from stepwell_postgres.store.loading import RunWithInbox, read_runs
from stepwell_postgres.store.schedules import PostgresSchedules
from stepwell_postgres.store.streams import PostgresStreams
from stepwell_postgres.transport.refusals import naming
from stepwell_postgres.transport.requests import (
    MOST_BYTES,
    MOST_ITEMS,
    Batch,
    InTransaction,
    Query,
    Transaction,
    Watch,
    call,
)

T = TypeVar("T")
_LARGEST_BIGINT = 2**63 - 1


class _MovedOn(Exception):
    """Rolls back a transaction of which one moment was refused."""


@attrs.define
class RunRow:
    """What a run's row says without a fold. `outcome` is there if it has ended, and is short."""

    header: Header
    outcome: str | None


def register(graph: Graph, *, serving: bool) -> Query:
    texts = canonical(graph.document), dumps(graph.settings)
    order = graph.version, dumps(sorted(StoredVersion.of(graph).upgraded))
    return call("register_flow", graph.fingerprint, graph.name, *texts, *order, serving)


def lineage_of(rows: list[list[Any]]) -> Lineage:
    """From what `read_versions` gives."""
    return Lineage(tuple(StoredVersion(f, v, frozenset(u), trusted) for f, v, u, trusted in rows))


class PostgresStore(PostgresStreams, PostgresSchedules):
    def __init__(self, telemetry: Telemetry | None = None) -> None:
        self.telemetry = telemetry
        self._graphs: dict[str, Graph] = {}
        self._served_at: dict[str, int | None] = {}

    def within(self, conn: object, op: Op[T]) -> Op[T]:
        return (yield from op) if conn is None else (yield InTransaction(conn, op))

    def new_id(self) -> str:
        # Led by the time, so that new runs share index pages.
        return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"

    def now(self) -> Op[int]:
        [now] = yield Batch(self._ask_time, [None])
        return int(now)

    def _ask_time(self, callers: list[None]) -> Op[list[int]]:
        return [(yield from self.identity.clock.ask())] * len(callers)

    def recent_time(self) -> Op[int]:
        clock = self.identity.clock
        return (yield from self.now()) if clock.is_stale else clock.now()

    def stopwatch(self) -> int:
        return time.monotonic_ns() // 1000

    def graph(self, fingerprint: str) -> Op[Graph]:
        if fingerprint not in self._graphs:
            yield from self._read_graph(fingerprint)
        return self._graphs[fingerprint]

    def _read_graph(self, fingerprint: str) -> Op[None]:
        self._graphs[fingerprint] = _graph_of(fingerprint, (yield call("read_flow", fingerprint)))

    def latest_graph(self, flow: str) -> Op[Graph | None]:
        graphs = yield from self._list_graphs(flow, live=False)
        return graphs[0] if graphs else None

    def deployed(self, flow: str) -> Op[list[Graph]]:
        return self._list_graphs(flow, live=True)

    def lineage(self, flow: str) -> Op[Lineage]:
        [(rows,)] = yield call("read_versions", flow)
        return lineage_of(rows)

    def _list_graphs(self, flow: str, *, live: bool) -> Op[list[Graph]]:
        graphs = []
        for fingerprint, served_at in (yield call("list_flows", flow, live)):
            try:
                if self._served_at.get(fingerprint) != served_at:
                    # A worker has opened since, and may have brought other settings.
                    yield from self._read_graph(fingerprint)
                    self._served_at[fingerprint] = served_at
                graphs.append((yield from self.graph(fingerprint)))
            except NewerFormat:
                # A live version that we cannot read must not keep us from reading the flow's runs.
                if not live:
                    raise
        return graphs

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
            batch.scope = moment.run.scope
            if moment is moments[-1] or len(batch.items) >= MOST_ITEMS or batch.size >= MOST_BYTES:
                with naming("run", (moment.run.id for moment in moments)):
                    earlier += yield batch
                batch = Batch(self._start, [])
        return earlier

    def _start(self, entries: list[commits.Entry]) -> Op[list[StoredMoment | None]]:
        return commits.start(self.identity, entries, self._register_again)

    def _register_again(self, fingerprint: str) -> Op[None]:
        """A failover has lost a flow that we had stored."""
        yield register(self._graphs[fingerprint], serving=False)

    def read_rows(self, keys: list[tuple[str, str]]) -> Op[list[RunRow | None]]:
        """The row of each (scope, id), if it exists."""
        found = yield from self._read_ends(keys, unfinished=True)
        return [found[number] for number in range(len(keys))]

    def _read_ends(
        self, keys: list[tuple[str, str]], *, unfinished: bool = False
    ) -> Op[dict[int, RunRow | None]]:
        batch = dumps([{"scope": scope, "id": id} for scope, id in keys])
        rows = yield call("read_headers", self.identity.epoch, batch, unfinished)
        return {
            number - 1: RunRow(Header(*header), outcome) if header[0] else None
            for number, *header, outcome in rows
        }

    def header(self, scope: str, id: str) -> Op[Header | None]:
        [row] = yield Batch(self.read_rows, [(scope, id)])
        return row.header if row else None

    def load(
        self, scope: str, ids: Sequence[str], *, readable: bool = False
    ) -> Op[list[LoadedRun | None]]:
        found: list[LoadedRun | None] = []
        for start in range(0, len(ids), MOST_ITEMS):
            runs = [Run(scope, id) for id in ids[start : start + MOST_ITEMS]]
            found += yield from self._refresh(scope, runs, readable)
        return found

    def _refresh(
        self, scope: str, runs: list[Run], readable: bool = False
    ) -> Op[list[LoadedRun | None]]:
        found = []
        for reading in (
            yield from read_runs(
                self.identity, [(r, LoadCost()) for r in runs], scope, messages=False
            )
        ):
            if isinstance(reading, DecodeError) and not readable:
                raise reading
            found.append(reading.loaded if isinstance(reading, RunWithInbox) else None)
        return found

    def messages(self, scope: str, id: str) -> Op[Sequence[Message]]:
        [found] = yield from read_runs(self.identity, [(Run(scope, id), LoadCost())], scope)
        return found.messages if isinstance(found, RunWithInbox) else ()

    def children(self, scope: str, id: str) -> Op[list[tuple[str, str]]]:
        return (yield call("read_children", self.identity.epoch, scope, id))  # type: ignore[no-any-return]

    def descendants(
        self, run: Run, which: Literal["asking", "suspended"], limit: int | None
    ) -> Op[list[str]]:
        root = run.parent.ancestors[0] if run.parent else run.id
        arguments = run.scope, root, run.id, which == "asking", limit
        return [id for (id,) in (yield call("read_descendants", self.identity.epoch, *arguments))]

    def moments(self, scope: str, id: str, after: int, limit: int | None) -> Op[list[StoredMoment]]:
        bounds = [min(number, _LARGEST_BIGINT) for number in (after, limit or _LARGEST_BIGINT)]
        return [
            StoredMoment(*row)
            for row in (yield call("read_moments", self.identity.epoch, scope, id, *bounds))
        ]

    def histories(self, scope: str, ids: Sequence[str]) -> Op[list[list[StoredMoment]]]:
        found: list[list[StoredMoment]] = [[] for _ in ids]
        for start in range(0, len(ids), MOST_ITEMS):
            some = dumps(ids[start : start + MOST_ITEMS])
            for number, *row in (yield call("read_histories", self.identity.epoch, scope, some)):
                found[start + number - 1].append(StoredMoment(*row))
        return found

    def send(self, scope: str, id: str, message: Outgoing) -> Op[Receipt]:
        graph, (kind, text) = message.graph, dump_content(message.content)
        name = message.content.name if isinstance(message.content, Signalled) else None
        with naming("signal", [message.id] if name else []):
            [(receipt, woken)] = yield call(
                "send_message",
                *(self.identity.epoch, scope, id, graph.fingerprint, graph.max_unread),
                *(message.id, message.named, new_token(), message.digest, kind, name, text),
            )
        if receipt == "accepted":
            hint = (
                hints.due(graph.fingerprint) if woken else hints.MESSAGE + hints.run_key(scope, id)
            )
            yield from hints.announce(self.identity.channel, [hint])
        return receipt  # type: ignore[no-any-return]

    def command(
        self, graph: Graph, loaded: LoadedRun, decide: Callable[[LoadedRun], Moment]
    ) -> Op[bool]:
        run, identity, token = loaded.run, self.identity, new_token()
        key = hints.run_key(run.scope, run.id)
        # If a worker holds the run, it should read the new moment now.
        heard = {
            hints.due(run.fingerprint),
            hints.MESSAGE + key,
            hints.CHANGED + key,
            hints.feed(run.scope),
        }

        def locked() -> Op[bool]:
            [(done,)] = yield call(
                "lock_run", identity.epoch, run.scope, run.id, run.revision, token
            )
            if done:
                return True
            [fresh] = yield from self._refresh(run.scope, [run])
            if not (moment := decide(existing(fresh, run.scope, run.id))).events:
                return False
            entry = commits.entry_of(graph, moment, token, give_up=True)
            [verdict] = yield from commits.commit(identity, None, [entry])
            assert verdict in ("ok", "has_messages"), verdict
            heard.update(entry.hints, [hints.ENDED + key] if moment.run.ending else [])
            return True

        changed: bool = yield Transaction(locked)
        if changed:
            yield from hints.announce(identity.channel, heard)
        return changed

    def adopt(self, graph: Graph, moment: Moment) -> Op[bool]:
        identity, run, token = self.identity, moment.run, new_token()

        def locked() -> Op[bool]:
            arguments = run.scope, run.id, moment.expected_revision, token
            [(done,)] = yield call("lock_run", identity.epoch, *arguments)
            entries = [commits.entry_of(graph, moment, token, give_up=True)]
            [verdict] = ["ok"] if done else (yield from commits.commit(identity, None, entries))
            return verdict in ("ok", "has_messages")

        if moved := (yield Transaction(locked)):
            changed = hints.CHANGED + hints.run_key(run.scope, run.id)
            heard = [hints.due(graph.fingerprint), changed, hints.feed(run.scope)]
            yield from hints.announce(identity.channel, heard)
        return bool(moved)

    def terminate_damaged(self, scope: str, id: str, command: Terminate) -> Op[bool]:
        graph = yield from self.graph(
            existing((yield from self.header(scope, id)), scope, id).fingerprint
        )
        return (yield from damage.terminate(self.identity, graph, scope, id, command))

    def retry_run(self, moments: Sequence[tuple[Graph, Moment]]) -> Op[bool]:
        identity, token, first = self.identity, new_token(), moments[0][1]
        entries = [commits.entry_of(graph, m, token, give_up=True) for graph, m in moments]
        scope, ids = first.run.scope, [moment.run.id for _, moment in moments]

        def together() -> Op[None]:
            arguments = scope, dumps(ids), first.expected_revision, token, CANCEL_ID
            [(done,)] = yield call("forget_stops", identity.epoch, *arguments)
            verdicts = [] if done else (yield from commits.commit(identity, None, entries))
            if any(verdict not in ("ok", "has_messages") for verdict in verdicts):
                raise _MovedOn

        try:
            yield Transaction(together)
        except _MovedOn:
            return False
        due = {hints.due(graph.fingerprint) for graph, _ in moments}
        yield from hints.announce(identity.channel, [*due, hints.feed(scope)])
        return True

    def find(self, scope: str, search: Search) -> Op[list[RunSummary]]:
        rows = yield call(
            "find_runs",
            *(self.identity.epoch, scope, search.flow, dumps(search.statuses), search.since),
            *(*search.before, search.parent, search.top_level, search.asking),
            *(dumps(search.labels), search.limit),
        )
        return [
            RunSummary(*head, labels or {}, to_datetime(started), ended and to_datetime(ended))  # type: ignore[call-arg]
            for *head, labels, started, ended in rows
        ]

    def wait(
        self, scope: str, id: str, timeout: float | None
    ) -> Op[tuple[Header, RunOutcome | None] | None]:
        try:
            row = yield Watch(
                hints.ENDED + hints.run_key(scope, id), self._read_ends, (scope, id), timeout
            )
        except TimeoutError:
            [row] = yield Batch(self.read_rows, [(scope, id)])
        if row is None:
            return None
        return row.header, row.outcome and load_outcome(row.outcome)


def _graph_of(fingerprint: str, rows: list[Any]) -> Graph:
    try:
        graph = load_graph(*map(json.loads, rows[0]))
    except (LookupError, TypeError, ValueError, AttributeError):
        graph = None
    if graph is None or graph.fingerprint != fingerprint:
        raise DecodeError(f"the stored flow {fingerprint} is missing or damaged")
    return graph
