"""Reads runs: a snapshot, the moments after it, and the inbox."""

import json
from collections.abc import Sequence
from operator import itemgetter

import attrs

from stepwell.errors import DecodeError
from stepwell.machine import Run
from stepwell.machine.commands import Message
from stepwell.machine.run import Sent
from stepwell.machine.stored import SNAPSHOT_FORMAT, LoadCost, load_run, load_snapshot
from stepwell.runtime.store import Op
from stepwell.values.text import dumps
from stepwell_postgres.io.requests import Rows, call


@attrs.define
class Reading:
    run: Run
    now: int
    claimed: bool
    cost: LoadCost
    messages: list[Message]
    left_behind: list[Message]
    """The rest of the inbox, without values."""


def read_runs(
    known: Sequence[tuple[Run, LoadCost]], inbox_bytes: int, snapshot_format: int = SNAPSHOT_FORMAT
) -> Op[list[Reading | DecodeError | None]]:
    """Bring each run up to date; one at revision 0 is read whole. None if it does not exist."""
    batch = [{"scope": run.scope, "id": run.id, "after": run.revision} for run, _ in known]
    parts: list[Rows] = [[] for _ in known]
    for row in (yield call("load_runs", dumps(batch), snapshot_format, inbox_bytes)):
        parts[row[0] - 1].append(row)
    readings: list[Reading | DecodeError | None] = []
    for (run, cost), rows in zip(known, parts, strict=True):
        try:
            readings.append(_reading(run, cost, rows))
        except DecodeError as error:
            if any(row[1] == "snapshot" for row in rows):
                readings += yield from read_runs([(run, cost)], inbox_bytes, snapshot_format=0)
            else:
                readings.append(error)
    return readings


def _reading(run: Run, cost: LoadCost, rows: Rows) -> Reading | None:
    header, moments = None, []
    messages: list[Message] = []
    left_behind: list[Message] = []
    for _, kind, number, at, head, body in sorted(rows, key=itemgetter(2)):
        if kind == "moment":
            moments.append((int(head), body))
            cost.add(body)
        elif kind == "run":
            header = number, at, head is not None
        elif kind == "snapshot":
            run, cost = load_snapshot(body), LoadCost.of_snapshot(body)
        else:
            name, id = head.split("\n")
            message = Message(number, Sent(name, body and json.loads(body), at, id))
            (messages if body else left_behind).append(message)
    if header is None:
        return None
    revision, now, claimed = header
    return Reading(load_run(run, moments, revision), now, claimed, cost, messages, left_behind)
