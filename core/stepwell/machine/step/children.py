"""Starts a wait's children, collects how they ended, and stops those that outlive it."""

from collections.abc import Collection
from typing import Any

import attrs

from stepwell.errors import NOT_A_VALUE, ChildFailure, Failure, InvalidValue, TooLarge
from stepwell.graph.graph import Graph
from stepwell.machine.draft import Draft
from stepwell.machine.evolve import fold, with_outcome
from stepwell.machine.model import events as e
from stepwell.machine.model.messages import ChildOutcome, RunOutcome, Stop
from stepwell.machine.model.moment import Moment
from stepwell.machine.model.results import Calls, NodeResult
from stepwell.machine.model.run import (
    CHILD_MARK,
    NO_OPTIONS,
    OpenWait,
    Parent,
    Progress,
    Run,
    StartOptions,
)
from stepwell.machine.step.doubts import give_up_call, take_from_children
from stepwell.machine.step.reducing import preview
from stepwell.values.containers import Items
from stepwell.values.shape import Json, Misfit, Shape
from stepwell.values.text import dumps
from stepwell.values.unions import without_none

_MOST_AT_ONCE = 1_000
"""The most children that one moment starts, so that a large `Map` does not hold up its batch."""


def child_prefix(run: Run, visit: int) -> str:
    """A child's id is this prefix and its index. Its length does not grow with the depth."""
    return f"{CHILD_MARK}{run.key(visit).replace('-', '')}."


def start_children(draft: Draft) -> None:
    run = draft.run
    for wait in list(run.waits.values()):
        count = min(wait.startable, _MOST_AT_ONCE - len(draft.children))
        if count <= 0 or wait.calls is None:
            continue
        ancestors = (*(run.parent.ancestors if run.parent else ()), run.id)
        options = (
            StartOptions(priority=run.options.priority) if run.options.priority else NO_OPTIONS
        )
        prefix, has_undo = child_prefix(run, wait.visit), wait.node in draft.graph.undos
        for index in wait.progress.upcoming(count):
            position, state = wait.calls.inputs[index]
            callee, parent = (
                wait.calls.callees[position],
                Parent(ancestors, wait.visit, index, has_undo),
            )
            trace = wait.calls.trace or run.trace
            events: list[e.Event] = [
                e.Started(callee.flow, callee.fingerprint, draft.now, state, parent, trace, options)
            ]
            events += [e.Scheduled(callee.node, 1)] if callee.node else []
            child = fold(Run(run.scope, f"{prefix}{index}"), [events])
            draft.children.append(Moment(0, events, child, draft.now))
        draft.emit(e.ChildrenStarted(wait.visit, count))


def report_to_parent(graph: Graph, run: Run) -> tuple[str, ChildOutcome]:
    assert run.parent
    outcome, limit = run.outcome(graph.output), graph.max_bytes
    if (size := len(dumps(outcome.output))) > limit:
        message = f"its result takes {size:,} bytes; the limit is {limit:,}"
        outcome, size = RunOutcome(failure=Failure(TooLarge.code, message)), 0
    if outcome.failure and outcome.failure.run_id is None:
        outcome = RunOutcome(failure=attrs.evolve(outcome.failure, run_id=run.id))
    content = ChildOutcome(
        run.parent.visit, run.parent.index, outcome, size, run.ending == "completed"
    )
    return run.parent.ancestors[-1], content


def collect(draft: Draft, child: ChildOutcome, at: int) -> None:
    run = draft.run
    wait = run.waits.get(child.visit) or run.detached[child.visit]
    assert wait.calls
    outcome, size = _usable(draft, wait, wait.calls, child)
    draft.emit(e.ChildEnded(child.visit, child.index, outcome, at, size, child.completed))
    if child.visit in run.detached:
        _settle(draft, child.visit)


def _usable(
    draft: Draft, wait: OpenWait, calls: Calls, child: ChildOutcome
) -> tuple[RunOutcome, int]:
    """What the parent keeps of a child's outcome, and its size."""
    fields, failure = draft.graph.fields, child.outcome.failure
    own = calls.callees[calls.inputs[child.index][0]].into
    if failure is None:
        shapes = [fields[own].write] if own else []
        shapes += [item_shape(fields[calls.into].write)] if calls.into else []
        if not shapes:
            return RunOutcome(), 0
        try:
            outputs = [shape.check(child.outcome.output) for shape in shapes]
        except Misfit as misfit:
            code = InvalidValue.code
            problem = f"does not fit: result{misfit.path}: {misfit.problem}"
        else:
            if wait.progress.size + child.size <= draft.graph.max_bytes:
                return RunOutcome(outputs), child.size
            code, problem = TooLarge.code, f"passes the limit of {draft.graph.max_bytes:,} bytes"
        id = f"{child_prefix(draft.run, wait.visit)}{child.index}"
        failure = Failure(code, f"the result of a child {problem}", wait.node, run_id=id)
    if calls.errors or wait.progress.failed:
        failure = attrs.evolve(failure, traceback="")  # The child's history has it.
    return RunOutcome(failure=failure), 0


def item_shape(write: Shape) -> Shape:
    """The shape of one child's result, in a field that takes the list of them."""
    write = without_none(write)
    return write.item if isinstance(write, Items) else write


def results(draft: Draft, wait: OpenWait) -> tuple[list[tuple[str, Json]], Failure | None]:
    """The writes that the ended children make, and the failure that no field takes."""
    calls, writes = wait.calls, list[tuple[str, Json]]()
    assert calls
    ended = dict(sorted(wait.progress.outcomes(), key=lambda pair: pair[0]))
    failure = next((o.failure for _, o in wait.progress.outcomes() if o.failure), None)
    if draft.graph.kind.is_workflow and calls.into:
        return [
            (calls.into, _collected(draft, wait, calls, ended))
        ], None if calls.errors else failure
    outputs = {index: outcome.output for index, outcome in ended.items() if not outcome.failure}
    for index, output in outputs.items():
        if own := calls.callees[calls.inputs[index][0]].into:
            writes.append((own, output[0]))
    if calls.into:
        keeps_places = type(None) in item_shape(draft.graph.fields[calls.into].write).kinds
        places: Any = range(len(calls.inputs)) if keeps_places else outputs
        writes.append((calls.into, [outputs.get(index, [None])[-1] for index in places]))
    if calls.errors is None:
        return writes, failure
    failures = [ChildFailure(index, o.failure) for index, o in ended.items() if o.failure]
    return [
        *writes,
        (calls.errors, [attrs.asdict(failure, filter=_is_value) for failure in failures]),
    ], None


def _collected(draft: Draft, wait: OpenWait, calls: Calls, ended: dict[int, RunOutcome]) -> Json:
    """For a workflow: each child's flow and how it ended. Its undo needs its input too."""
    children = []
    for index, outcome in ended.items():
        position, state = calls.inputs[index]
        child: Json = {"index": index, "flow": calls.callees[position].flow}
        if outcome.failure:
            child["failure"] = attrs.asdict(outcome.failure) | {
                "standing": [*outcome.failure.standing]
            }
        else:
            child["result"] = outcome.output[-1]
            if wait.node in draft.graph.undos and "input" in state:
                child["input"] = state["input"]
        children.append(child)
    return children


def _is_value(field: "attrs.Attribute[Any]", _: object) -> bool:
    return NOT_A_VALUE not in field.metadata


def owe_results(draft: Draft, wait: OpenWait) -> None:
    """Owe an undo, on the results of the completed children, for a wait that wrote nothing."""
    if wait.node in draft.graph.undos and wait.progress.completed:
        writes = [NodeResult(writes={field: value}) for field, value in results(draft, wait)[0]]
        draft.emit(e.Excused(wait.visit))
        draft.emit(
            e.Owed(wait.node, wait.visit, preview(draft.graph, draft.run, wait.node, *writes)[0])
        )


def without_outcomes(progress: Progress, indexes: Collection[int]) -> Progress:
    """The progress as if the failed children at `indexes` were still running."""
    kept = Progress(progress.started, missing=progress.missing)
    for index, outcome in progress.outcomes():
        if index not in indexes:
            kept = with_outcome(kept, e.ChildEnded(0, index, outcome, progress.last_at))
    return attrs.evolve(kept, completed=progress.completed, size=progress.size)


def stop_children(draft: Draft, wait: OpenWait, stop: Stop) -> None:
    prefix = child_prefix(draft.run, wait.visit)
    draft.messages += [(f"{prefix}{index}", stop) for index in wait.progress.running()]


def detach(draft: Draft, wait: OpenWait, reason: str) -> None:
    """Cancel the children of a wait that is about to end early."""
    draft.emit(e.Detached(wait.visit))
    stop_children(draft, wait, Stop(reason))


def _settle(draft: Draft, visit: int) -> None:
    wait = draft.run.detached[visit]
    if wait.progress.ended == wait.progress.started:
        is_in_doubt = take_from_children(draft, wait)
        owe_results(draft, wait)
        if is_in_doubt:
            give_up_call(draft, wait)
        draft.emit(e.Settled(visit))


def settle_detached(draft: Draft) -> None:
    for visit in list(draft.run.detached):
        _settle(draft, visit)
