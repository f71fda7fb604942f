"""Random flows, and random things that happen to a run of one, fed straight to the machine."""

import contextlib
import itertools
from typing import Annotated

import attrs
from hypothesis import strategies as st

from stepwell import (
    END,
    START,
    Ask,
    Flow,
    Map,
    Replace,
    Retry,
    Route,
    Sleep,
    Wait,
    activity,
    changed,
    errors,
    reducers,
    refs,
)
from stepwell.machine import Run, decide, plan
from stepwell.machine.commands import Advance, Answer, Release, Report, Resolve, Start, Suspend
from stepwell.machine.messages import ChildOutcome, Message, Outcome, Pending, Signalled, Stop
from stepwell.machine.results import Result
from stepwell.runtime.results import failed, result_of
from stepwell.values import to_stored

NODES = ["a", "b", "c", "d"]
REFUSALS = (errors.QuestionClosed, errors.AlreadyTerminal, errors.UnresolvedEffect)
SIGNALS = ["kept", "unkept"]


@attrs.frozen
class Everything:
    plain: int = 0
    last: Annotated[int, reducers.last()] = 0
    first: Annotated[int | None, reducers.first()] = None
    total: Annotated[int, reducers.sum()] = 0
    recent: Annotated[tuple[int, ...], reducers.append(keep=3)] = ()
    members: Annotated[frozenset[int], reducers.union()] = frozenset()
    table: Annotated[dict[int, int], reducers.merge()] = attrs.Factory(dict)


@activity
def child(n: int) -> int: ...


F = refs(Everything)
GUARDS = [None, None, None, F.total < 6, F.plain != 1, changed(F.recent), ~F.members]
small = st.integers(0, 3)
writes = st.fixed_dictionaries(
    {},
    optional={
        "plain": st.just(1),
        "last": small,
        "first": small | st.just(Replace(None)),
        "total": small | st.builds(Replace, small),
        "recent": st.lists(small, max_size=4),
        "members": st.lists(small, max_size=2),
        "table": st.dictionaries(small, small, max_size=2),
    },
)
parking = {
    "writes": writes,
    "timeout": st.none() | small,
    "unless": st.lists(st.sampled_from(SIGNALS), max_size=1),
}
returns = st.one_of(
    writes,
    st.just(ValueError("boom")),
    st.builds(Route, st.just("side"), writes),
    st.builds(Sleep, small, **parking),
    st.builds(lambda signal, **rest: Wait(signal, **rest), st.sampled_from(SIGNALS), **parking),
    st.builds(Ask, st.just("?"), into=st.just("last"), **parking),
    st.builds(
        Map,
        st.just(child),
        st.lists(small, max_size=3),
        into=st.just("recent"),
        limit=st.sampled_from([None, 1]),
        **parking,
    ),
)


@st.composite
def flows(draw):
    flow = Flow("random", Everything, max_steps=20)
    flow.signal("kept", into=F.total)
    flow.signal("unkept", into=F.last, keep=False)
    nodes, targets = st.sampled_from(NODES), st.sampled_from([*NODES, *NODES, END])
    for number, name in enumerate(NODES):
        options = {
            "retry": Retry(draw(st.integers(1, 3))),
            "effect": draw(st.sampled_from([None, None, None, "once"])),
            "undo": draw(st.sampled_from([None, repr])),
        }
        flow.node(lambda state: None, name=name, **options)
        flow.edge(draw(st.sampled_from([START, *NODES[:number]])), name)
        flow.edge(name, draw(targets), when=draw(st.sampled_from(GUARDS)))
        # Most outcomes have an edge, or few runs would get far.
        for outcome in ("error", "timeout", "side", *SIGNALS):
            if draw(st.integers(0, 9)) < 9:
                flow.edge(name, draw(targets), on=outcome)
    for sources in draw(st.lists(st.lists(nodes, min_size=2, unique=True), max_size=2)):
        flow.edge(sources, draw(targets))
    return flow


happenings = st.lists(
    st.one_of(
        st.tuples(st.just("report"), st.lists(returns, min_size=4, max_size=4)),
        st.tuples(st.just("report"), st.lists(returns | st.just(...), min_size=4, max_size=4)),
        st.tuples(st.just("signal"), st.tuples(st.sampled_from(SIGNALS), small)),
        st.tuples(st.just("answer"), small),
        st.tuples(st.just("tick"), small),
        st.tuples(st.just("child"), small),
        st.tuples(st.sampled_from(["crash", "mend", "mend", "suspend", "cancel"]), small),
    ),
    min_size=20,
    max_size=60,
)


class Play:
    """Drives one run. `carry` gives the run that each decision starts from."""

    def __init__(self, flow, carry):
        self.program, self.carry = flow.compile(), carry
        self.now, self.holder, self.inherited = 0, 1, False
        self.inbox, self.children, self.numbers = [], [], itertools.count()
        self.attempts = []
        """Each task that was attempted."""
        start = Start(to_stored(self.program.state, Everything(), "input"))
        self.moments = [decide(self.program.graph, Run("scope", "id"), start, 0)]

    def happen(self, kind, detail):
        self.run = self.carry(self.moments[-1].run, self.moments)
        with contextlib.suppress(*REFUSALS):
            if command := getattr(self, kind)(detail):
                moment = decide(self.program.graph, self.run, command, self.now)
                self.inherited &= not isinstance(command, Advance)
                self.inbox = [message for message in self.inbox if message not in moment.taken]
                self.children += [started.run.parent for started in moment.children]
                self.moments += [moment] if moment.events else []

    def advance(self, reports=()):
        return Advance(reports, self.inbox, holder=self.holder, inherited=self.inherited)

    def send(self, content):
        self.inbox.append(Message(next(self.numbers), self.now, content))

    def tick(self, seconds):
        self.now += seconds * 1_000_000
        return self.advance()

    def report(self, returns):
        graph, reports = self.program.graph, []
        for task in () if self.inherited else plan(graph, self.run, self.now, self.holder):
            returned = returns[NODES.index(task.visit.node)]
            if isinstance(returned, Exception):
                reports.append(Report(task.visit, failed(task.visit.node, returned)))
            elif returned is not ...:
                result = result_of(graph, self.program, returned, lambda callee: callee)
                reports.append(Report(task.visit, result))
            self.attempts += [task] * (returned is not ...)
        return self.advance(reports)

    def signal(self, detail):
        self.send(Signalled(*detail, "id"))

    def child(self, number):
        if self.children:
            link = self.children.pop(number % len(self.children))
            outcome = Outcome(number) if number else Outcome(failure=errors.Failure("x", "x"))
            self.send(ChildOutcome(link.visit, link.index, outcome, 1, bool(number)))

    def answer(self, number):
        asking = [wait for wait in self.run.waits.values() if wait.question]
        inbox = [Pending(m.at, getattr(m.content, "name", None)) for m in self.inbox]
        wait = asking and asking[number % len(asking)]
        return wait and Answer(wait.question.id, wait.visit, number, inbox)

    def crash(self, _):
        self.holder, self.inherited = self.holder + 1, True

    def cancel(self, number):
        if number > 1:
            self.send(Stop())

    def suspend(self, number):
        return number > 1 and Suspend(reason="hold")

    def mend(self, number):
        stuck = [visit for visit in self.run.visits.values() if visit.stuck]
        return Resolve(stuck[0], Result() if number else None) if stuck else Release()


def play(flow, script, carry=lambda run, moments: run):
    played = Play(flow, carry)
    for happening in script:
        played.happen(*happening)
    return played
