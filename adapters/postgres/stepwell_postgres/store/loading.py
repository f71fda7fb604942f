"""Reads runs: a snapshot, the moments after it, and the inbox."""

from collections.abc import Sequence
from operator import itemgetter

import attrs

from stepwell.client.ops import Op
from stepwell.client.store import LateResult, LoadedRun
from stepwell.errors import DecodeError
from stepwell.format import (
    NEWEST,
    LoadCost,
    load_content,
    load_result,
    load_run,
    load_snapshot,
)
from stepwell.machine import Run
from stepwell.machine.model.messages import Message, UnreadMessage
from stepwell.values.text import dumps
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.requests import MOST_BYTES, Rows, call


@attrs.define
class RunWithInbox:
    """`loaded.inbox` is what is left in the inbox besides `messages`."""

    loaded: LoadedRun
    cost: LoadCost
    messages: list[Message]


def read_runs(
    identity: Identity,
    known: Sequence[tuple[Run, LoadCost]],
    scope: str | None = None,
    snapshot_format: int = NEWEST,
) -> Op[list[RunWithInbox | DecodeError | None]]:
    """Bring each run up to date; one at revision 0 is read whole. None if it does not exist.

    A client gives its `scope`, and reads no message. A worker reads all that fit into a moment.
    """
    batch = dumps([{"scope": run.scope, "id": run.id, "after": run.revision} for run, _ in known])
    parts: list[Rows] = [[] for _ in known]
    for row in (yield call("load_runs", identity.epoch, scope, batch, snapshot_format, MOST_BYTES)):
        parts[row[0] - 1].append(row)
    readings: list[RunWithInbox | DecodeError | None] = []
    for (run, cost), rows in zip(known, parts, strict=True):
        try:
            readings.append(_reading(run, cost, rows))
        except DecodeError as error:
            if any(row[1] == "snapshot" for row in rows):
                readings += yield from read_runs(identity, [(run, cost)], scope, snapshot_format=0)
            else:
                readings.append(error)
    return readings


def _reading(run: Run, cost: LoadCost, rows: Rows) -> RunWithInbox | None:
    header, moments, messages, pending, evidence = None, [], [], [], []
    for _, part, number, at, head, body in sorted(rows, key=itemgetter(2)):
        if part == "moment":
            moments.append((int(head), body))
            cost.add(body)
        elif part == "run":
            header = number, at, head
        elif part == "snapshot":
            run, cost = load_snapshot(int(head), body), LoadCost.of_snapshot(body)
        elif part == "evidence":
            evidence.append(LateResult(head, number, at, load_result(body)))
        elif body:
            messages.append(Message(number, at, load_content(head.partition("\n")[0], body)))
        else:
            pending.append(UnreadMessage(at, head.partition("\n")[2] or None))
    if header is None:
        return None
    revision, now, held = header
    evidence.sort(key=lambda late: late.at)
    loaded = LoadedRun(
        load_run(run, moments, revision),
        now,
        held == "claimed",
        pending,
        evidence,
        held == "limited",
    )
    return RunWithInbox(loaded, cost, messages)
