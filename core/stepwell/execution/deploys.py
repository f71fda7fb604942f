"""Makes the command that moves a run to another version of its flow, with the user's upgrades."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from stepwell.errors import printable
from stepwell.execution.results import failed
from stepwell.execution.upgrades import plain_upgrade, upgraded_state
from stepwell.execution.validation import validate_inbox
from stepwell.execution.workflows.states import adopted_state
from stepwell.format import LARGEST_RUN
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.transition import Transition, transition
from stepwell.graph.upgrades import EVERY_VERSION, Step
from stepwell.machine import Run
from stepwell.machine.lifecycle.adoption import (
    Stranded,
    carried,
    check_convertible,
    converted_state,
    why_not_adoptable,
)
from stepwell.machine.lifecycle.locals import convert_fields, has_locals
from stepwell.machine.model import undo_stack
from stepwell.machine.model.commands import Adopt
from stepwell.machine.model.messages import Message, Signalled
from stepwell.machine.model.results import NodeResult
from stepwell.machine.step.reducing import preview
from stepwell.values import to_stored
from stepwell.values.shape import Json
from stepwell.values.sizes import screen_size
from stepwell.values.text import measure, same


class UpgradeFailed(Stranded):
    """The user's code has refused a state. The text may hold the run's values."""

    def __init__(self, flow: str, error: BaseException) -> None:
        failure = failed(flow, error).failure
        assert failure
        super().__init__(f"its state could not be upgraded: {failure.type}: {failure.message}")
        self.traceback = printable(failure.traceback)


@attrs.frozen
class Adopter:
    """A transition, with the code of the graph that it leads to. Its methods raise `Stranded`."""

    program: Program
    move: Transition
    downgrade: Step | None = None
    """For a move back: it takes the place of the upgrades."""

    @classmethod
    def of(cls, lineage: Lineage, old: Graph, program: Program) -> "Adopter":
        return cls(program, transition(lineage, old, program.graph))

    @property
    def steps(self) -> list[Step]:
        chain = [self.program.upgrades[key] for key in self.move.upgrades]
        return [self.downgrade] if self.downgrade else list(filter(None, chain))

    @property
    def may_reinterpret(self) -> bool:
        """Whether a value that fits both graphs may yet mean something else in the new one."""
        return bool(self.steps or self.move.gap) and not self.move.old.kind.is_workflow

    def state_of(self, run: Run) -> Json:
        if not has_locals(self.move.old, run.state):
            return self.state(run.state)
        if self.downgrade is None:
            check_convertible(self.move)
        with _refusals(self.program):
            return adopted_state(self.program, self.move, self.steps, run)

    def state(self, stored: Json) -> Json:
        """A state of the old graph in the new one."""
        if self.downgrade is None:
            check_convertible(self.move)
            if self.move.keeps_state:
                return stored
        steps = self.steps
        return self._stored(stored if steps else converted_state(self.move, stored), steps)

    def command(self, run: Run, inbox: Sequence[Message], actor: str | None = None) -> Adopt:
        moved, signals = carried(self.move, run, inbox)
        moved.state, is_workflow = self.state_of(run), self.move.old.kind.is_workflow
        is_alike = self.move.old.document["records"] == self.move.new.document["records"]
        if run.pending_undos and not (is_alike and (is_workflow or not self.steps)):
            self._convert_undos(moved)
        # Signals stay in the inbox, unless the new graph would misread them there.
        unread = [m.content for m in inbox if isinstance(m.content, Signalled)]
        signals = [] if unread == [message.content for message in signals] else signals
        if self.steps and not is_workflow:
            self._check_results(run, moved)
        rejections = validate_inbox(self.program, moved, signals) if signals else None
        size = None if self.move.keeps_signals else len(inbox)
        return Adopt(moved, bool(self.steps), self.move.nodes, signals, rejections, actor, size)

    def keeps_meaning(
        self, run: Run, writes: Sequence[NodeResult], new_writes: Sequence[NodeResult]
    ) -> bool:
        """Whether writing before the upgrade gives the same as writing after it.

        It does not if the upgrade changes the unit of a field that is written.
        """
        written = preview(self.move.old, run, "", *writes)[1]
        state, upgraded = self.state(run.state), self.state(written)
        moved = attrs.evolve(run, state=state, adopted=True)
        return bool(preview(self.move.new, moved, "", *new_writes)[1] == upgraded)

    def _check_results(self, run: Run, moved: Run) -> None:
        old, new = ([v.result for v in r.visits.values() if v.result] for r in (run, moved))
        is_written = any(result.writes for result in old)
        if is_written and not (self.keeps_meaning(run, old, new) or self._ignores(run, old)):
            raise Stranded("a node's write waits for its siblings, and the upgrade would miss it")

    def _ignores(self, run: Run, results: Sequence[NodeResult]) -> bool:
        """Whether the upgrade reads none of the fields that `results` write.

        One that rounds may give the same for two values, so it is also tried without the fields.
        """
        fields = {name for result in results for name in result.writes}
        written = preview(self.move.old, run, "", *results)[1]
        without = {name: value for name, value in run.state.items() if name not in fields}
        try:
            state = self.state(run.state)
            return all(same(state, self.state(other)) for other in (written, without))
        except Stranded:
            return False

    def _convert_undos(self, run: Run) -> None:
        undos, outdated = list(undo_stack.entries(run)), run.outdated_undos
        run.pending_undos, run.undo_state, run.outdated_undos = (), {}, 0
        for number, (undo, state) in enumerate(reversed(undos)):
            if not undo.owed:
                continue
            if self.move.old.kind.is_workflow:  # Its undos take a step's values, and no local.
                converted = convert_fields(self.move, state, is_resuming=True)
            elif number < outdated:
                with _refusals(self.program):
                    converted = self._stored(state, [plain_upgrade(self.program)])
            else:
                converted = self.state(state)
            undo_stack.push(run, undo.node, undo.visit, converted)

    def _stored(self, stored: Json, steps: Sequence[Step]) -> Json:
        limit = max(self.program.graph.max_bytes, LARGEST_RUN)
        with _refusals(self.program):
            state = upgraded_state(self.program, stored, steps)
            screen_size("the state", state, limit)
            stored = to_stored(self.program.state, state, "state")
            measure("the state", stored, limit)
        return stored


@contextlib.contextmanager
def _refusals(program: Program) -> Iterator[None]:
    try:
        yield
    except Stranded:
        raise
    except (Exception, SystemExit) as error:
        raise UpgradeFailed(program.graph.name, error) from error


def successors(lineage: Lineage, old: Graph, programs: Iterable[Program]) -> list[Adopter]:
    """Those of `programs` that are newer than `old`, newest first."""
    by_graph = {program.graph: program for program in programs}
    return [Adopter.of(lineage, old, by_graph[new]) for new in lineage.successors(old, by_graph)]


def predecessors(
    lineage: Lineage,
    old: Graph,
    programs: Iterable[Program],
    downgrades: Mapping[str, Step | None],
    run: Run,
) -> list[Adopter]:
    """For a move back: `programs`, newest first, with a downgrade if the run's state needs one."""
    by_graph, found = {program.graph: program for program in programs}, []
    key = EVERY_VERSION if EVERY_VERSION in downgrades else old.version
    for graph in lineage.newest_first(by_graph):
        adopter = Adopter.of(lineage, old, by_graph[graph])
        if key in downgrades and why_not_adoptable(adopter.move, run):
            adopter = attrs.evolve(adopter, downgrade=downgrades[key] or (lambda state: state))
        found.append(adopter)
    return found


def examine(
    adopters: Sequence[Adopter], run: Run, inbox: Sequence[Message], actor: str | None = None
) -> tuple[Program, Adopt] | Stranded:
    """The first of `adopters` that can adopt the run, or else why the very first cannot."""
    reasons = []
    for adopter in adopters:
        try:
            return adopter.program, adopter.command(run, inbox, actor)
        except Stranded as reason:
            reasons.append(reason)
    return reasons[0] if reasons else Stranded(NEWER)


NEWER = "it is of a newer version than the deployed flow"
