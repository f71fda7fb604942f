"""From a command to a moment."""

from typing import assert_never

from stepwell.errors import AlreadyTerminal, StartConflict
from stepwell.graph.graph import OK, Graph
from stepwell.graph.parts import START
from stepwell.machine import events as e
from stepwell.machine.barrier import take_reports
from stepwell.machine.commands import Advance, Answer, Command, Start
from stepwell.machine.moment import Draft, Halt, Moment
from stepwell.machine.routing import conclude, route
from stepwell.machine.run import Run
from stepwell.machine.waits import drop_unkept, end_waits, take_answer
from stepwell.values.shape import Json, Misfit
from stepwell.values.text import same


def decide(graph: Graph, run: Run, command: Command, now: int) -> Moment:
    """The moment that `command` makes of `run`. Raises a `StepwellError` to refuse it."""
    draft = Draft(graph, run, now)
    try:
        match command:
            case Advance():
                _advance(draft, command)
            case Start():
                _start(draft, command)
            case Answer():
                take_answer(draft, command)
            case _:
                assert_never(command)
    except Halt as halt:
        draft.emit(e.Failed(halt.failure))
    if isinstance(command, Advance) and command.messages:
        return draft.moment([message.number for message in command.messages])
    return draft.moment()


def _start(draft: Draft, start: Start) -> None:
    if draft.run.revision:
        raise StartConflict(f"run {draft.run.id!r} has started already")
    draft.emit(e.Started(draft.graph.name, draft.graph.fingerprint, draft.now, start.state))
    route(draft, START.value, OK, start.state)
    conclude(draft)


def _advance(draft: Draft, advance: Advance) -> None:
    run = draft.run
    if run.ending:
        raise AlreadyTerminal(f"run {run.id!r} has {run.ending}")
    for message in advance.messages:
        draft.emit(e.Received(run.last_signal + 1, message.signal))
    drop_unkept(draft)  # Before this moment opens waits that they came too early for.
    if not run.visits or take_reports(draft, advance.reports):
        if run.waits:
            unseen = advance.left_behind
            end_waits(draft, draft.now if unseen is None else min(draft.now, unseen - 1))
            drop_unkept(draft)
        conclude(draft)


def repeats_start(graph: Graph, first: e.Started, state: Json) -> bool:
    """Whether a start with `state` repeats `first`, which an older `graph` may have made.

    Fields that have been added since count with their defaults, and removed ones do not count.
    """
    if first.flow != graph.name:
        return False
    if same(first.state, state):
        return True
    kept = {name: value for name, value in first.state.items() if name in graph.fields}
    try:
        return same(graph.state.check(kept), graph.state.check(state))
    except Misfit:
        return False
