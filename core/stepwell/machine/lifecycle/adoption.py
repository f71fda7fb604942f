"""Whether a run can move to another version of its flow."""

from collections.abc import Iterable, Iterator, Sequence

from stepwell.graph.graph import Graph, sources_of
from stepwell.graph.versions import differences
from stepwell.machine.model.messages import Message, Signalled
from stepwell.machine.model.results import Calls, NodeResult, WaitRequest
from stepwell.machine.model.run import OpenWait, Run
from stepwell.values.shape import Json, Misfit


def why_not_adoptable(
    new: Graph, old: Graph, run: Run, inbox: Sequence[Message] = ()
) -> str | None:
    """Why `new` cannot adopt the run, if it cannot."""
    changes = differences(old.document, new)
    if changes and not new.has_upgrade:
        return f"the deployed flow differs, and has no upgrade=: {'; '.join(changes[:10])}"
    if changes and (lacking := sorted(set(_lacking(new, run, inbox)))):
        return f"the deployed flow lacks what the run is using: {'; '.join(lacking[:10])}"
    return None


def can_serve(deployed: Iterable[Graph], old: Graph, run: Run) -> bool:
    return any(why_not_adoptable(new, old, run) is None for new in deployed)


def _lacking(new: Graph, run: Run, inbox: Sequence[Message]) -> Iterator[str]:
    nodes = set(new.document["nodes"])
    waits = run.all_waits()
    used = [*run.visits, *(wait.node for wait in waits)]
    yield from (f"node {node!r}" for node in used if node not in nodes)
    owed = {undo.node for undo in run.pending_undos if undo.owed}
    yield from (f"the undo of node {node!r}" for node in owed - new.undos.keys())
    joins = {join.name for joins in new.joins.values() for join in joins}
    yield from (f"the join of {sources_of(join)}" for join in run.joins.keys() - joins)

    unread = [m.content for m in inbox if isinstance(m.content, Signalled)]
    for name, value in [(s.name, s.value) for s in [*run.mailbox.values(), *unread]]:  # type: ignore[attr-defined]
        if field := new.signals.get(name):
            yield from _misfits(new, field, [value])
    for wait in waits:
        yield from _lacking_for(new, wait)
        if wait.question and wait.answer:
            yield from _misfits(new, wait.question.field, [wait.answer.value])
    for result in filter(None, (visit.result for visit in run.visits.values())):
        yield from _lacking_in(new, result)


def _lacking_in(new: Graph, result: NodeResult) -> Iterator[str]:
    for field, value in result.writes.items():
        yield from _misfits(new, field, [value], whole=field in result.replaced)
    if result.wait:
        yield from _lacking_for(new, result.wait)


def _lacking_for(new: Graph, wait: OpenWait | WaitRequest) -> Iterator[str]:
    yield from (f"signal {s!r}" for s in wait.signals + wait.unless if s not in new.signals)
    calls = wait.calls or Calls((), [])
    fields = [calls.into, calls.errors, *(callee.into for callee in calls.callees)]
    for field in filter(None, [*fields, wait.question.field if wait.question else None]):
        yield from _misfits(new, field, [])


def _misfits(new: Graph, name: str, values: list[Json], *, whole: bool = False) -> Iterator[str]:
    try:
        field = new.fields[name]
        for value in values:
            (field.shape if whole else field.write).check(value)
    except KeyError:
        yield f"field {name!r}"
    except Misfit:
        yield f"a type for field {name!r} that fits a value on its way there"
