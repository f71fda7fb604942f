"""Opens waits, picks the one thing that ends each, and ends them between supersteps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import attrs

from stepwell.errors import AlreadyTerminal, Failure, QuestionClosed
from stepwell.graph.graph import ERROR, OK, TIMEOUT, Graph
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.model import events as e
from stepwell.machine.model.commands import Answer
from stepwell.machine.model.results import WaitRequest
from stepwell.machine.model.run import GivenAnswer, MailboxSignal, OpenWait, Run, Visit
from stepwell.machine.step import children, doubts
from stepwell.machine.step.reducing import write
from stepwell.machine.step.routing import resume, route
from stepwell.values.shape import Json


@attrs.frozen
class _Cause:
    """What ends `wait`, and when."""

    wait: OpenWait
    at: int
    kind: Literal["answer", "children", "signal", "deadline"]
    signal: int | None = None

    def arrival(self) -> tuple[int, bool, int, int]:
        return self.at, self.kind == "deadline", self.signal or 0, self.wait.visit


def open_wait(draft: Draft, visit: Visit, request: WaitRequest) -> OpenWait:
    now, question = draft.now, request.question
    ends = [
        (max(deadline.micros + now * deadline.relative, now), outcome, not deadline.relative)
        for deadline, outcome in [(request.sleep, OK), (request.timeout, TIMEOUT)]
        if deadline
    ]
    deadline, outcome, fixed = min(ends) if ends else (None, OK, False)
    if question:
        id = question.id or f"{visit.node}-{visit.number}"
        if _asking(draft.run, id):
            message = f"node {visit.node!r} asked the question {id!r}, which is open already"
            raise RunFailure(Failure("duplicate_question", message, visit.node))
        question = attrs.evolve(question, id=id)
    awaited = request.signals, request.unless, question, request.calls
    return OpenWait(visit.node, visit.number, now, *awaited, deadline, outcome, fixed=fixed)


def _asking(run: Run, id: str) -> OpenWait | None:
    return next((w for w in run.waits.values() if w.question and w.question.id == id), None)


def _takes(graph: Graph, wait: OpenWait, signal: MailboxSignal) -> bool:
    return (
        (signal.name in wait.signals or signal.name in wait.unless)
        and wait.answer is None
        and (wait.deadline is None or signal.at <= wait.deadline)
        and (signal.name not in graph.unkept or signal.at >= wait.opened_at)
    )


def _causes(
    graph: Graph, run: Run, mailbox: Mapping[int, MailboxSignal], until: int
) -> Iterator[_Cause]:
    """The waits that can end, in order of arrival. Deadlines count up to `until`."""
    taken: set[int | None] = set()

    def cause(wait: OpenWait) -> _Cause | None:
        if wait.answer:
            return _Cause(wait, wait.answer.at, "answer")
        found = []
        for number, signal in mailbox.items() if wait.signals or wait.unless else ():
            if number not in taken and _takes(graph, wait, signal):
                found.append(_Cause(wait, max(signal.at, wait.opened_at), "signal", number))
                break
        if wait.children_are_done:
            found.append(_Cause(wait, max(wait.progress.last_at, wait.opened_at), "children"))
        if wait.deadline is not None and wait.deadline <= until:
            found.append(_Cause(wait, wait.deadline, "deadline"))
        return min(found, key=_Cause.arrival, default=None)

    causes = list(filter(None, map(cause, run.waits.values())))
    while causes:
        causes.sort(key=_Cause.arrival)
        first, *rest = causes
        yield first
        taken.add(first.signal)
        renewed = (cause(c.wait) if c.signal and c.signal == first.signal else c for c in rest)
        causes = list(filter(None, renewed))


def end_waits(draft: Draft, until: int) -> None:
    """End the waits that can end, each as its own update.

    A wait is left for the next barrier if it would overwrite a value that the successors of
    another have yet to see, or merge with their visit. So a late worker runs each successor
    as often as a prompt one would, and on the same value.
    """
    graph, fields, nodes = draft.graph, set[str](), set[str]()
    for cause in list(_causes(graph, draft.run, draft.run.mailbox, until)):
        wait, run = cause.wait, draft.run
        outcome, writes, failure = _ending(draft, cause)
        written, exits = {field for field, _ in writes}, graph.exits.get((wait.node, outcome))
        if fields & written or (exits and nodes & exits.targets()):
            return
        if cause.kind == "deadline" and (wait.signals or wait.unless or wait.calls):
            draft.horizon = max(cause.at, draft.horizon or 0)
        if wait.calls and cause.kind != "children":
            children.detach(draft, wait, f"the wait of its parent ended with {outcome!r}")
        before, scheduled = run.state, set(run.visits)
        waited = cause.kind in ("answer", "signal") or cause.at > wait.opened_at
        draft.emit(
            e.Resumed(
                wait.node, wait.visit, outcome, cause.signal, waited or bool(wait.progress.ended)
            )
        )
        try:
            _update(draft, wait, writes, failure)
            if graph.kind.is_workflow:
                resume(
                    draft, wait.node, writes[0][0] if cause.signal and writes else outcome, failure
                )
            else:
                route(draft, wait.node, outcome, before, failure)
        except RunFailure as error:
            error.wait = wait.visit
            raise
        if successors := run.visits.keys() - scheduled:
            nodes |= successors
            fields |= written


def _update(
    draft: Draft, wait: OpenWait, writes: list[tuple[str, Json]], failure: Failure | None
) -> None:
    is_in_doubt = doubts.take_from_children(draft, wait)
    for field, value in writes:
        write(draft, wait.node, {field: value}, ())
    if wait.node in draft.graph.undos and (wait.calls or not wait.forked):
        # The visit is over only now. It counts as failed if its children all did.
        draft.emit(e.Excused(wait.visit))
        if failure:
            children.owe_results(draft, wait)
            if is_in_doubt:
                doubts.give_up_call(draft, wait)
        else:
            draft.emit(e.Owed(wait.node, wait.visit))


def _ending(draft: Draft, cause: _Cause) -> tuple[str, list[tuple[str, Json]], Failure | None]:
    """The wait's outcome, its writes, and the failure behind an `"error"`."""
    wait, graph = cause.wait, draft.graph
    if wait.answer and wait.question:
        return OK, [(wait.question.field, wait.answer.value)], None
    if cause.signal:
        signal = draft.run.mailbox[cause.signal]
        field = graph.signals[signal.name]
        awaited = signal.name in wait.signals and (wait.node, signal.name) not in graph.exits
        return OK if awaited else signal.name, [(field, signal.value)] if field else [], None
    if cause.kind == "children":
        writes, failure = children.results(draft, wait)
        return (ERROR, [], failure) if failure else (OK, writes, None)
    return wait.at_deadline, [], None


def drop_unkept(draft: Draft) -> None:
    graph, run = draft.graph, draft.run
    for number, signal in list(run.mailbox.items()) if graph.unkept else ():
        if signal.name in graph.unkept and not any(
            _takes(graph, wait, signal) for wait in run.waits.values()
        ):
            draft.emit(e.Dropped(number))


def open_question(run: Run, id: str, visit: int | None = None) -> OpenWait:
    """The wait that `id` can still answer, as far as the run alone can tell."""
    if run.ending:
        raise AlreadyTerminal(f"run {run.id!r} has ended and takes no answer")
    wait = _asking(run, id)
    if wait is None or wait.answer or visit not in (None, wait.visit):
        raise QuestionClosed(f"question {id!r} of run {run.id!r} is no longer open")
    return wait


def is_over(graph: Graph, run: Run, wait: OpenWait, now: int) -> bool:
    """Whether the wait's end has come, though no moment has recorded that yet."""
    return any(cause.wait is wait for cause in _causes(graph, run, run.mailbox, now))


def last_asking(
    history: Sequence[e.Event], id: str, visit: int | None
) -> tuple[str, GivenAnswer | None] | None:
    """The field and the standing answer of the last question of that id, if there has been one."""
    waits = [event.wait for event in history if isinstance(event, e.Parked)]
    for event in history:
        waits += event.run.waits.values() if isinstance(event, e.Baseline | e.Forked) else ()
    asking = [w for w in waits if w.question and w.question.id == id and visit in (None, w.visit)]
    if not asking:
        return None
    last = max(reversed(asking), key=lambda wait: wait.visit)
    answer = last.answer
    for event in history:
        if isinstance(event, e.Answered | e.Reopened) and event.visit == last.visit:
            answer = event.answer if isinstance(event, e.Answered) else None
    assert last.question
    return last.question.field, answer


def take_answer(draft: Draft, answer: Answer) -> None:
    run = draft.run
    wait = open_question(run, answer.question, answer.visit)
    unread = {
        run.last_signal + number: MailboxSignal(
            draft.graph.signal_named(pending.signal), None, pending.at, ""
        )
        for number, pending in enumerate(answer.inbox, start=1)
        if pending.signal
    }
    for cause in _causes(draft.graph, run, run.mailbox | unread, draft.now):
        if cause.wait is wait:
            winner = "a signal" if cause.signal else "its timeout"
            raise QuestionClosed(f"question {answer.question!r} was closed by {winner}")
    draft.emit(
        e.Answered(wait.visit, answer.question, GivenAnswer(answer.value, draft.now), answer.actor)
    )
