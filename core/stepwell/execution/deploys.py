"""Finds the deployed version of a flow that can adopt a run of another."""

from collections.abc import Iterable, Sequence

from stepwell.errors import printable
from stepwell.execution.results import failed
from stepwell.format import LARGEST_RUN
from stepwell.graph.compiler import Program
from stepwell.graph.graph import Graph
from stepwell.graph.versions import differences
from stepwell.logs import log
from stepwell.machine import Run
from stepwell.machine.lifecycle.adoption import why_not_adoptable
from stepwell.machine.model.commands import Adopt
from stepwell.machine.model.messages import Message
from stepwell.values import read_given, to_stored
from stepwell.values.containers import ANY
from stepwell.values.shape import Json
from stepwell.values.sizes import screen_size
from stepwell.values.text import measure


def examine(
    programs: Iterable[Program], old: Graph, run: Run, inbox: Sequence[Message]
) -> tuple[Program, Adopt] | str:
    """The last listed of `programs` that can adopt the run, or else why the last cannot."""
    reasons = []
    for program in reversed([p for p in programs if p.graph.name == old.name]):
        reason = why_not_adoptable(program.graph, old, run, inbox)
        if reason is None:
            upgrading = bool(differences(old.document, program.graph))
            try:
                upgraded = upgraded_state(program, run.state, upgrading)
                limit = max(program.graph.max_bytes, LARGEST_RUN)
                screen_size("the state", upgraded, limit)
                state = to_stored(program.state, upgraded, "state")
                measure("the state", state, limit)
                return program, Adopt(state, upgrading)
            except (Exception, SystemExit) as error:
                failure = failed(old.name, error).failure
                assert failure
                reason = f"its state could not be upgraded: {failure.type}: {failure.message}"
                log.warning(
                    "run %r: %s\n    %s", run.id, printable(reason), printable(failure.traceback)
                )
        reasons.append(reason)
    log.warning("run %r fits no version of its flow here: %s", run.id, printable(reasons[0]))
    return reasons[0]


def upgraded_state(program: Program, stored: Json, upgrading: bool) -> object:
    """The state object for a state of an older version, with the defaults of added fields."""
    if upgrading and program.upgrade:
        stored = program.upgrade(ANY.decode(stored))
        if type(stored) is program.state.cls:
            return stored
    return read_given(program.state, stored, "state")
