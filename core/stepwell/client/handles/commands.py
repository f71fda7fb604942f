"""A handle's operations that send a run a message, or give it an operator's command."""

import contextlib
import hashlib
from typing import Any

from stepwell import errors
from stepwell.client.handles.base import BaseHandle, O, S
from stepwell.client.handles.versions import NeedsAdoption, adopt, adopter_for, signal_for
from stepwell.client.ops import Op
from stepwell.client.store import CANCEL_ID, LoadedRun, Outgoing, Receipt
from stepwell.errors import AlreadyTerminal, Failure, InvalidArgument, InvalidValue
from stepwell.execution.results import result_of, signal_name, stored_write
from stepwell.graph.graph import ERROR, Graph
from stepwell.graph.parts import Signal
from stepwell.limits import check_actor, check_count, check_id, check_reason
from stepwell.machine.lifecycle.ending import was_terminated
from stepwell.machine.lifecycle.suspension import stuck_visit
from stepwell.machine.model.commands import Release, Resolve, Suspend, Terminate
from stepwell.machine.model.messages import Signalled, Stop
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import Visit
from stepwell.values.text import canonical

_NOT_GIVEN: Any = object()


def signal(
    self: BaseHandle[S, O], signal: Signal | str, value: Any, *, id: str | None, conn: Any
) -> Op[bool]:
    id = None if id is None else check_id("a signal's id", id)
    with contextlib.suppress(NeedsAdoption):
        return (yield from self._store.within(conn, _send_signal(self, signal, value, id)))
    yield from adopt(self)
    with contextlib.suppress(NeedsAdoption):
        return (yield from self._store.within(conn, _send_signal(self, signal, value, id)))
    raise errors.DefinitionMismatch(
        f"run {self.id!r} has been adopted to take this signal, which the transaction's snapshot "
        "does not show; repeat the transaction"
    )


def _send_signal(
    self: BaseHandle[S, O], signal: Signal | str, value: Any, id: str | None
) -> Op[bool]:
    named, id = id is not None, id or self._store.new_id()
    graph = own = self._program.graph if self._program else (yield from _current_graph(self))
    if not self._program:
        own = yield from _declaring(self, graph, signal)
    name, stored = signal_name(own, signal), None
    if field := own.signals[name]:
        stored, _ = stored_write(own, self._program, field, value, f"signal {name!r}")
    elif value is not None:
        raise InvalidValue(f"signal {name!r} takes no value; declare it with into= to give one")
    while True:
        content = name, stored
        if graph.fingerprint != own.fingerprint:
            content = yield from signal_for(self, own, graph, name, stored)
        # A repeat is one even if the run has been adopted in between. So the digest has the value
        # in the sender's form, and an earlier receipt may have any of the signal's names.
        for known_as in _names_of(content[0], name, own, graph):
            digest = hashlib.sha256(canonical([known_as, stored]).encode()).hexdigest()
            outgoing = Outgoing(graph, Signalled(*content, id), id, digest, named)
            receipt = yield from self._store.send(self.scope, self.id, outgoing)
            if receipt != "conflict":
                break
        if receipt != "stale":
            return _accepted(self, receipt, outgoing)
        graph = yield from _current_graph(self)


def _names_of(in_run: str, in_sender: str, *graphs: Graph) -> list[str]:
    """All the names of one signal, beginning with that in the run's version."""
    names = [in_run, in_sender]
    names += [old for g in graphs for old, name in g.former_signals.items() if name in names]
    return list(dict.fromkeys(names))


def _declaring(self: BaseHandle[S, O], graph: Graph, signal: Signal | str) -> Op[Graph]:
    """For a sender with no code: the run's graph, or a newer deployed one that has the signal."""
    name = signal.name if isinstance(signal, Signal) else check_id("a signal's name", signal)
    if graph.signal_named(name) in graph.signals:
        return graph
    deployed = yield from self._store.deployed(self.flow)
    newer = (yield from self._store.lineage(self.flow)).successors(graph, deployed)
    return next((new for new in newer if name in new.signals), graph)


def cancel(
    self: BaseHandle[S, O], reason: str | None = None, *, actor: str | None = None, conn: Any = None
) -> Op[bool]:
    """Ask the run to stop, cancel its children and undo its finished visits.

    The request is stored when this returns, or with `conn` when the caller commits, and then no
    further node starts. Returns False if the run has been asked before.
    """
    return (yield from self._store.within(conn, _send_stop(self, Stop(**_signed(reason, actor)))))


def _send_stop(self: BaseHandle[S, O], stop: Stop) -> Op[bool]:
    while True:
        outgoing = Outgoing((yield from _current_graph(self)), stop, CANCEL_ID, "")
        receipt = yield from self._store.send(self.scope, self.id, outgoing)
        if receipt != "stale":
            return _accepted(self, receipt, outgoing)


def _current_graph(self: BaseHandle[S, O]) -> Op[Graph]:
    return (yield from self._graph((yield from self._header()).fingerprint))


def _accepted(self: BaseHandle[S, O], receipt: Receipt, sent: Outgoing) -> bool:
    match receipt:
        case "conflict":
            raise errors.SignalConflict(
                f"run {self.id!r} has had another signal with the id {sent.id!r}; use a new id"
            )
        case "terminal":
            raise AlreadyTerminal(f"run {self.id!r} has ended and takes no more commands")
        case "full":
            raise errors.TooLarge(
                f"run {self.id!r} has {sent.graph.max_unread:,} unread signals, its flow's "
                "max_unread; send more once it has taken some"
            )
    return receipt == "accepted"


def _signed(reason: str | None, actor: str | None, revision: int | None = None) -> dict[str, Any]:
    signed: dict[str, Any] = {"reason": check_reason(reason), "actor": check_actor(actor)}
    if revision is not None:
        signed["expected_revision"] = check_count("expected_revision", revision)
    return signed


def terminate(
    self: BaseHandle[S, O],
    reason: str | None = None,
    *,
    actor: str | None = None,
    expected_revision: int | None = None,
) -> Op[bool]:
    """End the run now as cancelled, and then its descendants, with no undo.

    Returns False if it has been terminated before.
    """
    command = Terminate(**_signed(reason, actor, expected_revision))
    try:
        return (yield from self._command(lambda *_: command))
    except errors.NewerFormat:
        raise
    except errors.DecodeError:
        return (yield from self._store.terminate_damaged(self.scope, self.id, command))
    except AlreadyTerminal:
        failure = (yield from self._load()).run.failure
        if failure and was_terminated(failure):
            return False
        raise


def suspend(
    self: BaseHandle[S, O],
    reason: str,
    *,
    actor: str | None = None,
    expected_revision: int | None = None,
) -> Op[bool]:
    """Start no more of the run's nodes until `release`. Its children go on.

    Returns False if it is suspended for this reason already.
    """
    command = Suspend(**_signed(reason, actor, expected_revision))
    return (yield from self._command(lambda *_: command))


def release(
    self: BaseHandle[S, O],
    reason: str | None = None,
    *,
    actor: str | None = None,
    expected_revision: int | None = None,
) -> Op[bool]:
    """Let a suspended run go on. A failed undo is tried again. False if it is not suspended."""
    signed = _signed(reason, actor, expected_revision)
    deployed = yield from self._store.deployed(self.flow)
    command = Release(deployed, (yield from self._store.lineage(self.flow)), **signed)
    return (yield from self._command(lambda *_: command))


def resolve(
    self: BaseHandle[S, O],
    *,
    result: Any = _NOT_GIVEN,
    retry: bool = False,
    fail: str | None = None,
    node: str | None = None,
    reason: str | None = None,
    actor: str | None = None,
    expected_revision: int | None = None,
) -> Op[None]:
    """Settle a node whose effect is unknown, or whose undo has failed, in one of three ways.

    `result` is what it would have returned; for an undo, `None` says that it has been done.
    `retry=True` attempts it again. `fail` is the message that it fails with. Name the `node` if
    the run has several to settle.
    """
    if (result is not _NOT_GIVEN) + bool(retry) + (fail is not None) != 1:
        raise InvalidArgument("resolve takes exactly one of result=, retry=True and fail=")
    signed, message = _signed(reason, actor, expected_revision), check_reason(fail)
    seen: list[Visit] = []

    def make(graph: Graph, loaded: LoadedRun) -> Resolve:
        seen.append(stuck_visit(loaded.run, node))
        visit, settled = seen[0], None
        if visit.undoes is not None and not retry:
            if result is not None:
                raise InvalidArgument("an undo is resolved with result=None or retry=True")
            settled = NodeResult()
        elif message is not None:
            settled = NodeResult(
                ERROR, failure=Failure(errors.Fail.code, message, visit.node, "Fail")
            )
        elif not retry:
            settled = result_of(graph, self._program, visit.node, result)
        return Resolve(visit, settled, **signed)

    # The caller names the node, and gives its result, in the terms of its own flow.
    if self._program and (node or result is not _NOT_GIVEN):
        adopter = yield from adopter_for(self, (yield from _current_graph(self)))
        if adopter and (adopter.may_reinterpret or node in adopter.move.nodes.values()):
            signed["expected_revision"] = yield from adopt(self, expected_revision)
    yield from self._command(make)
