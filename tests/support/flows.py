"""A state and some builders that most tests can share."""

from typing import Annotated, Any

import attrs
import pytest

from stepwell import START, Flow, RunFailed, reducers, refs
from tests.support.waiting import DEADLINE


@attrs.frozen
class State:
    n: int = 0
    text: str | None = None
    flag: bool = False
    anything: Any = None
    total: Annotated[int, reducers.sum()] = 0
    trail: Annotated[tuple[str, ...], reducers.append()] = ()


F = refs(State)


def marks(flow, *names):
    """Add nodes that append their names to the trail."""
    for name in names:
        flow.node(lambda state, ctx: {"trail": [ctx.node]}, name=name)


def line(*functions, state=State, name="flow", settings=None, **options):
    """A flow that runs the functions in turn, as the nodes n1, n2 and so on."""
    flow = Flow(name, state, **settings or {})
    nodes = [flow.node(f, name=f"n{i}", **options) for i, f in enumerate(functions, start=1)]
    flow.chain(START, *nodes)
    return flow


def boom(state):
    raise ValueError("boom")


def result(run):
    return run.result(timeout=DEADLINE)


def failure(run):
    with pytest.raises(RunFailed) as caught:
        result(run)
    return caught.value.failure


def events(run, kind):
    return [event for entry in run.history() for event in entry.events if isinstance(event, kind)]
