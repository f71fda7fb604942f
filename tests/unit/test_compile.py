"""Declaring and compiling flows."""

import dataclasses
import subprocess
import sys
from typing import Annotated

import attrs
import pytest

from stepwell import END, START, Flow, Retry, activity, errors, reducers, refs
from stepwell.testing import Runner
from tests.support.flows import F, State, line, marks
from tests.support.processes import ROOT


def faults(flow):
    with pytest.raises(errors.InvalidFlow) as caught:
        flow.compile()
    assert all(fault in str(caught.value) for fault in caught.value.faults)
    return caught.value.faults


def test_all_faults_are_reported_at_once():
    @attrs.frozen
    class Bad:
        n: int
        handle: object.__class__
        count: Annotated[str, reducers.sum()]

    def stranger(state): ...
    def twice(state): ...
    def generator(state):
        yield

    B = refs(Bad)
    flow = Flow("bad", Bad, output=B.nothing)
    marks(flow, "a", "b", "island")
    flow.node(twice, name="one"), flow.node(twice, name="two")
    flow.node(generator), flow.node(lambda: None, name="nullary")
    flow.signal("timeout"), flow.signal("s", into=F.n)
    flow.edge(START, ["a", "one", "two", "nullary", generator])
    flow.edge("a", "b", when=B.n > "x")
    flow.edge("a", "b", when=lambda state: True)
    flow.edge("a", "b", when=B.n > 1, otherwise=True)
    flow.edge("a", [stranger, "typo", twice, START])
    flow.edge(["a", "b"], END, on="error")
    flow.edge(["a", "a"], END)
    flow.edge("a", END, on=Flow("other", State).signal("foreign"))
    flow.edge("b", END), flow.edge("b", "a", otherwise=True)

    expected = [
        "field 'handle': type cannot be stored",
        "field 'count': reducers.sum() needs",
        "node 'generator': it is a generator",
        "node 'nullary': it must take (state) or (state, ctx)",
        "signal 'timeout': the name is taken",
        "signal 's': State.n is not a field of Bad",
        "expected int, got str",
        "when= takes a guard",
        "both when= and otherwise=",
        "stranger is not a node",
        "'typo' is not a node",
        "twice is the nodes ['one', 'two']",
        "cannot enter START",
        "joins have only the outcome 'ok'",
        "sources must be different",
        "signal 'foreign' belongs to another flow",
        "otherwise= can never fire",
        "node 'island': no path from START",
        "output: Bad.nothing is not a field",
    ]
    found = faults(flow)
    assert len(found) == len(expected)
    for fault, text in zip(found, expected, strict=True):
        assert text in fault


def test_a_flow_needs_a_class_with_fields_and_a_start():
    assert "attrs class or a dataclass" in faults(Flow("flow", dict))[0]
    assert faults(Flow("flow", State)) == ("no edge leaves START",)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda flow: flow.node(lambda state: None),
        lambda flow: flow.node("name"),
        lambda flow: flow.node(retry=3),
        lambda flow: flow.node(timeout=0),
        lambda flow: flow.edge(START, []),
        lambda flow: Retry(attempts=0),
        lambda flow: Retry(jitter=2),
        lambda flow: Flow("", State),
        lambda flow: activity(name="pay")(lambda cents, currency: None),
        lambda flow: F.n + 1 > 2,
        lambda flow: len(F.trail) > 0,
        lambda flow: F.flag & F.n > 1,
        lambda flow: Runner([], stubs=[print]),
        lambda flow: Runner(flow),
        lambda flow: Runner([line(print), line(repr)]),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(mistake):
    with pytest.raises(errors.InvalidArgument):
        mistake(Flow("flow", State))


def test_a_decorated_node_is_still_the_plain_function():
    def node(state):
        return {"n": 1}

    flow = Flow("flow", State)
    assert flow.node(node) is flow.node(name="other", timeout=1)(node) is node
    assert flow.node(node, name="third")(State()) == {"n": 1}


def sample(*, backwards=False, version=None, guard=F.n > 1, keep=True, **node):
    flow = Flow("flow", State, version=version)
    order = reversed if backwards else list
    for name in order("abc"):
        flow.node(lambda state: None, name=name, **node)
    for name in order(["s", "t"]):
        flow.signal(name, keep=keep)
    for source, target, when in order([(START, ["a", "b"], None), ([*order("ab")], "c", guard)]):
        flow.edge(source, target, when=when)
    return flow


def test_the_fingerprint_ignores_order_settings_defaults_and_the_kind_of_class():
    assert sample().fingerprint == sample(backwards=True, retry=Retry(), timeout=1).fingerprint

    @attrs.frozen
    class One:
        a: int
        b: str | None

    @dataclasses.dataclass
    class Other:
        b: None | str = "x"  # noqa: RUF036
        a: int = 3

    assert line(print, state=One).fingerprint == line(repr, state=Other).fingerprint


def test_the_fingerprint_covers_the_graph_and_follows_changes():
    grown = sample()
    before = grown.fingerprint
    grown.edge("c", END)
    variants = [grown, sample(version="2"), sample(guard=F.n > 2), sample(keep=False)]
    assert len({before, *(flow.fingerprint for flow in variants)}) == 5


def test_the_fingerprint_is_fixed_across_processes_and_releases():
    code = f"from {__name__} import sample; print(sample().fingerprint)"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env={"PYTHONHASHSEED": "7"}, text=True
    )
    assert printed.strip() == sample().fingerprint
    assert printed.startswith("304a3f62df72d998")


def test_mermaid_draws_joins_guards_and_outcomes_and_escapes_names():
    flow = Flow("flow", State)
    marks(flow, "a", 'b"]<x>')
    flow.edge(START, ["a", 'b"]<x>'])
    flow.edge(["a", 'b"]<x>'], END, when=F.flag & (F.n == 1))
    flow.edge("a", "a", on="error")
    assert sorted(flow.outline.mermaid().split("\n    ")) == sorted(
        [
            "flowchart TD",
            "start([START])",
            'n0["a"]',
            'n1["b#34;#93;#60;x#62;"]',
            "finish([END])",
            "start --> n0",
            "start --> n1",
            "j4{{join}}",
            "n0 --> j4",
            "n1 --> j4",
            'j4 -->|"(n == 1 and flag)"| finish',
            'n0 -.->|"on error"| n0\n',
        ]
    )
