"""Stores moments: first ones by `start_runs`, the rest by `commit_moments`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import attrs
import psycopg

from stepwell.graph.graph import Graph
from stepwell.machine import Disposition, Moment
from stepwell.machine.stored import EVENT_FORMAT, Outcome, dump_events, dump_outcome
from stepwell.runtime.store import Op, StoredMoment
from stepwell.values.text import dumps
from stepwell_postgres import hints
from stepwell_postgres.identity import Identity
from stepwell_postgres.io.requests import call

Verdict: TypeAlias = Literal["ok", "mail", "busy", "claim", "revision", "beaten"]
_LONGEST_OUTCOME = 1_500
"""Longer ones would be stored twice for little gain: their runs are folded for a result."""


@attrs.define
class Entry:
    """A moment as it travels. Keys at their usual value are left out of `row`."""

    row: dict[str, Any]
    events: str


def entry_of(graph: Graph, moment: Moment, token: int | None, *, release: bool) -> Entry:
    run = moment.run
    row = {"scope": run.scope, "id": run.id, "token": token, "revision": moment.expected_revision}
    if run.mailbox:
        row["unread"] = len(run.mailbox)
    if moment.taken:
        row["taken"] = moment.taken  # type: ignore[assignment]
    if moment.horizon is not None:
        row["horizon"] = moment.horizon
    if run.ending:
        row |= {"status": run.ending, "ended": True}
        if len(outcome := dump_outcome(Outcome.of(run, graph.output))) <= _LONGEST_OUTCOME:
            row["outcome"] = outcome
    elif release:
        row |= {"release": True, "wake": run.wake_time()}
        if moment.disposition is not Disposition.CONTINUE:
            row["status"] = "waiting"
    return Entry(row, dump_events(moment.events) if moment.events else "")


def _batch(entries: Sequence[Entry]) -> tuple[str, str]:
    return dumps([entry.row for entry in entries]), "\n".join([entry.events for entry in entries])


def first_entry_of(graph: Graph, moment: Moment, token: int) -> Entry:
    entry = entry_of(graph, moment, token, release=False)
    entry.row = {
        "status": "ready",
        "flow": graph.name,
        "fingerprint": graph.fingerprint,
    } | entry.row
    return entry


def start(identity: Identity, entries: list[Entry]) -> Op[list[StoredMoment | None]]:
    """For each entry whose id is taken, the first moment of the run that has it."""
    earlier: list[StoredMoment | None] = [None] * len(entries)
    for number, *moment in (
        yield call("start_runs", identity.epoch, EVENT_FORMAT, *_batch(entries))
    ):
        earlier[number - 1] = StoredMoment(1, *moment)
    due = {
        hints.due(e.row["fingerprint"]) for e, old in zip(entries, earlier, strict=True) if not old
    }
    yield from hints.announce(identity.channel, due)
    return earlier


def commit(identity: Identity, lease: int | None, entries: Sequence[Entry]) -> Op[list[Verdict]]:
    verdicts: list[Verdict] = ["ok"] * len(entries)
    query = call("commit_moments", identity.epoch, EVENT_FORMAT, lease, *_batch(entries))
    for number, verdict in (yield query):
        verdicts[number - 1] = verdict
    return verdicts


def commit_apart(
    identity: Identity, lease: int, entries: Sequence[Entry]
) -> Op[Sequence[Verdict | psycopg.Error]]:
    """`commit`, but an entry that the database refuses gets the error and spares the others."""
    try:
        return (yield from commit(identity, lease, entries))
    except psycopg.Error as error:
        # Data, constraints, limits, and triggers' own errors. The rest is no one entry's fault.
        if not (error.sqlstate or "").startswith(("22", "23", "54", "P0")):
            raise
        if len(entries) == 1:
            return [error]
    half = len(entries) // 2
    first = yield from commit_apart(identity, lease, entries[:half])
    return [*first, *(yield from commit_apart(identity, lease, entries[half:]))]
