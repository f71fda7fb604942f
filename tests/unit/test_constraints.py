"""Constraints in `Annotated`, lossy registrations, and types of one name."""

import dataclasses
import enum
import math
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Generic, TypeVar

import annotated_types as at
import pydantic
import pytest
from pydantic import Field
from typing_extensions import TypeAliasType, TypedDict

from stepwell import Wait, activity, errors, reducers, register_type
from stepwell.testing import Runner, make_context
from stepwell.values import to_stored
from stepwell.values.annotations import Shapes
from tests.support.flows import failure, line

T = TypeVar("T")
Positive = Annotated[int, Field(gt=0)]


@dataclasses.dataclass
class Item:
    count: Positive


class Entry(TypedDict):
    count: Positive


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


def holding(annotation):
    return dataclasses.make_dataclass("Holder", [("item", annotation)])


def even(number):
    if number % 2:
        raise ValueError("odd")
    return number


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Positive, 1, -5),
        (Positive | None, None, 0),
        (Annotated[int | None, Field(le=3)], None, 4),
        (Positive | str, "a", 0),
        (Positive | Annotated[int, at.Lt(-9)], -10, -1),
        (list[Positive], [1], [1, 0]),
        (tuple[int, Positive], (0, 1), (1, 0)),
        (dict[Positive, int], {1: 0}, {0: 1}),
        (dict[str, frozenset[Positive]], {"a": frozenset([1])}, {"a": frozenset([0])}),
        (TypeAliasType("Many", list[T], type_params=(T,))[Positive], [1], [0]),
        (Item, Item(1), Item(0)),
        (Entry, {"count": 1}, {"count": 0}),
        (Annotated[str, at.Len(1, 2)], "ab", "abc"),
        (Annotated[str, pydantic.StringConstraints(pattern="^a")], "ab", "ba"),
        (Annotated[str, at.Predicate(str.islower)], "a", "A"),
        (Annotated[int, pydantic.AfterValidator(even)], 2, 3),
        (Annotated[float, Field(multiple_of=0.1)], 0.3, 0.35),
        (pydantic.FiniteFloat, 1.0, math.inf),
        (Annotated[Decimal, Field(decimal_places=2)], Decimal("1.500"), Decimal("1.505")),
        (Annotated[Decimal, Field(max_digits=3)], Decimal("100"), Decimal("10.05")),
        (Annotated[datetime, at.Timezone(...)], datetime(1, 2, 3, tzinfo=UTC), datetime(1, 2, 3)),
    ],
)
def test_a_constraint_holds_for_inputs_and_writes(annotation, good, bad):
    state = holding(annotation)
    keeps, breaks = (line(lambda _, v=v: {"item": v}, state=state) for v in (good, bad))
    assert Runner([keeps]).start(keeps, state(good)).result().item == good
    with pytest.raises(errors.InvalidValue, match=r"^input\.item"):
        Runner([keeps]).start(keeps, state(bad))
    assert failure(Runner([breaks]).start(breaks, state(good))).code == "invalid_value"


def test_a_constraint_is_on_what_the_reducer_makes_of_a_write():
    state = holding(Annotated[int, Field(ge=0), reducers.sum()])
    flow = line(lambda _: {"item": -2}, state=state)
    assert Runner([flow]).start(flow, state(2)).result().item == 0
    assert "-1 breaks the constraint ge=0" in failure(Runner([flow]).start(flow, state(1))).message


def test_a_worker_applies_it_to_what_was_sent_without_the_code():
    state = holding(Positive)
    flow = line(lambda _: Wait("set"), state=state)
    flow.signal("set", into="item")
    runner = Runner([flow])
    assert "gt=0" in failure(runner.start("flow", {"item": 0})).message
    run = runner.start("flow", {"item": 1})
    run.signal("set", -5)
    run.signal("set", 5)
    assert run.result() == {"item": 5}


def test_activities_and_streams_keep_theirs():
    @activity
    def less(n: Positive) -> Positive:
        return n - 1

    runner = Runner([less])
    assert runner.start(less, 2).result() == 1
    assert "gt=0" in failure(runner.start(less, 1)).message
    with pytest.raises(errors.InvalidValue):
        runner.start(less, 0)
    with pytest.raises(errors.InvalidValue):
        make_context().publish("counts", 0, Positive)


def test_what_was_stored_before_a_constraint_still_opens():
    old, new = (line(lambda _: None, state=holding(list[item])) for item in (int, Positive))
    runner = Runner([old])
    run = runner.start("flow", {"item": [-5]})
    runner.stream("counts").publish(-5)
    later = runner.run(new, run.id)
    assert later.result().item == later.describe().state.item == [-5]
    assert [item.value for item in runner.stream("counts", Positive).read()] == [-5]


def test_a_constraint_changes_no_fingerprint():
    one, other = (line(lambda _: None, state=holding(list[item])) for item in (int, Positive))
    assert one.fingerprint == other.fingerprint


@pytest.mark.parametrize(
    "annotation", [Box[Positive], Annotated[int, pydantic.AfterValidator(lambda n, info: n)]]
)
def test_one_that_cannot_be_enforced_does_not_compile(annotation):
    with pytest.raises(errors.InvalidFlow, match="field 'item'"):
        line(lambda _: None, state=holding(annotation)).compile()


def test_an_old_pydantic_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(pydantic, "VERSION", "2.9.2")
    model = pydantic.create_model("Model", n=(int, 0))
    with pytest.raises(errors.InvalidFlow, match=r"needs Pydantic 2\.11 or later, not 2\.9\.2"):
        line(lambda _: None, state=holding(model)).compile()


class Array:
    """It compares as NumPy's does: item by item, and with no truth value."""

    def __init__(self, *items, dtype="float"):
        self.items, self.shape, self.dtype = items, (len(items),), dtype

    def _each(self, other, combine):
        return Array(*map(combine, self.items, other.items))

    def __eq__(self, other):
        return self._each(other, lambda a, b: a == b)

    def __ne__(self, other):
        return self._each(other, lambda a, b: a != b)

    def __or__(self, other):
        return self._each(other, lambda a, b: a or b)

    def __and__(self, other):
        return self._each(other, lambda a, b: a and b)

    def __bool__(self):
        raise ValueError("ambiguous")

    def all(self):
        return all(self.items)


def test_a_pair_that_spoils_an_array_is_refused():
    register_type(
        Array,
        stored_as=list[float],
        encode=lambda array: [round(item, 1) for item in array.items[:2]],
        decode=lambda items: Array(*items),
    )
    shape = Shapes().of(Array)
    assert to_stored(shape, Array(1.5, math.nan), "value") == [1.5, "nan"]
    for spoilt in (Array(1.5, 1.55), Array(1.0, 1.0, 1.0), Array(1, dtype="int")):
        with pytest.raises(errors.InvalidValue, match="does not come back"):
            to_stored(shape, spoilt, "value")


@pytest.mark.parametrize("wrap", [lambda cls: cls, lambda cls: cls | int])
def test_a_message_tells_types_of_one_name_apart(wrap):
    def made(module):
        cls = dataclasses.make_dataclass("Order", [])
        cls.__module__ = module
        return cls

    shape = Shapes().of(wrap(made("shop")))
    with pytest.raises(errors.InvalidValue, match=r"expected shop\.Order, got bank\.Order"):
        to_stored(shape, made("bank")(), "value")
    with pytest.raises(errors.InvalidValue, match="defined again"):
        to_stored(shape, made("shop")(), "value")


def test_so_does_one_about_an_enum():
    ours, theirs = (enum.Enum("Colour", "RED", module=module) for module in "ab")
    with pytest.raises(errors.InvalidValue, match=r"expected a\.Colour, got b\.Colour"):
        to_stored(Shapes().of(ours), theirs.RED, "value")
