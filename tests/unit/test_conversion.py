"""Which changes of a field's type keep a waiting run's value, and which suspend the run."""

import enum
from datetime import date
from decimal import Decimal
from typing import Any, Literal, NotRequired, TypedDict

import attrs
import pydantic
import pytest

from stepwell import Sleep
from stepwell.testing import Runner, assert_compatible, record_release
from tests.support.flows import line

DAY = date(2030, 1, 31)


def record(name, **fields):
    """Each field is a type, or a type and a default."""
    pairs = {k: v if type(v) is tuple else (v, attrs.NOTHING) for k, v in fields.items()}
    fields = {k: attrs.field(type=t, default=d, kw_only=True) for k, (t, d) in pairs.items()}
    return attrs.make_class(name, fields, frozen=True)


Charge, Refund, Gift = (record(name, cents=int) for name in ("Charge", "Refund", "Gift"))
Note, Wider = record("Note", text=str), record("Charge", cents=int | None, fee=(int, 2))
Flagged, Reflagged = record("R", dry=(bool, True)), record("R", simulate=(bool, False))
Empty = record("R")
Colour = enum.Enum("Colour", {"RED": "red"})
Colours = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})


@attrs.frozen
class Tree:
    leaf: int
    branches: "tuple[Tree, ...]" = ()


@attrs.frozen
class Forest:
    leaf: int | str
    branches: "tuple[Forest, ...]" = ()


class Sparse(TypedDict):
    a: NotRequired[int]


class Dense(TypedDict):
    a: int


Model = pydantic.create_model("Model", n=(int, ...))
Grown = pydantic.create_model("Model", n=(int | None, ...), tags=(list[str], []))

WIDENED = [
    (int, float, 5, 5),
    (int, int | None, 5, 5),
    (int, int | str, 5, 5),
    (int, float | str, 5, 5),
    (int, Any, 5, 5),
    (date, date | str, DAY, DAY),
    (date | None, date | str | None, None, None),
    (date | int, date | int | str, DAY, DAY),
    (Literal["a"], Literal["a", "b"], "a", "a"),
    (Literal["a"] | int, Literal["a", "b"] | int, "a", "a"),
    (Literal["a"], str, "a", "a"),
    (Colour, Colours, Colour.RED, Colours.RED),
    (list[date], tuple[date | str, ...], [DAY], (DAY,)),
    (list[int], Any, [1], [1]),
    (set[int], list[int], {1}, [1]),
    (tuple[int, int], tuple[int, ...], (1, 2), (1, 2)),
    (dict[int, date], dict[int | str, date | str], {1: DAY}, {1: DAY}),
    (dict[str, int], dict[str | int, int], {"1": 1}, {"1": 1}),
    (Charge, Wider, Charge(cents=1), Wider(cents=1)),
    (Charge, Charge | Note, Charge(cents=1), Charge(cents=1)),
    (Charge | Refund, Charge | Refund | Gift, Refund(cents=1), Refund(cents=1)),
    (Tree, Forest, Tree(1, (Tree(2),)), Forest(1, (Forest(2),))),
    (Dense, Sparse, {"a": 1}, {"a": 1}),
    (Model, Grown, Model(n=1), Grown(n=1)),
]
BY_VALUE = [
    (int | None, int, 5, None),
    (int | str, int, 5, "5"),
    (float, int, 5, 5.5),
    (str, Literal["a"], "a", "b"),
    (Any, int, 5, "5"),
    (Any, list[int], [5], ["5"]),
    (list[int], tuple[int, int], [1, 2], [1]),
    (list[int], set[int], [], [1, 1]),
    (Sparse, Dense, {"a": 1}, {}),
    (Charge | Refund, Charge | Gift, Charge(cents=1), Refund(cents=1)),
    (Note, Empty, Note(text=""), Note(text="kept")),
    (Flagged, Empty, Flagged(), Flagged(dry=False)),
]
REFUSED = [
    (str, Decimal, "5"),
    (str, date, "2030-01-31"),
    (str, float, "inf"),
    (float, str, float("inf")),
    (date, str, DAY),
    (date, Any, DAY),
    (Any, date, "2030-01-31"),
    (bool, int, True),
    (Charge, Charge | Refund, Charge(cents=1)),
    (Charge | Refund, Charge, Refund(cents=1)),
    (Charge, Note, Charge(cents=1)),
    (Flagged, Reflagged, Flagged()),
]


def version(annotation):
    return line(lambda state: Sleep(1), state=record("State", x=annotation))


def after_deploy(old, new, value):
    runner = Runner([flow := version(old)])
    runner.start(flow, flow._parts.state(x=value), id="r")
    runner.restart([flow := version(new)])
    runner.advance(1)
    return runner.run(flow, "r").describe()


@pytest.mark.parametrize(("old", "new", "value", "expected"), WIDENED, ids=repr)
def test_a_widened_type_keeps_every_value(old, new, value, expected, tmp_path):
    found = after_deploy(old, new, value)
    assert (found.status, found.state.x, type(found.state.x)) == (
        "completed",
        expected,
        type(expected),
    )
    record_release(version(old), tmp_path)
    assert_compatible(version(new), tmp_path)


@pytest.mark.parametrize(("old", "new", "fits", "misfits"), BY_VALUE, ids=repr)
def test_a_narrowed_type_keeps_the_values_that_lose_nothing(old, new, fits, misfits, tmp_path):
    statuses = [after_deploy(old, new, value).status for value in (fits, misfits)]
    assert statuses == ["completed", "suspended"]
    record_release(version(old), tmp_path)
    with pytest.raises(AssertionError, match="field 'x"):
        assert_compatible(version(new), tmp_path)


@pytest.mark.parametrize(("old", "new", "value"), REFUSED, ids=repr)
def test_json_that_only_looks_alike_is_not_reinterpreted(old, new, value):
    assert "its state does not fit" in after_deploy(old, new, value).suspension.reason
