"""Reads runs: a snapshot, the moments after it, and the inbox."""

from collections.abc import Sequence
from operator import itemgetter

import attrs

from stepwell.client.ops import Op
from stepwell.client.store import LateResult, LoadedRun
from stepwell.errors import DecodeError, NewerFormat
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
from stepwell_postgres.store.damage import read_or_bisect
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.transport.requests import MOST_BYTES, Rows, call


@attrs.define
class RunWithInbox:
    """A run with the messages that were read for it. `loaded.inbox` has the others."""

    loaded: LoadedRun
    cost: LoadCost
    messages: list[Message]
    newer_message: NewerFormat | None = None
    """Set if one is in a newer format. That one and all later ones stay in the inbox."""
    has_unread_stop: bool = False


def read_runs(
    identity: Identity,
    known: Sequence[tuple[Run, LoadCost]],
    scope: str | None = None,
    snapshot_format: int = NEWEST,
    *,
    messages: bool = True,
) -> Op[list[RunWithInbox | DecodeError | None]]:
    """Bring each run up to date; one at revision 0 is read whole. None if it does not exist.

    A client gives its `scope`. With `messages`, it reads all that fit into a moment.
    """

    def read(some: Sequence[tuple[Run, LoadCost]]) -> Op[list[Rows]]:
        batch = dumps(
            [{"scope": run.scope, "id": run.id, "after": run.revision} for run, _ in some]
        )
        parts: list[Rows] = [[] for _ in some]
        arguments = identity.timeline, scope, batch, snapshot_format, MOST_BYTES * messages
        for row in (yield call("load_runs", identity.epoch, *arguments)):
            parts[row[0] - 1].append(row)
        return parts

    parts = yield from read_or_bisect(read, known)
    readings: list[RunWithInbox | DecodeError | None] = []
    for (run, cost), rows in zip(known, parts, strict=True):
        try:
            if isinstance(rows, DecodeError):
                raise DecodeError(f"run {run.id!r} is damaged: {rows}")
            readings.append(_assemble(run, cost, rows))
        except DecodeError as error:
            if snapshot_format and (
                isinstance(rows, DecodeError) or any(row[1] == "snapshot" for row in rows)
            ):
                readings += yield from read_runs(
                    identity, [(run, cost)], scope, 0, messages=messages
                )
            else:
                readings.append(error)
    return readings


def _assemble(run: Run, cost: LoadCost, rows: Rows) -> RunWithInbox | None:
    header, moments, inbox, evidence = None, [], [], []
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
        else:
            inbox.append((number, at, *head.split("\n", 1), body))
    if header is None:
        return None
    messages, left, newer = [], [], None
    for number, at, kind, name, body in inbox:
        try:
            # Only a stop may pass a message that is left unread.
            if body and (newer is None or kind == "stop"):
                messages.append(Message(number, at, load_content(kind, body)))
                continue
        except NewerFormat as error:
            newer = error
        left.append((at, kind, name))
    revision, now, hold = header
    loaded = LoadedRun(
        load_run(run, moments, revision),
        now,
        claimed=hold == "claimed",
        inbox=[UnreadMessage(at, name or None) for at, _, name in left],
        evidence=sorted(evidence, key=lambda late: late.at),
        limited=hold == "limited",
    )
    return RunWithInbox(loaded, cost, messages, newer, any(kind == "stop" for _, kind, _ in left))
