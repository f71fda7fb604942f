"""Paths, and the containers of `collections`."""

import dataclasses
import json
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath
from typing import Annotated, Any

import pytest
from annotated_types import Gt
from hypothesis import find

from stepwell import END, START, Call, Flow, Wait, activity, errors, reducers, refs, register_type
from stepwell.testing import Runner
from stepwell.testing.strategies import stored_values
from stepwell.values import by_own_type, converted, from_stored, to_stored
from stepwell.values.annotations import Shapes
from stepwell.values.custom import REGISTRATIONS
from stepwell.values.scalars import SCALARS
from stepwell.values.sizes import screen_size
from tests.support.flows import line


@pytest.fixture(autouse=True)
def no_registrations():
    kept = REGISTRATIONS.copy()
    REGISTRATIONS.clear()
    yield
    REGISTRATIONS.clear()
    REGISTRATIONS.update(kept)


def holding(annotation):
    return dataclasses.make_dataclass("S", [("x", annotation)])


def idle(annotation):
    return line(lambda state: None, state=holding(annotation))


STORED = [
    (Path, Path("/a/b"), "/a/b"),
    (PosixPath, Path("a"), "a"),
    (PurePosixPath, PurePosixPath(), "."),
    (PureWindowsPath, PureWindowsPath("C:/a"), "C:\\a"),
    (PurePath, Path("a"), {"$type": "Path", "value": "a"}),
    (PurePath, PurePath("a"), {"$type": "PurePosixPath", "value": "a"}),
    (Path | str, Path("a"), {"$type": "Path", "value": "a"}),
    (dict[Path, int], {Path("a"): 1}, {"a": 1}),
    (Counter, Counter(b=0, a=-1), {"b": 0, "a": -1}),
    (typing.Counter[int], Counter([7, 7]), {"7": 2}),
    (typing.OrderedDict[str, int], OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
    (defaultdict, defaultdict(None, a=1), {"items": {"a": 1}, "factory": None}),
    (
        typing.DefaultDict[str, set[int]],  # noqa: UP006
        defaultdict(set, a={1}),
        {"items": {"a": [1]}, "factory": "set"},
    ),
    (deque, deque([1]), {"items": [1], "maxlen": None}),
    (typing.Deque[Path], deque([Path("a")], 2), {"items": ["a"], "maxlen": 2}),  # noqa: UP006
]


@pytest.mark.parametrize(("annotation", "value", "stored"), STORED)
def test_a_value_comes_back_from_an_input_a_signal_and_a_child(annotation, value, stored):
    def echo(given):
        return given

    echo.__annotations__ = {"given": annotation, "return": annotation}
    child, state = activity(echo), holding(annotation)
    flow = line(lambda s: Wait("go"), lambda s: Call(child, s.x, into="x"), state=state)
    flow.signal("go", into="x")
    runner = Runner([flow, child])
    run = runner.start(flow, state(value), id="run")
    runner.restart()
    runner.run("flow", "run").signal("go", stored)
    assert repr(run.result().x) == repr(value)
    assert json.dumps(runner.run("flow", "run").result()["x"]) == json.dumps(stored)
    assert flow.document["format"] == 1


@pytest.mark.parametrize(("annotation", "value", "stored"), STORED)
def test_a_value_is_generated_and_is_stored_without_its_annotation(annotation, value, stored):
    untagged = stored["value"] if "$type" in stored else stored
    assert by_own_type(value, "x") == untagged
    shape = Shapes().of(annotation)
    generated = find(stored_values(shape), lambda _: True)
    assert to_stored(shape, from_stored(shape, generated, "x"), "x") == generated


def test_each_path_class_is_a_scalar_with_its_own_name():
    paths = [Path("a"), PurePosixPath("a"), PureWindowsPath("a")]
    shapes = [SCALARS[type(path)] for path in paths]
    assert [s.decode(s.encode(path)) for s, path in zip(shapes, paths, strict=True)] == paths
    assert len({shape.name for shape in SCALARS.values()}) == len(SCALARS)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Path, "a", "x: expected Path, got str"),
        (PurePosixPath, Path("a"), "x: expected PurePosixPath, got PosixPath, a subclass"),
        (Any, Path("a"), "x: a PosixPath would not come back from an Any"),
        (Counter[str], {"a": 1}, "x: expected Counter[str], got dict"),
        (Counter[str], Counter(a=0.5), "x['a']: expected int, got float"),
        (deque[int], [1], "x: expected deque[int], got list"),
        (deque[int], deque([1, "2"]), "x[1]: expected int, got str"),
        (list[defaultdict], [defaultdict(lambda: 1)], "x[0]: the factory <lambda> would not"),
        (deque[Annotated[int, Gt(0)]], deque([0]), "x[0]: 0 breaks the constraint"),
        (Counter[Annotated[int, Gt(0)]], Counter([0]), "x[0]: 0 breaks the constraint"),
        (defaultdict[str, Annotated[int, Gt(0)]], defaultdict(int, a=0), "x['a']: 0 breaks"),
    ],
)
def test_a_value_that_would_not_come_back_is_refused_with_its_path(annotation, value, message):
    state = holding(annotation)
    flow = line(lambda state: None, state=state)
    with pytest.raises(errors.InvalidValue) as caught:
        Runner([flow]).start(flow, state(value))
    assert message in str(caught.value)


@pytest.mark.parametrize("maxlen", [-1, 1, 2**70])
def test_a_signal_whose_maxlen_cannot_be_is_set_aside(maxlen):
    flow = line(lambda state: Wait("go"), state=holding(deque[int]))
    flow.signal("go", into="x")
    run = Runner([flow]).start("flow", {"x": {"items": []}})
    run.signal("go", {"items": [1, 2], "maxlen": maxlen})
    run.signal("go", {"items": [3]})
    assert run.result() == {"x": {"items": [3], "maxlen": None}}


@pytest.mark.parametrize(
    ("annotation", "guard", "passing", "failing"),
    [
        (Path, lambda x: x == Path("a/b"), Path("a//b"), Path("a")),
        (PurePath, lambda x: x == Path("a"), Path("a"), Path("b")),
        (Counter[str], lambda x: x["a"] > 1, Counter("aa"), Counter("b")),
        (OrderedDict[str, int], lambda x: x == {"a": 1}, OrderedDict(a=1), OrderedDict()),
        (deque[int], lambda x: x, deque([0]), deque(maxlen=3)),
        (deque[int] | None, lambda x: x[-1] == 2, deque([1, 2]), None),
        (deque[int] | None, lambda x: x.exists(), deque(), None),
        (deque[int], lambda x: x == deque([1]), deque([1], 5), deque([2])),
        (defaultdict[str, int], lambda x: x, defaultdict(int, a=0), defaultdict(int)),
        (defaultdict[int, int], lambda x: x[3] == 1, defaultdict(int, {3: 1}), defaultdict(int)),
    ],
)
def test_a_guard_sees_the_items(annotation, guard, passing, failing):
    state, passed = holding(annotation), []
    flow = Flow("flow", state)
    flow.edge(START, flow.node(lambda s: passed.append(s.x), name="a"), when=guard(refs(state).x))
    flow.edge(START, END, otherwise=True)
    for value in (passing, failing):
        Runner([flow]).start(flow, state(value)).result()
    assert passed == [passing]


@pytest.mark.parametrize(
    ("annotation", "reducer", "expected"),
    [
        (Counter, reducers.sum(), Counter(a=0, b=2, c=3)),
        (Counter, reducers.merge(), Counter(a=-1, b=1, c=3)),
        (OrderedDict, reducers.merge(), OrderedDict(a=-1, b=1, c=3)),
    ],
)
def test_any_dict_is_folded_into_a_counter_or_an_ordered_dict(annotation, reducer, expected):
    state, seen = holding(Annotated[annotation, reducer]), []
    nodes = [lambda s: {"x": {"b": 1, "a": -1}}, lambda s: {"x": Counter(c=3, b=1)}]
    flow = line(*nodes, lambda s: seen.append(s.x), state=state)
    final = Runner([flow]).start(flow, state(annotation(a=1))).result().x
    assert repr(final) == repr(seen[0]) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Annotated[deque[int], reducers.append()], "a deque is written whole"),
        (Annotated[defaultdict[str, int], reducers.merge()], "a defaultdict is written whole"),
        (Annotated[dict[str, int], reducers.sum()], "timedelta or Counter, not dict"),
    ],
)
def test_a_reducer_that_does_not_fit_is_refused(annotation, message):
    with pytest.raises(errors.InvalidFlow, match=message):
        idle(annotation).compile()


@pytest.mark.parametrize(
    ("annotation", "value", "spoil"),
    [
        (deque[int], deque([1], 2), lambda x: x.append(2)),
        (deque[list[int]], deque([[1]]), lambda x: x[0].append(2)),
        (defaultdict[str, int], defaultdict(int), lambda x: x["a"]),
        (defaultdict[str, list[int]], defaultdict(list, a=[]), lambda x: x["a"].append(1)),
        (Counter[str], Counter("a"), lambda x: x.update("a")),
        (OrderedDict[str, int], OrderedDict(a=1, b=2), lambda x: x.move_to_end("a")),
    ],
)
def test_what_a_node_does_to_its_copy_reaches_no_other(annotation, value, spoil):
    state, seen = holding(annotation), []

    def node(state):
        seen.append(repr(state.x))
        spoil(state.x)

    flow = line(node, node, node, state=state)
    Runner([flow]).start(flow, state(value)).result()
    assert seen == [repr(value)] * 3


def test_an_empty_container_is_a_default_that_a_sender_may_leave_out():
    fields = [(c.__name__, c, dataclasses.field(default_factory=c)) for c in (Counter, deque)]
    flow = line(lambda state: None, state=dataclasses.make_dataclass("S", fields))
    assert Runner([flow]).start("flow", {}).result() == {
        "Counter": {},
        "deque": {"items": [], "maxlen": None},
    }


@pytest.mark.parametrize(
    "value",
    [Path("a" * 200), deque(["a" * 200]), Counter(["a" * 200]), defaultdict(str, a="a" * 200)],
)
def test_a_large_value_is_screened(value):
    screen_size("x", value, 300)
    with pytest.raises(errors.TooLarge):
        screen_size("x", value, 100)


def test_values_are_converted_between_versions_where_nothing_is_lost():
    def convert(old, new, stored):
        shapes = [idle(annotation).compile().graph.fields["x"].shape for annotation in (old, new)]
        return converted(*shapes, stored, "x")

    queue = {"items": [1], "maxlen": 3}
    assert convert(deque[int], deque[int | None], queue) == queue
    assert convert(Counter[str], dict[str, float], {"a": 1}) == {"a": 1}
    assert convert(Path, Path | str, "a") == {"$type": "Path", "value": "a"}
    for old, new, stored in [(deque[int], list[int], queue), (str, Path, "a//b")]:
        with pytest.raises(errors.InvalidValue, match="another type"):
            convert(old, new, stored)


@pytest.mark.parametrize(
    ("cls", "value", "encode", "decode", "stored"),
    [
        (Path, Path("a/b"), lambda path: list(path.parts), lambda p: Path(*p), ["a", "b"]),
        (PurePosixPath, PurePath("a"), lambda path: [str(path)], lambda p: PurePath(*p), ["a"]),
        (deque, deque("a"), list, deque, ["a"]),
        (Counter, Counter("aa"), lambda counts: [*counts.elements()], Counter, ["a", "a"]),
    ],
)
def test_a_registration_keeps_its_stored_form(cls, value, encode, decode, stored):
    register_type(cls, stored_as=list[str], encode=encode, decode=decode)
    assert idle(cls).document["records"][0]["fields"] == {"x": {"custom": {"list": "str"}}}
    assert to_stored(Shapes().of(cls), value, "x") == by_own_type(value, "x") == stored


def test_a_path_that_was_registered_as_its_text_needs_no_registration():
    built_in = idle(Path | int).fingerprint
    register_type(Path, stored_as=str, encode=str, decode=Path)
    assert idle(Path | int).fingerprint == built_in
