"""Stores moments: first ones by `start_runs`, the rest by `commit_moments`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import psycopg

from stepwell.client.ops import Op
from stepwell.client.store import output_stream
from stepwell.format import StoredMoment, dump_content, dump_events, dump_outcome
from stepwell.graph.graph import Graph
from stepwell.machine import Moment
from stepwell.machine.lifecycle.suspension import clears_lost_history
from stepwell.machine.model.events import Permitted
from stepwell.times import SECOND
from stepwell.values.text import dumps
from stepwell_postgres.store import hints
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.requests import array, call

Verdict: TypeAlias = str
"""One of those that `commit_moments` lists, or "ok"."""
_YEAR = 365 * 86_400 * SECOND
"""A horizon this far ahead counts every message as early."""
_LONGEST_OUTCOME = 1_500
"""A longer outcome is not copied to the run's row. A client folds the run to read it."""


@attrs.define
class Entry:
    """A moment as it travels. Keys at their usual value are left out of `row`."""

    row: dict[str, Any]
    events: str
    deliveries: Sequence[tuple[dict[str, Any], str]] = ()
    """Its children, messages and items, each a row and a text."""
    hints: Collection[str] = ()
    """To announce once it has committed."""


def entry_of(graph: Graph, moment: Moment, token: int, give_up: bool, stops: int = 0) -> Entry:
    """`stops` is how many stops the inbox had when the moment was decided."""
    run, revision = moment.run, moment.expected_revision
    row: dict[str, Any] = {"scope": run.scope, "id": run.id, "token": token, "revision": revision}
    if run.mailbox:
        row["unread"] = len(run.mailbox)
    if run.waits and run.is_asking:
        row["asking"] = True
    if run.adopted:
        row["fingerprint"] = run.fingerprint
    if moment.taken:
        row["taken"] = [message.number for message in moment.taken]
    if stops:
        row["stops"] = stops
    if (horizon := moment.horizon) is not None:
        row |= {"horizon": horizon, "early": sum(message.at <= horizon for message in moment.taken)}
    if moment.inbox_size is not None:
        row |= {"horizon": moment.at + _YEAR, "early": moment.inbox_size}
    if run.ending:
        row["ending"] = run.ending
        if len(outcome := dump_outcome(run.outcome(graph.output))) <= _LONGEST_OUTCOME:
            row["outcome"] = outcome
    elif give_up:
        row |= {"give_up": True, "wake": run.wake_time()}
        if run.queues_last:
            row["queues_last"] = True
    if run.suspensions:
        row["suspensions"] = [found.code for found in run.suspensions]
    if graph.once:
        if permits := [event.node for event in moment.events if type(event) is Permitted]:
            # A failover may have lost the permit of a node that has been renamed since.
            row["permits"] = permits + [
                old for old, n in graph.former_nodes.items() if n in permits
            ]
        if clears_lost_history(moment.events):
            row["cleared"] = True
    if moment.items:
        row["streams"] = sorted({name for name, _ in moment.items})
    entry = Entry(row, _events(moment, row) if moment.events else "")
    if moment.children or moment.messages or moment.items:
        entry.deliveries = list(_deliveries(moment))
        entry.hints = {
            *(hints.due(child.run.fingerprint) for child in moment.children),
            *(hints.MESSAGE + hints.run_key(run.scope, id) for id, _ in moment.messages),
            *(hints.stream(run.scope, name) for name in {name for name, _ in moment.items}),
        }
    return entry


def _events(moment: Moment, row: dict[str, Any]) -> str:
    """The text of the moment's events. Their format goes into `row`."""
    format, text = dump_events(moment.events)
    if format != 1:
        row["format"] = format
    return text


def _deliveries(moment: Moment) -> Iterator[tuple[dict[str, Any], str]]:
    scope = moment.run.scope
    for child in moment.children:
        run, parent = child.run, child.run.parent
        assert parent
        row = {
            "scope": scope,
            "id": run.id,
            "flow": run.flow,
            "fingerprint": run.fingerprint,
            "ancestors": parent.ancestors,
            "birth": parent.birth,
            "priority": run.options.priority,
        }
        yield row, _events(child, row)
    for id, content in moment.messages:
        kind, text = dump_content(content)
        yield {"scope": scope, "id": id, "kind": kind}, text
    for stream, value in moment.items:
        yield {"scope": scope, "id": stream, "kind": "item"}, dumps(value)


def add_emitted(entry: Entry, after: int, texts: Sequence[str]) -> None:
    """Have the entry carry items of the run's own stream, which follow the offset `after`."""
    row = {"scope": entry.row["scope"], "id": output_stream(entry.row["id"]), "kind": "item"}
    numbered = [({**row, "number": n}, text) for n, text in enumerate(texts, start=after + 1)]
    entry.deliveries = [*entry.deliveries, *numbered]
    entry.row["emitted"] = after + len(texts)


def batch(entries: Sequence[Entry]) -> tuple[str, str]:
    return dumps([entry.row for entry in entries]), "\n".join([entry.events for entry in entries])


def first_entry_of(graph: Graph, moment: Moment, token: int) -> Entry:
    entry, options = entry_of(graph, moment, token, give_up=True), moment.run.options
    entry.row.update(flow=graph.name, fingerprint=graph.fingerprint)
    if options.priority or options.labels:
        entry.row.update(priority=options.priority, labels=options.labels or None)
    return entry


def start(
    identity: Identity, entries: list[Entry], register: Callable[[str], Op[None]]
) -> Op[list[StoredMoment | None]]:
    """The entries are of one scope. For each whose id is taken, the first moment of its run.

    `register` is called with each fingerprint that the store lacks.
    """
    earlier: list[StoredMoment | None] = [None] * len(entries)
    scope = entries[0].row["scope"]
    fingerprints = list({entry.row["fingerprint"] for entry in entries})
    query = call("start_runs", identity.epoch, scope, *batch(entries), array(fingerprints))
    for number, *moment in (yield query):
        if number < 0:
            yield from register(fingerprints[-number - 1])
        else:
            earlier[number - 1] = StoredMoment(1, *moment)
    made = [entry for entry, old in zip(entries, earlier, strict=True) if old is None]
    if made:
        due = {hints.due(entry.row["fingerprint"]) for entry in made}
        yield from hints.announce(identity.channel, [*due, hints.feed(scope)])
    return earlier


def commit(identity: Identity, lease: int | None, entries: Sequence[Entry]) -> Op[list[Verdict]]:
    """Store the entries. A client passes no `lease`: it has locked the run, and has no claim."""
    verdicts: list[Verdict] = ["ok"] * len(entries)
    deliveries = [
        Entry(row | {"entry": number}, text)
        for number, entry in enumerate(entries, start=1)
        for row, text in entry.deliveries
    ]
    delivered = batch(deliveries) if deliveries else (None, None)
    query = call(
        "commit_moments", identity.epoch, identity.timeline, lease, *batch(entries), *delivered
    )
    for number, verdict in (yield query):
        verdicts[number - 1] = verdict
    return verdicts


def commit_or_bisect(
    identity: Identity, lease: int, entries: Sequence[Entry]
) -> Op[Sequence[Verdict | psycopg.Error]]:
    """`commit`, but an entry that the database refuses gets the error and spares the others."""
    try:
        return (yield from commit(identity, lease, entries))
    except psycopg.Error as error:
        # Data, constraints, limits, triggers and corruption. The rest is no one entry's fault.
        if not (error.sqlstate or "").startswith(("22", "23", "54", "P0", "XX")):
            raise
        if len(entries) == 1:
            return [error]
    half = len(entries) // 2
    first = yield from commit_or_bisect(identity, lease, entries[:half])
    return [*first, *(yield from commit_or_bisect(identity, lease, entries[half:]))]
