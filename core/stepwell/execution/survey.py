"""Holds code against a store's unfinished runs: what would become of each, and what has."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from stepwell.errors import InvalidArgument
from stepwell.execution.deploys import NEWER, examine, predecessors, successors
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.lineage import Lineage
from stepwell.graph.upgrades import Step, by_version
from stepwell.machine import Moment, Run, decide
from stepwell.machine.lifecycle.adoption import Stranded
from stepwell.machine.model.messages import Message

_MOST_REASONS = 20
_MOST_EXAMPLES = 3
_OTHER_REASONS = "other reasons"


@attrs.define
class Obstacle:
    """Why some runs cannot be adopted. `examples` has the scope and the id of the first few."""

    reason: str
    count: int = 0
    examples: list[tuple[str, str]] = attrs.Factory(list)


@attrs.define
class FlowReport:
    """The unfinished runs of one flow, by what the given code does with them."""

    flow: str
    current: int = 0
    """Of a version that the code has."""
    adopted: int = 0
    upgraded: int = 0
    """Adopted with a state from `upgrade=`. They do not count as `adopted` too."""
    suspended: int = 0
    """That the code does not fit, so that its worker would suspend them."""
    newer: int = 0
    """Of a newer version than the code's, so that its worker would leave them."""
    running: int = 0
    """That `adopt` has left, since a worker holds them."""
    obstacles: list[Obstacle] = attrs.Factory(list)

    @property
    def fits(self) -> bool:
        """Whether a worker with the code would serve every run."""
        return not (self.suspended or self.newer)

    @property
    def total(self) -> int:
        """All the runs that have been counted."""
        moved = self.adopted + self.upgraded
        return self.current + moved + self.suspended + self.newer + self.running


class Survey:
    """One flow's part of a check or an adoption. Each verdict is the one that a worker reaches."""

    def __init__(
        self,
        lineage: Lineage,
        programs: Collection[Program],
        downgrades: Mapping[str, Step | None] | None = None,
        actor: str | None = None,
    ) -> None:
        """With `downgrades`, even none, runs of newer versions are moved back."""
        self._lineage, self._programs = lineage, programs
        self._downgrades, self._actor = downgrades, actor
        self.report = FlowReport(next(iter(programs)).graph.name)
        self._obstacles: dict[str, Obstacle] = {}

    def has(self, fingerprint: str) -> bool:
        return any(program.graph.fingerprint == fingerprint for program in self._programs)

    def leaves(self, old: Graph) -> bool:
        """Whether the runs of this graph are too new to be looked at."""
        return self._downgrades is None and not successors(self._lineage, old, self._programs)

    def count_newer(self, keys: Sequence[tuple[str, str]]) -> None:
        self.report.newer += len(keys)
        self._note(NEWER, keys)

    def count_suspended(self, reason: str, key: tuple[str, str]) -> None:
        self.report.suspended += 1
        self._note(reason, [key])

    def adoption(
        self, old: Graph, run: Run, inbox: Sequence[Message], now: int
    ) -> tuple[Graph, Moment] | None:
        """The moment that moves the run. If there is none, the run has been counted."""
        adopters = successors(self._lineage, old, self._programs)
        if not adopters and self._downgrades is not None:
            adopters = predecessors(self._lineage, old, self._programs, self._downgrades, run)
        found = examine(adopters, run, inbox, self._actor)
        if isinstance(found, Stranded):
            self.count_suspended(str(found), (run.scope, run.id))
            return None
        program, command = found
        return program.graph, decide(program.graph, run, command, now)

    def count_moved(self, moment: Moment) -> None:
        if getattr(moment.events[0], "upgraded", False):
            self.report.upgraded += 1
        else:
            self.report.adopted += 1

    def _note(self, reason: str, keys: Sequence[tuple[str, str]]) -> None:
        # The error of an upgrade may differ from run to run.
        if reason not in self._obstacles and len(self._obstacles) >= _MOST_REASONS:
            reason = _OTHER_REASONS
        if reason not in self._obstacles:
            self._obstacles[reason] = Obstacle(reason)
            self.report.obstacles.append(self._obstacles[reason])
        obstacle = self._obstacles[reason]
        obstacle.count += len(keys)
        obstacle.examples += keys[: _MOST_EXAMPLES - len(obstacle.examples)]


def check_downgrade(back: bool, downgrade: object) -> Mapping[str, Step | None] | None:
    if downgrade is not None and not back:
        raise InvalidArgument("downgrade= needs back=True")
    return by_version("downgrade=", downgrade) if back else None
