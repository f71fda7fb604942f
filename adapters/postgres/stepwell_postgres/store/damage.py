"""Runs that cannot be read: telling them from other failures, suspending them and ending them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import psycopg

from stepwell.client.ops import Op
from stepwell.client.store import existing
from stepwell.errors import DecodeError, printable
from stepwell.execution.results import storable
from stepwell.format import dump_events
from stepwell.graph.graph import Graph
from stepwell.machine import Run, decide
from stepwell.machine.lifecycle.ending import stop_for_children
from stepwell.machine.model.commands import Terminate
from stepwell.machine.model.events import Suspended
from stepwell.machine.model.run import Parent, SuspensionReason
from stepwell.values.text import dumps
from stepwell_postgres.store import commits, hints
from stepwell_postgres.store.identity import Identity, new_token
from stepwell_postgres.transport.requests import Query, Transaction, call

T = TypeVar("T")
R = TypeVar("R")


def is_unreadable_row(error: psycopg.Error) -> bool:
    """Corruption, bad data, or a reply that passes the server's limits."""
    return (error.sqlstate or "").startswith(("XX", "22", "54"))


def read_or_bisect(
    read: Callable[[Sequence[T]], Op[Sequence[R]]], wanted: Sequence[T]
) -> Op[list[R | DecodeError]]:
    """`read`, but one whose rows the server cannot read gets an error, and spares the others."""
    try:
        return [*(yield from read(wanted))]
    except psycopg.Error as error:
        if not is_unreadable_row(error):
            raise
        if len(wanted) == 1:
            cause = printable(error.diag.message_primary or "")
            return [DecodeError(f"the database cannot read its rows ({cause})")]
    half = len(wanted) // 2
    first = yield from read_or_bisect(read, wanted[:half])
    return first + (yield from read_or_bisect(read, wanted[half:]))


def suspension(identity: Identity, scope: str, id: str, token: int, error: Exception) -> Query:
    """Suspends the run that is claimed under `token`."""
    cause = str(error) if isinstance(error, DecodeError) else repr(error)
    event = Suspended(SuspensionReason("damaged", storable(cause), identity.clock.now()))
    return call(
        "suspend_damaged", identity.epoch, scope, id, token, "damaged", *dump_events([event])
    )


def terminate(
    identity: Identity, graph: Graph, scope: str, id: str, command: Terminate
) -> Op[bool]:
    """Terminate a run by what its row says, which is enough to tell its parent and its children."""
    token, key = new_token(), hints.run_key(scope, id)
    heard = {hints.ENDED + key, hints.CHANGED + key, hints.MESSAGE + key, hints.feed(scope)}

    def locked() -> Op[bool]:
        [(done,)] = yield call("lock_run", identity.epoch, scope, id, 0, token)
        rows = yield call("read_headers", identity.epoch, dumps([{"scope": scope, "id": id}]), True)
        [(_, flow, _, revision, ended, *_)] = rows
        if done or ended:
            return bool(done)
        [(ancestors, birth)] = yield call("read_ancestry", identity.epoch, scope, id)
        parent = Parent.of_birth(tuple(ancestors), birth) if ancestors else None
        run = Run(scope, id, revision, existing(flow, scope, id), graph.fingerprint, parent=parent)
        moment = decide(graph, run, command, identity.clock.now())
        children = yield call("read_children", identity.epoch, scope, id)
        stops = [(child, stop_for_children(command.actor)) for child, _ in children]
        moment.messages = [*moment.messages, *stops]
        entry = commits.entry_of(graph, moment, token, give_up=True)
        yield from commits.commit(identity, None, [entry])
        heard.update(entry.hints)
        return True

    changed: bool = yield Transaction(locked)
    yield from hints.announce(identity.channel, heard)
    return changed
