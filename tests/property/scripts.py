"""Random flows, and random things that happen to a run of one, fed straight to the machine."""

import contextlib
from typing import Annotated

import attrs
from hypothesis import strategies as st

from stepwell import (
    END,
    START,
    Ask,
    Flow,
    Replace,
    Retry,
    Route,
    Sleep,
    Wait,
    changed,
    errors,
    reducers,
    refs,
)
from stepwell.machine import Run, decide, plan
from stepwell.machine.commands import Advance, Answer, Message, Report, Start
from stepwell.machine.run import Sent
from stepwell.runtime.results import failed, result_of
from stepwell.values import to_stored

NODES = ["a", "b", "c", "d"]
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
)


@st.composite
def flows(draw):
    flow = Flow("random", Everything, max_steps=20)
    flow.signal("kept", into=F.total)
    flow.signal("unkept", into=F.last, keep=False)
    nodes, targets = st.sampled_from(NODES), st.sampled_from([*NODES, *NODES, END])
    for number, name in enumerate(NODES):
        flow.node(lambda state: None, name=name, retry=Retry(draw(st.integers(1, 3))))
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
    ),
    min_size=10,
    max_size=40,
)


def play(flow, script, carry=lambda run, moments: run):
    """The moments of one run. `carry` gives the run that each decision starts from."""
    program = flow.compile()
    graph, now, inbox = program.graph, 0, []
    start = Start(to_stored(program.state, Everything(), "input"))
    moments = [decide(graph, Run("scope", "id"), start, now)]
    for number, (kind, detail) in enumerate(script):
        run = carry(moments[-1].run, moments)
        command = Advance([], inbox)
        if kind == "tick":
            now += detail * 1_000_000
        elif kind == "signal":
            inbox.append(Message(number, Sent(*detail, now, str(number))))
            continue
        elif kind == "report":
            for task in plan(graph, run, now):
                node = task.visit.node
                if isinstance(returned := detail[NODES.index(node)], Exception):
                    command.reports.append(Report(task.visit, failed(node, returned)))
                elif returned is not ...:
                    command.reports.append(Report(task.visit, result_of(program, returned)))
        elif asking := [wait for wait in run.waits.values() if wait.question]:
            wait = asking[detail % len(asking)]
            command = Answer(wait.question.id, wait.visit, detail, inbox)
        with contextlib.suppress(errors.QuestionClosed, errors.AlreadyTerminal):
            moment = decide(graph, run, command, now)
            inbox = [message for message in inbox if message.number not in moment.taken]
            moments += [moment] if moment.events else []
    return moments
