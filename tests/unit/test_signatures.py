"""Who gets a `ctx`, whose annotations are read, and what declaring a node again does."""

import dataclasses
import functools
import ssl  # noqa: F401
import sys
from typing import Annotated, Any  # noqa: F401

import pytest

from stepwell import START, Context, Flow, Retry, activity, errors
from stepwell.graph.parts import Body
from stepwell.testing import Runner
from tests.support.flows import State, marks

Ours = Context[str]


@dataclasses.dataclass
class Parcel:
    weight: int


def taking(parameter):
    exec(f"def node(state, {parameter}): ...", names := dict(globals()))
    return names["node"]


@pytest.mark.parametrize(
    "parameter",
    [
        "anything",
        "ctx=None",
        "context: Any = None",
        "given: Context = None",
        "given: Ours | None = None",
        "given: Annotated[Ours, ''] = None",
        "given: 'Ours | None' = None",
        "given: 'Context[ForTypeCheckers]' = None",
        "ctx: 'ForTypeCheckers'",
    ],
)
def test_these_get_the_context(parameter):
    assert Body.of(taking(parameter)).takes_context


@pytest.mark.parametrize(
    "parameter",
    [
        "n=1",
        "given: ssl.SSLContext = None",
        "context: ssl.SSLContext | None = None",
        "ctx: 'ssl.SSLContext' = None",
        "given: 'decimal.Context' = None",
        "given: 'SSLContext' = None",
    ],
)
def test_these_keep_their_defaults(parameter):
    assert not Body.of(taking(parameter)).takes_context


@pytest.mark.parametrize("parameter", ["context: ssl.SSLContext", "context: 'SSLContext' = None"])
def test_these_are_refused(parameter):
    with pytest.raises(errors.InvalidArgument, match="SSLContext"):
        Body.of(taking(parameter))


def weigh(scale: int, parcel: "Parcel", given: "Ours | None" = None) -> "Parcel":
    return Parcel(parcel.weight * scale * given.attempt)


class Scale:
    @dataclasses.dataclass
    class Reading:
        grams: int

    def __call__(self, parcel: "Parcel", given: "Ours | None" = None) -> "Parcel":
        return weigh(2, parcel, given)

    def read(self, parcel: "Parcel") -> "Reading":
        return self.Reading(parcel.weight)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (functools.partial(weigh, 2), Parcel(6)),
        (Scale(), Parcel(6)),
        (functools.partial(Scale()), Parcel(6)),
        (Scale().read, Scale.Reading(3)),
    ],
)
def test_any_callables_annotations_are_resolved(function, expected):
    made = activity(name="weigh")(function)
    assert Runner([made]).start(made, Parcel(3)).result() == expected


DEFERRED = """
@activity
def grow(given: Later, ctx: Context[ForTypeCheckers]) -> list[Later]:
    return [Later(given.n + ctx.attempt)]

@dataclasses.dataclass
class Later:
    n: int

def node(state: ForTypeCheckers, given: Context[ForTypeCheckers] | None = None): ...
"""


def test_annotations_may_name_what_comes_later_or_never():
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    exec(future + DEFERRED, names := dict(globals()))
    grow, later = names["grow"], names["Later"]
    assert Runner([grow]).start(grow, later(1)).result() == [later(2)]
    assert Body.of(names["node"]).takes_context


CELL = """
go = flow.signal("go")

@flow.node
def act(state):
    return {{"n": {}}}

flow.edge(START, act)
flow.edge(act, "last", on=go)
"""


def test_a_cell_that_is_run_again_replaces_its_nodes_and_signals():
    marks(flow := Flow("flow", State), "last")
    notebook, fingerprints = {"flow": flow, "START": START, "__name__": "notebook"}, set()
    for n in (1, 2, 3):
        exec(CELL.format(n), notebook)
        assert Runner([flow]).start(flow, State()).result().n == n
        fingerprints.add(flow.fingerprint)
    assert len(fingerprints) == 1
    with pytest.raises(errors.InvalidArgument, match="already"):
        exec(CELL.format(4), notebook | {"__name__": "another"})


def test_any_other_repeat_is_refused_and_leaves_the_flow_whole():
    marks(flow := Flow("flow", State), "a")
    flow.edge(START, "a")
    with pytest.raises(errors.InvalidArgument, match="has a node 'a' already"):
        flow.node(lambda state: None, name="a")
    assert Runner([flow]).start(flow, State()).result().trail == ("a",)


def test_a_retry_takes_only_exception_classes():
    with pytest.raises(errors.InvalidArgument, match="exception classes"):
        Retry(on=OSError())
