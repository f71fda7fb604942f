"""Flows whose nodes can be undone."""

import pytest

from stepwell import (
    Flow,
    RunCancelled,
)
from tests.support.flows import State, result


class Saga:
    """Builds a flow whose nodes have undo functions, and records what those see."""

    def __init__(self, name="flow", undone=None):
        self.flow, self.undone = Flow(name, State), [] if undone is None else undone

    def step(self, name, function=None, **options):
        mark = function or (lambda state: {"trail": [name], "text": name})
        return self.flow.node(mark, name=name, **{"undo": self.undo} | options)

    def undo(self, state, ctx):
        self.undone.append((ctx.node, state))

    def order(self):
        return [node for node, _ in self.undone]


def cancelled(run):
    with pytest.raises(RunCancelled) as caught:
        result(run)
    assert run.describe().status == "cancelled"
    return caught.value.failure
