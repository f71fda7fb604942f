"""Moves a run to another graph of its flow, or says what that graph lacks for it.

A run keeps its place: its visits, waits, joins, undos and unread signals, under their new names and
with the values on their way in their new types. Its state is converted by a driver, which has the
user's `upgrade=`.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import attrs

from stepwell.graph.awaits import AT, RESUME
from stepwell.graph.fields import Field
from stepwell.graph.graph import TIMEOUT, Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.parts import START
from stepwell.graph.transition import OTHER_KIND, Transition, transition
from stepwell.machine.draft import Draft
from stepwell.machine.lifecycle.locals import check_locals, convert_fields, has_locals
from stepwell.machine.lifecycle.stranded import Stranded as Stranded
from stepwell.machine.model.commands import Adopt
from stepwell.machine.model.events import Adopted, Sealed
from stepwell.machine.model.messages import Message, RunOutcome, Signalled
from stepwell.machine.model.patches import difference
from stepwell.machine.model.results import Calls, NodeResult, WaitRequest
from stepwell.machine.model.run import MailboxSignal, OpenWait, Place, Progress, Run, Visit
from stepwell.machine.step.children import item_shape
from stepwell.values.conversion import conversion
from stepwell.values.shape import Json, Misfit
from stepwell.values.text import same

_MOST_NAMED = 10
_Signal = TypeVar("_Signal", MailboxSignal, Signalled)


def adopt(draft: Draft, command: Adopt) -> None:
    run, moved = draft.run, command.moved
    parts = {name: getattr(moved, name) for name in attrs.fields_dict(Place)}
    changed = {name: part for name, part in parts.items() if part != getattr(run, name)}
    # A rebuilt stack is stored even if it is equal, which says that none of it is outdated.
    if run.pending_undos and moved.undo_state is not run.undo_state:
        changed |= {"pending_undos": moved.pending_undos, "undo_state": moved.undo_state}
    place, changes = Place(**changed) if changed else None, difference(run.state, moved.state)
    fingerprint, renamed = draft.graph.fingerprint, dict(command.renamed)
    draft.emit(Adopted(fingerprint, changes, command.upgraded, place, renamed, command.actor))
    draft.inbox_size = command.inbox_size
    _carry_seals(draft)


def _carry_seals(draft: Draft) -> None:
    """A `first()` field that has had its write stays closed if an upgrade renames it."""
    old, fields, state = draft.base, draft.graph.fields, draft.run.state
    added = [n for n, field in fields.items() if n not in old.state and _keeps_first(field)]
    for gone in [name for name in old.sealed if name not in fields]:
        draft.emit(Sealed(gone, False))
        # Format 1 has left the seals of fields that were gone already.
        for name in added if gone in old.state else ():
            if name not in draft.run.sealed and same(state[name], old.state[gone]):
                draft.emit(Sealed(name))


def _keeps_first(field: Field) -> bool:
    return field.reducer is not None and field.reducer.kind == "first"


def why_not_adoptable(move: Transition, run: Run, inbox: Sequence[Message] = ()) -> str | None:
    """As far as can be told without the flow's code, whose upgrade or validators may yet refuse."""
    try:
        carried(move, run, inbox)
        check_convertible(move)
        if has_locals(move.old, run.state):
            convert_fields(move, run.state, is_resuming=RESUME in run.visits)
            defaults = getattr(move.new.kind.input_shape(move.new.state), "optional", ())
            check_locals(move, run, lambda name: bool(move.new.upgrades) or name in defaults)
        elif not move.upgrades:
            converted_state(move, run.state)
    except Stranded as reason:
        return str(reason)
    return None


def can_serve(lineage: Lineage, deployed: Iterable[Graph], old: Graph, run: Run) -> bool:
    graphs = {graph.fingerprint: graph for graph in deployed}
    return old.fingerprint in graphs or any(
        why_not_adoptable(transition(lineage, old, new), run) is None
        for new in lineage.successors(old, graphs.values())
    )


def check_convertible(move: Transition) -> None:
    if move.gap:
        raise Stranded(move.gap)


def converted_state(move: Transition, state: Json) -> Json:
    """A state in the new types, but for the defaults of added fields."""
    try:
        if move.old.kind.is_workflow:
            return move.new.kind.state_for(move.state.convert(move.old.kind.input_of(state)))
        return move.state.convert(state)
    except Misfit:
        changes = "; ".join(map(str, move.state.risks[:_MOST_NAMED]))
        remedy = "a downgrade" if move.is_back else f"an upgrade= to version {move.new.version!r}"
        if move.old.version == move.new.version and not move.is_back:
            remedy = "a new version= with an upgrade="
        raise Stranded(f"its state does not fit, so it needs {remedy}: {changes}") from None


def carried(move: Transition, run: Run, inbox: Sequence[Message]) -> tuple[Run, list[Message]]:
    """The run at its place in the new graph, with its old states, and its inbox's signals."""
    if move.changes_kind:
        raise Stranded(OTHER_KIND)
    carrier = _Carrier(move, run, inbox)
    moved = carrier.run()
    signals = [
        attrs.evolve(message, content=carrier.signal(message.content))
        for message in inbox
        if isinstance(message.content, Signalled)
    ]
    if lacking := sorted(carrier.lacking)[:_MOST_NAMED]:
        raise Stranded(f"the deployed flow lacks what the run is using: {'; '.join(lacking)}")
    return moved, signals


class _Carrier:
    def __init__(self, move: Transition, run: Run, inbox: Sequence[Message]) -> None:
        self._move, self._run, self._new = move, run, move.new
        self.lacking: set[str] = set()
        self._unread = {signal.name for signal in run.mailbox.values()}
        self._unread |= {m.content.name for m in inbox if isinstance(m.content, Signalled)}

    def run(self) -> Run:
        run, move = self._run, self._move
        visits = {visit.node: visit for visit in map(self._visit, run.visits.values())}
        if len(visits) < len(run.visits):
            self.lacking.add(f"a node of its own for each of {sorted(run.visits)}")
        if move.old.kind.is_workflow and AT in run.state and run.closing != "failed":
            self._node(run.state[AT])
        for undo in run.pending_undos:
            if undo.owed and move.undone_node(undo.node) not in self._new.undos:
                self.lacking.add(f"the undo of node {undo.node!r}")
        return attrs.evolve(
            run,
            visits=visits,
            waits={number: self._wait(wait) for number, wait in run.waits.items()},
            detached={number: self._wait(wait) for number, wait in run.detached.items()},
            joins=self._joins(),
            mailbox={number: self.signal(signal) for number, signal in run.mailbox.items()},
            dead_end=run.dead_end and move.source(run.dead_end),
            pending_undos=tuple(
                attrs.evolve(u, node=move.undone_node(u.node)) for u in run.pending_undos
            ),
            standing=tuple(dict.fromkeys(move.nodes.get(node, node) for node in run.standing)),
            suspensions=tuple(
                attrs.evolve(s, node=s.node and move.undone_node(s.node)) for s in run.suspensions
            ),
        )

    def _node(self, name: str) -> str:
        if (node := self._move.node(name)) not in self._new.nodes:
            self.lacking.add(self._move.lack_of(name))
        return node

    def _joins(self) -> dict[str, tuple[str, ...]]:
        run, move = self._run, self._move
        if not run.closing:
            at = [*run.visits, *(wait.node for wait in run.waits.values())] or [START.value]
            arrived = ((join, node) for join, nodes in run.joins.items() for node in nodes)
            self.lacking |= move.obstacles(frozenset(at), frozenset(arrived))
        return {
            move.source(join): tuple(map(move.node, nodes)) for join, nodes in run.joins.items()
        }

    def _visit(self, visit: Visit) -> Visit:
        result = visit.result and self._result(visit.node, visit.result)
        if result and result.onward:  # The new code goes on from the step's result by itself.
            result = attrs.evolve(result, onward=None) if result.writes else None
        if visit.undoes is not None and self._move.old.kind.is_workflow:
            return attrs.evolve(visit, node=self._move.undone_node(visit.node), result=result)
        return attrs.evolve(visit, node=self._node(visit.node), result=result)

    def _result(self, node: str, result: NodeResult) -> NodeResult:
        writes = {}
        for name, value in result.writes.items():
            writes[name] = self._write(name, value, whole=name in result.replaced)
            old, new = self._move.old.fields[name], self._new.fields.get(name)
            if new and new.reducer != old.reducer and name not in result.replaced:
                self.lacking.add(f"the reducer that a write to field {name!r} was made for")
        self._need_edge(node, result.outcome)
        if (request := result.wait) is None:
            return attrs.evolve(result, writes=writes)
        if request.timeout:
            self._need_edge(node, TIMEOUT)
        signals, unless = self._awaited(node, request)
        request = attrs.evolve(request, signals=signals, unless=unless)
        return attrs.evolve(result, writes=writes, wait=request)

    def _wait(self, wait: OpenWait) -> OpenWait:
        signals, unless, answer = wait.signals, wait.unless, wait.answer
        if wait.visit in self._run.waits:
            signals, unless = self._awaited(wait.node, wait)
            if not answer:
                self._need_edge(wait.node, wait.at_deadline)
        if wait.question and answer:
            answer = attrs.evolve(answer, value=self._write(wait.question.field, answer.value))
        progress = self._progress(wait.calls, wait.progress) if wait.calls else wait.progress
        node = self._node(wait.node)
        return attrs.evolve(
            wait, node=node, signals=signals, unless=unless, answer=answer, progress=progress
        )

    def _awaited(
        self, node: str, wait: OpenWait | WaitRequest
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Its `signals` and its `unless`. One that is gone leaves `unless`, if it has not come."""
        move, kept = self._move, {}
        for name in wait.signals + wait.unless:
            if move.signal(name) in self._new.signals:
                kept[name] = move.signal(name)
                if name not in wait.signals:
                    self._need_edge(node, name)
            elif name in wait.signals or name in self._unread:
                self.lacking.add(f"signal {name!r}")
        if wait.question:
            self._has_field(wait.question.field)
        signals, unless = (
            tuple(kept[name] for name in names if name in kept)
            for names in (wait.signals, wait.unless)
        )
        if isinstance(wait, WaitRequest) and wait.calls:
            self._progress(wait.calls, Progress())
        return signals, unless

    def _progress(self, calls: Calls, progress: Progress) -> Progress:
        names = [calls.into, calls.errors, *(callee.into for callee in calls.callees)]
        if [name for name in filter(None, names) if not self._has_field(name)]:
            return progress

        def outcome(index: int, ended: RunOutcome) -> RunOutcome:
            if ended.output is None:
                return ended
            own = calls.callees[calls.inputs[index][0]].into
            outputs = [self._write(own, ended.output[0])] if own else []
            if calls.into:
                outputs.append(self._write(calls.into, ended.output[-1], is_item=True))
            return RunOutcome(outputs)

        blocks = tuple(tuple((n, outcome(n, o)) for n, o in block) for block in progress.blocks)
        return attrs.evolve(progress, blocks=blocks)

    def signal(self, signal: _Signal) -> _Signal:
        """One that the new graph lacks stays unread."""
        name, value = self._move.signal(signal.name), signal.value
        try:
            if name in self._new.signals:
                value = self._move.signal_value(signal.name, value)
        except Misfit:
            field = self._new.signals[name]
            self.lacking.add(
                _misfit(field) if field else f"a field for the value of signal {signal.name!r}"
            )
        return attrs.evolve(signal, name=name, value=value)

    def _need_edge(self, node: str, outcome: str) -> None:
        goes_on = not self._run.closing and self._move.node(node) in self._new.nodes
        if goes_on and self._move.lacks_edge(node, outcome):
            self.lacking.add(f"an edge from node {node!r} on {outcome!r}")

    def _has_field(self, name: str) -> bool:
        if name not in self._new.fields:
            self.lacking.add(f"field {name!r}")
        return name in self._new.fields

    def _write(self, name: str, value: Json, *, whole: bool = False, is_item: bool = False) -> Json:
        try:
            if not self._has_field(name):
                return value
            if not is_item:
                return self._move.write(name, name, value, whole=whole)
            shapes = (item_shape(g.fields[name].write) for g in (self._move.old, self._new))
            return conversion(*shapes).convert(value)
        except Misfit:
            self.lacking.add(_misfit(name))
            return value


def _misfit(field: str) -> str:
    return f"a type for field {field!r} that fits a value on its way there"
