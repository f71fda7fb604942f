"""For generated annotations: a value comes back exactly or is refused, with or without the code."""

import dataclasses
import enum
import json
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
from hypothesis import given, reject
from hypothesis import strategies as st

from stepwell import errors
from stepwell.graph.graph import Graph
from stepwell.values import from_outside, from_stored, json_schema, to_stored
from stepwell.values.text import canonical, dumps
from tests.support.examples import examples
from tests.support.flows import line


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Case(NamedTuple):
    annotation: Any
    values: st.SearchStrategy
    hashable: bool = True


WORDS = st.sampled_from(["", "1", "red", "nan", "$type", "value", "2024-01-01", "\0", "\ud800"])
ZONES = st.sampled_from([None, UTC, timezone(timedelta(minutes=-90)), ZoneInfo("Europe/Paris")])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
PATHS = st.text("aB./\\ ", max_size=5)
FACTORIES = [None, list, int, set, dict, float, str, tuple, frozenset, bool, bytes]
LEAVES = [
    Case(type(None), st.none()),
    Case(bool, st.booleans()),
    Case(int, st.integers()),
    Case(float, st.floats() | st.integers()),
    Case(str, WORDS | st.text(max_size=3)),
    Case(bytes, st.binary(max_size=3)),
    Case(Decimal, st.decimals().filter(lambda number: not number.is_snan())),
    Case(UUID, st.uuids()),
    Case(date, st.dates()),
    Case(time, st.times(timezones=ZONES)),
    Case(datetime, st.datetimes(timezones=ZONES)),
    Case(timedelta, st.timedeltas()),
    Case(Path, PATHS.map(Path)),
    Case(PurePosixPath, PATHS.map(PurePosixPath)),
    Case(
        PureWindowsPath, st.sampled_from(["", "C:/a", "c:b", "//host/share/a"]).map(PureWindowsPath)
    ),
    Case(PurePath, PATHS.map(Path) | PATHS.map(PurePath) | st.just(PureWindowsPath("C:/a"))),
    Case(Colour, st.sampled_from(Colour)),
    Case(Access, st.integers(0, 3).map(Access)),
    Case(Literal["red", 1, True], st.sampled_from(["red", 1, True])),
    Case(Any, JSON, hashable=False),
]


@st.composite
def cases(draw, depth=3):
    kinds = ["leaf", "list", "tuple", "set", "dict", "pair", "record", "union", "union"]
    kinds += ["deque", "counter", "ordered", "default"]
    kind = draw(st.sampled_from(kinds)) if depth else "leaf"
    if kind == "leaf":
        return draw(st.sampled_from(LEAVES))
    one = draw(cases(depth - 1))
    items = st.lists(one.values, max_size=3)
    if kind == "tuple":
        return Case(tuple[one.annotation, ...], items.map(tuple), one.hashable)
    if kind == "set" and one.hashable:
        return Case(frozenset[one.annotation], items.map(frozenset))
    if kind == "deque":
        queues = st.builds(deque, items, st.none() | st.integers(0, 4))
        return Case(deque[one.annotation], queues, hashable=False)
    if kind == "counter" and one.hashable:
        counts = st.lists(st.tuples(one.values, st.integers(-1, 2)), max_size=3).map(dict)
        return Case(Counter[one.annotation], counts.map(Counter), hashable=False)
    if kind in ("list", "set"):
        return Case(list[one.annotation], items, hashable=False)
    two = draw(cases(depth - 1))
    pairs, hashable = st.tuples(one.values, two.values), one.hashable and two.hashable
    if kind == "dict" and one.hashable:
        entries = st.lists(pairs, max_size=3).map(dict)
        return Case(dict[one.annotation, two.annotation], entries, hashable=False)
    if kind == "ordered" and one.hashable:
        entries = st.lists(pairs, max_size=3).map(OrderedDict)
        return Case(OrderedDict[one.annotation, two.annotation], entries, hashable=False)
    if kind == "default" and one.hashable:
        entries = st.builds(defaultdict, st.sampled_from(FACTORIES), st.lists(pairs, max_size=3))
        return Case(defaultdict[one.annotation, two.annotation], entries, hashable=False)
    if kind == "union" and Any not in (one.annotation, two.annotation):
        members = one.annotation | two.annotation
        return Case(members, one.values | two.values, hashable)
    if kind == "record":
        name, fields = draw(st.sampled_from("ABCDE")), {"b": one.annotation, "a": two.annotation}
        make = draw(st.sampled_from(MAKERS))
        cls = make(name, fields)
        values = pairs.map(lambda pair: cls(b=pair[0], a=pair[1]))
        return Case(cls, values, hashable and make is not TypedDict)
    return Case(tuple[one.annotation, two.annotation], pairs, hashable)


MAKERS = [
    TypedDict,
    lambda name, fields: NamedTuple(name, list(fields.items())),
    lambda name, fields: dataclasses.make_dataclass(name, fields.items(), frozen=True),
    lambda name, fields: attrs.frozen(type(name, (), {"__annotations__": fields})),
]


def shapes(annotation):
    """The shape that a worker builds, and the one rebuilt from the stored document."""
    flow = line(lambda state: None, state=dataclasses.make_dataclass("S", [("x", annotation)]))
    try:
        program = flow.compile()
    except errors.InvalidFlow as error:
        if "two members named" in str(error):
            reject()
        raise
    graph = Graph(*json.loads(dumps([program.graph.document, program.graph.settings])))
    return program.fields["x"].shape, graph.fields["x"].shape


def exactly(value):
    """Like `repr`, but blind to the order of a set."""
    if isinstance(value, frozenset):
        return f"set{sorted(map(exactly, value))}"
    if isinstance(value, dict):
        entries = [(exactly(key), exactly(item)) for key, item in value.items()]
        return f"{type(value)}{getattr(value, 'default_factory', '')}{entries}"
    if isinstance(value, deque):
        return f"deque{value.maxlen}{[exactly(item) for item in value]}"
    if isinstance(value, list | tuple):
        return f"{type(value)}{[exactly(item) for item in value]}"
    if attrs.has(type(value)) or dataclasses.is_dataclass(value):
        return f"{type(value)}{exactly([value.a, value.b])}"
    return repr(value)


def outcome(convert, shape, value):
    try:
        return canonical(convert(shape, value, "x"))
    except errors.InvalidValue:
        return None


@examples(400)
@given(cases(), st.data())
def test_a_value_comes_back_and_the_rebuilt_shape_agrees(case, data):
    built, rebuilt = shapes(case.annotation)
    value = data.draw(case.values)
    if outcome(to_stored, built, value) is None:
        assert "nan" in repr(value).lower(), "only two NaNs in one set or dict may be refused"
        return
    stored = json.loads(dumps(to_stored(built, value, "x")))
    assert exactly(from_stored(built, stored, "x")) == exactly(value)
    assert json_schema(built) == json_schema(rebuilt)
    checked = outcome(from_outside, rebuilt, stored)
    if checked is None:
        assert repr(value).lower().count("nan") > 1, "keys that are NaN and -NaN are one"
        return
    assert checked == outcome(from_outside, built, stored)
    assert checked == outcome(from_outside, rebuilt, json.loads(checked))
    assert {built.comparable(stored)} == {rebuilt.comparable(stored)}


@examples(250)
@given(cases(2), cases(1), st.data())
def test_a_value_of_another_type_is_refused_or_comes_back(case, other, data):
    built, _ = shapes(case.annotation)
    value = data.draw(other.values)
    stored = outcome(to_stored, built, value) and dumps(to_stored(built, value, "x"))
    assert not stored or exactly(from_stored(built, json.loads(stored), "x")) == exactly(value)


@examples(250)
@given(cases(2), st.lists(JSON, min_size=3, max_size=3))
def test_any_json_is_refused_or_can_be_decoded(case, givens):
    built, rebuilt = shapes(case.annotation)
    for given_json in givens:
        checked = outcome(from_outside, rebuilt, given_json)
        assert checked == outcome(from_outside, built, given_json)
        try:
            from_stored(built, json.loads(checked) if checked else given_json, "x")
        except errors.DecodeError:
            assert checked is None
