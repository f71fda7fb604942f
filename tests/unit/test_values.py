"""What can be stored, in which JSON form, and what is refused."""

import collections
import dataclasses
import decimal
import enum
import json
import math
import pathlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pytest

from stepwell import Ask, Wait, errors, register_type
from stepwell.testing import Runner
from stepwell.values import from_stored
from tests.support.flows import line

PARIS = ZoneInfo("Europe/Paris")
UserId = NewType("UserId", int)


class Colour(enum.StrEnum):
    RED = "red"


class Planet(enum.Enum):
    EARTH = (6e24, 6e6)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: int = 0


@attrs.frozen(kw_only=True)
class Private:
    _secret: str
    renamed: int = attrs.field(alias="other", default=0)


@dataclasses.dataclass(slots=True, kw_only=True)
class Tree:
    children: "list[Tree]" = dataclasses.field(default_factory=list)


@attrs.frozen
class Growing:
    n: int = attrs.field(converter=lambda n: n + 1)


class Said(TypedDict):
    role: Literal["user"]
    text: str


class Replied(TypedDict):
    role: Literal["assistant"]
    text: str
    tokens: NotRequired[int]


class Sum(TypedDict):
    of: "Sum | Product | int"
    op: Literal["+"]


class Product(TypedDict):
    of: "Sum | Product | int"
    op: Literal["*"]


class Seasonal(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=when.month)


class Lossy(str):
    pass


register_type(pathlib.PurePosixPath, stored_as=str, encode=str, decode=pathlib.PurePosixPath)
register_type(Lossy, stored_as=str | None, encode=lambda text: text[:3] or None, decode=Lossy)


def holding(annotation, *nodes):
    """A flow whose state has the one field `x`."""
    state = dataclasses.make_dataclass("Holder", [("x", annotation)])
    flow = line(*nodes or [lambda state: Wait("go")], state=state)
    flow.signal("go")
    return flow


def start(annotation, value, *nodes, by_name=False):
    flow = holding(annotation, *nodes)
    runner = Runner([flow])
    if by_name:
        return runner, runner.start("flow", {"x": value}, id="run")
    return runner, runner.start(flow, flow.compile().state.cls(value), id="run")


STORED = [
    (float, 1, 1),
    (list[float], [math.nan, -math.inf, -0.0], ["nan", "-inf", -0.0]),
    (Decimal, Decimal("1.10"), "1.10"),
    (bytes, b"\x00\xff", "AP8="),
    (UUID, UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (date, date(2024, 2, 29), "2024-02-29"),
    (timedelta, -timedelta(days=1, milliseconds=500), "-P1DT0.5S"),
    (time, time(2, 30, tzinfo=PARIS, fold=1), "02:30:00[Europe/Paris][fold=1]"),
    (datetime, datetime(2024, 1, 1, tzinfo=UTC), "2024-01-01T00:00:00+00:00"),
    # What `datetime.now()` gives for an hour each autumn.
    (datetime, datetime(2024, 10, 27, 2, 30, fold=1), "2024-10-27T02:30:00[fold=1]"),
    *[
        (datetime, datetime(2024, *at, tzinfo=PARIS, fold=fold), f"2024-{text}[Europe/Paris]")
        for at, fold, text in [
            ((10, 27, 2, 30), 0, "10-27T02:30:00+02:00"),
            ((10, 27, 2, 30), 1, "10-27T02:30:00+01:00"),
            ((3, 31, 2, 30), 0, "03-31T02:30:00+01:00"),
            ((3, 31, 2, 30), 1, "03-31T02:30:00+02:00"),
        ]
    ],
    (Colour, Colour.RED, "red"),
    (Planet, Planet.EARTH, "EARTH"),
    (list[Access], [Access.WRITE | Access.READ, Access(0)], [["READ", "WRITE"], []]),
    (Literal[1, True, None], True, True),
    (UserId, UserId(7), 7),
    (Annotated[int, "doc", {"unhashable": []}, int], 7, 7),
    (tuple[int, str], (1, "a"), [1, "a"]),
    (tuple[()], (), []),
    (frozenset[int], frozenset([2, 1]), [1, 2]),
    (dict[int, str], {2: "a", 1: "b"}, {"2": "a", "1": "b"}),
    (dict[Colour, int], {Colour.RED: 1}, {"red": 1}),
    (dict[tuple[int, str], int], {(1, "a"): 1}, {'[1,"a"]': 1}),
    (Mapping[str, Sequence[int]], {"a": [1]}, {"a": [1]}),
    (str | Iterable[Said], [{"role": "user", "text": ""}], [{"role": "user", "text": ""}]),
    (Point, Point(1, 2), {"x": 1, "y": 2}),
    (collections.namedtuple("Bare", "a") | None, None, None),
    (Private, Private(secret="s", other=1), {"_secret": "s", "renamed": 1}),
    (Tree, Tree(children=[Tree()]), {"children": [{"children": []}]}),
    (Any, {"$type": "os.system", "value": [1.0]}, {"$type": "os.system", "value": [1.0]}),
    (pathlib.PurePosixPath, pathlib.PurePosixPath("a/b"), "a/b"),
    (list[int | float | bool | None], [1, 1.0, True, None], [1, 1.0, True, None]),
    (Literal["auto"] | str, "auto", "auto"),
    (Annotated[Literal["a"], "doc"] | Literal["b"], "b", "b"),
    (Annotated[Colour, "doc"] | Colour, Colour.RED, "red"),
    (Colour | str, Colour.RED, {"$type": "Colour", "value": "red"}),
    (float | str, math.inf, {"$type": "float", "value": "inf"}),
    (list[int] | tuple[int, ...], (1,), {"$type": "tuple[int, ...]", "value": [1]}),
    (dict[str, int] | int, {"$type": 1}, {"$type": "dict[str, int]", "value": {"$type": 1}}),
    (
        Said | Replied,
        {"role": "user", "text": "hi"},
        {"$type": "Said", "value": {"role": "user", "text": "hi"}},
    ),
]


@pytest.mark.parametrize(("annotation", "value", "stored"), STORED)
def test_a_value_has_this_stored_form_and_comes_back(annotation, value, stored):
    runner, run = start(annotation, value)
    runner.restart()
    run.signal("go")
    assert repr(run.result().x) == repr(value)
    assert json.dumps(runner.run("flow", "run").result()["x"]) == json.dumps(stored)


REFUSED = [
    (str, None, "x: expected str, got None"),
    (bool, "false", "x: expected bool, got str"),
    (int, True, "x: expected int, got bool"),
    (str, Colour.RED, "x: expected str, got Colour, a subclass"),
    (date, datetime(2024, 1, 1), "x: expected date, got datetime"),
    (Colour, "red", "x: expected one of"),
    (Access, Access(8), "x: this Access does not come back"),
    (list[int], (1,), "x: expected list[int], got tuple"),
    (Point, (1, 2), "x: expected Point, got tuple"),
    (dict[str, int], collections.Counter(), "x: expected dict[str, int], got Counter"),
    (dict[str, list[Point]], {"a": [Point(1, "2")]}, "x['a'][0].y: expected int, got str"),
    (dict[int, int], {"1": 1}, "x['1']: the key does not fit"),
    (set[float], {float("nan"), float("nan")}, "x: two members would become one"),
    (Any, {"a": (1,)}, "x['a']: a tuple would not come back from an Any"),
    (Any, [math.nan], "x[0]: nan would not come back"),
    (str, "\ud83d" + "\ude00", "x: two surrogates"),
    (datetime, datetime(2024, 1, 1, tzinfo=Seasonal()), "x: a Seasonal would lose its rules"),
    (datetime | int, datetime(2024, 1, 1, tzinfo=Seasonal()), "x: a Seasonal would lose"),
    (Said, {"role": "user"}, "x.text: a value is required"),
    (Said | Replied, {"role": "user", "text": 1}, "x.text: expected str, got int"),
    (Said | Replied, {"role": "user", "txt": ""}, "x: there is no field 'txt'"),
    (Growing, Growing(1), "a converter or an initialiser changes the value"),
    (Lossy, Lossy("long"), "x: this Lossy does not come back"),
    (Lossy | None, Lossy(""), "x: Lossy cannot be stored as None"),
    (Lossy | int, None, "x: expected Lossy | int, got None"),
]


@pytest.mark.parametrize(("annotation", "value", "message"), REFUSED)
def test_a_value_that_would_not_come_back_is_refused_with_its_path(annotation, value, message):
    with pytest.raises(errors.InvalidValue) as caught:
        start(annotation, value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("annotation", "given", "value"),
    [
        (float, 1, 1.0),
        (datetime, "2024-01-01T00:00Z", datetime(2024, 1, 1, tzinfo=UTC)),
        (datetime, "2024-01-01T00:00Z[Europe/Paris]", datetime(2024, 1, 1, 1, tzinfo=PARIS)),
        (timedelta, "PT1H30M", timedelta(minutes=90)),
        (set[int], [2, 1, 2], {1, 2}),
        (Point, {"x": 1}, Point(1, 0)),
        (Point | Tree, {"x": 1}, Point(1, 0)),
        (UUID | date, "2024-01-01", date(2024, 1, 1)),
        (Said | Replied, {"role": "user", "text": ""}, {"role": "user", "text": ""}),
    ],
)
def test_a_sender_without_the_code_may_give(annotation, given, value):
    seen = []
    start(annotation, given, seen.append, by_name=True)
    assert repr(seen[0].x) == repr(value)


NONSENSE = [
    (int, "1", "x: expected int"),
    (int, 1.0, "x: expected int"),
    (Decimal, 1.1, "x: expected Decimal as a string"),
    (Decimal, "one", "not a valid Decimal"),
    (bytes, "*", "not a valid bytes"),
    (datetime, "2024-01-01T00:00]", "not a valid datetime"),
    (datetime, "2024-01-01T00:00Z[../etc/passwd]", "not a valid datetime"),
    (datetime, "2024-01-01T00:00Z[Europe]", "not a valid datetime"),
    (timedelta, "P9999999999D", "not a valid timedelta"),
    (Access, ["EXECUTE"], "x[0]: expected one of"),
    (set[Any], [[1]], "unhashable"),
    (dict[int, int], {"one": 1}, "the key does not fit"),
    (dict[Decimal, int], {"1.0": 1, "1.00": 2}, "two keys would become one"),
    (Point, {"x": 1, "__class__": "this.s"}, "there is no field '__class__'"),
    (Point, {"y": 1}, "x.x: a value is required"),
    (Point | Tree, {"$type": "this.s", "value": {}}, "with one of Point | Tree"),
    (list[int] | list[str], [], "fits list[int] and list[str]"),
    (Said | Replied, {"role": "user", "text": 1}, "x.text: expected str"),
    (Said | Replied, {"role": "system", "text": ""}, "fits none of"),
]


@pytest.mark.parametrize(("annotation", "stored", "message"), NONSENSE)
def test_nonsense_is_refused_from_a_sender_and_from_the_store(annotation, stored, message):
    with pytest.raises(errors.InvalidValue) as refused:
        start(annotation, stored, by_name=True)
    with pytest.raises(errors.DecodeError) as damaged:
        from_stored(holding(annotation).compile().state, {"x": stored}, "state")
    assert message in str(refused.value)
    assert message in str(damaged.value)
    assert "this" not in sys.modules


def test_a_deep_discriminated_union_takes_no_exponential_time():
    value = 1
    for _ in range(40):
        value = {"of": value, "op": "+"}
    runner, run = start(Sum | Product, value)
    assert not runner.start("flow", {"x": value}, id="run").created
    assert run.describe().state.x == value


def test_the_threads_decimal_context_changes_nothing():
    with decimal.localcontext(capitals=0, traps=[], prec=1):
        runner, _ = start(Decimal, Decimal("1.25E+30"))
        assert runner.run("flow", "run").describe().state == {"x": "1.25E+30"}
        with pytest.raises(errors.InvalidValue, match="not a valid Decimal"):
            start(Decimal, "one", by_name=True)


def test_a_question_has_the_schema_of_its_field():
    _, run = start(dict[int, Point], {}, lambda state: Ask("Where?", into="x"))
    assert run.questions()[0].schema == {
        "type": "object",
        "propertyNames": {"pattern": "^-?(0|[1-9][0-9]*)$"},
        "additionalProperties": {"$ref": "#/$defs/0"},
        "$defs": {
            "0": {
                "type": "object",
                "properties": {"x": {"type": "integer"}, "y": {"type": "integer", "default": 0}},
                "required": ["x"],
                "additionalProperties": False,
            }
        },
    }


@pytest.mark.parametrize(("cls", "encode"), [(int, str), (list[int], str), (Seasonal, None)])
def test_register_type_refuses_nonsense(cls, encode):
    with pytest.raises(errors.InvalidArgument, match="register_type takes"):
        register_type(cls, stored_as=str, encode=encode, decode=str)
