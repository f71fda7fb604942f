"""From a command to a moment."""

from collections.abc import Sequence
from typing import assert_never

from stepwell.errors import AlreadyTerminal, RevisionConflict, StartConflict
from stepwell.graph.graph import Graph
from stepwell.machine.draft import Draft, RunFailure
from stepwell.machine.gates import ends_admission
from stepwell.machine.lifecycle.adoption import adopt
from stepwell.machine.lifecycle.ending import continue_ending, expire, fail, stop
from stepwell.machine.lifecycle.fork import fork
from stepwell.machine.lifecycle.publishing import refusal_of_recorded, refuse_reports
from stepwell.machine.lifecycle.reports import take_reports
from stepwell.machine.lifecycle.retry import retry_run
from stepwell.machine.lifecycle.suspension import record_mismatch, release, resolve, suspend
from stepwell.machine.lifecycle.takeover import issue_permits, take_over
from stepwell.machine.model import commands as c
from stepwell.machine.model import events as e
from stepwell.machine.model.messages import ChildOutcome, Message, Signalled, Stop
from stepwell.machine.model.moment import Moment
from stepwell.machine.model.results import NodeResult
from stepwell.machine.model.run import MailboxSignal, Run
from stepwell.machine.step.barrier import commit_superstep, record_results
from stepwell.machine.step.children import (
    collect,
    report_to_parent,
    settle_detached,
    start_children,
)
from stepwell.machine.step.routing import begin, conclude
from stepwell.machine.step.waits import drop_unkept, end_waits, take_answer
from stepwell.machine.step.workflow import commit_await
from stepwell.values.shape import Misfit
from stepwell.values.text import same


def decide(graph: Graph, run: Run, command: c.Command, now: int) -> Moment:
    """The moment that `command` makes of `run`. Raises a `StepwellError` to refuse it."""
    if run.ending and not isinstance(command, c.RetryRun):
        raise AlreadyTerminal(f"run {run.id!r} has ended: it is {run.ending}")
    draft = Draft(graph, run, now)
    match command:
        case c.Advance():
            _advance(draft, command)
        case c.Start():
            _start(draft, command)
        case c.Fork():
            fork(draft, command)
        case c.RetryRun():
            retry_run(draft, command)
        case c.Answer():
            take_answer(draft, command)
        case c.Adopt():
            adopt(draft, command)
            _take(draft, command.signals, command.rejections)
            record_mismatch(draft, None)
        case _:
            _intervene(draft, command)
    if run.parent and draft.run.ending:
        draft.messages.append(report_to_parent(graph, draft.run))
    return draft.moment()


def _start(draft: Draft, start: c.Start) -> None:
    if draft.run.revision:
        raise StartConflict(f"run {draft.run.id!r} has started already")
    graph = draft.graph
    origin = graph.name, graph.fingerprint, draft.now
    draft.emit(e.Started(*origin, start.state, None, start.trace, start.options))
    _cross_and_resume(draft, {}, draft.now)
    if draft.run.closing:
        continue_ending(draft, ())


def _advance(draft: Draft, advance: c.Advance) -> None:
    graph = draft.graph
    if advance.messages or advance.rejections:
        _take(draft, advance.messages, advance.rejections)
        if draft.run.ending:
            return
    if advance.mismatch or draft.run.suspensions:
        record_mismatch(draft, advance.mismatch)
    if draft.run.is_overdue(draft.now):
        expire(draft)
    if graph.unkept:
        drop_unkept(draft)  # Drop `keep=False` signals before a new wait can take them.
    reports = advance.reports
    if closed := advance.closed_streams:
        reports = refuse_reports(reports, closed)
        if not draft.run.closing and (failure := refusal_of_recorded(draft.run, closed)):
            fail(draft, RunFailure(failure))
    results = take_reports(draft, reports)
    if advance.inherited or advance.abandoned or graph.once or not advance.reports:
        take_over(draft, advance)

    if draft.run.closing or draft.run.suspensions:
        record_results(draft, results)
    else:
        unseen = advance.left_behind
        _cross_and_resume(
            draft, results, draft.now if unseen is None else min(draft.now, unseen - 1)
        )
    run = draft.run
    if run.closing:
        continue_ending(draft, advance.running)
    if not run.ending and not run.suspensions:
        if run.waits:
            start_children(draft)
        may_need_permits = advance.staying and (graph.once or run.crashes)
        if may_need_permits and not ends_admission(graph, draft.base, run, draft.events):
            issue_permits(draft, advance)


def _take(draft: Draft, messages: Sequence[Message], rejections: c.Rejections | None) -> None:
    draft.taken = messages
    for visit, objection in rejections.answers.items() if rejections else ():
        draft.emit(e.Reopened(visit, objection))
    for message in messages:
        _receive(draft, message)
        if rejections and message.number in rejections.messages:
            draft.emit(e.Dropped(draft.run.last_signal, rejections.messages[message.number]))
        if draft.run.ending:
            return


def _receive(draft: Draft, message: Message) -> None:
    match content := message.content:
        case Signalled():
            name = draft.graph.signal_named(content.name)
            signal = MailboxSignal(name, content.value, message.at, content.id)
            draft.emit(e.Received(draft.run.last_signal + 1, signal))
        case ChildOutcome():
            collect(draft, content, message.at)
        case Stop():
            stop(draft, content)


def _cross_and_resume(draft: Draft, results: dict[str, NodeResult], until: int) -> None:
    """Cross the barrier if all results are in, and then end what waits can end by `until`."""
    try:
        if not draft.run.last_visit:
            if (draft.run.options.at or 0) > draft.now:
                return
            begin(draft)
        elif draft.run.visits:
            commit = commit_await if draft.graph.kind.is_workflow else commit_superstep
            if not commit(draft, results):
                return
        if draft.run.waits:
            end_waits(draft, until)
            settle_detached(draft)
            drop_unkept(draft)
        conclude(draft)
    except RunFailure as error:
        fail(draft, error)


def _intervene(draft: Draft, command: c.Suspend | c.Release | c.Resolve | c.Terminate) -> None:
    run = draft.run
    if command.expected_revision not in (None, run.revision):
        raise RevisionConflict(
            f"run {run.id!r} is at revision {run.revision}, not {command.expected_revision}; "
            "look at it again"
        )
    match command:
        case c.Suspend():
            suspend(draft, "operator", command.reason or "", actor=command.actor)
        case c.Release():
            release(draft, command)
        case c.Resolve():
            resolve(draft, command)
        case c.Terminate():
            stop(draft, Stop(command.reason, command.actor, at_once=True))
        case _:
            assert_never(command)


def repeats_start(graph: Graph, first: e.Started, again: e.Started) -> bool:
    """Whether the start `again` repeats `first`, which an older `graph` may have made.

    Fields that have been added since count with their defaults, and removed ones do not count.
    """
    state = again.state
    if first.flow != graph.name or first.options.origin != again.options.origin:
        return False
    if same(first.state, state):
        return True
    kept = {name: value for name, value in first.state.items() if name in graph.fields}
    try:
        return same(graph.state.check(kept), graph.state.check(state))
    except Misfit:
        return False
