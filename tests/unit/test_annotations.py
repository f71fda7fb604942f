"""How annotations are read, which are refused, and what of them is in a fingerprint."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, Self, TypeVar

import attrs
import pytest
from typing_extensions import TypeAliasType, TypedDict

from stepwell import START, Flow, errors, reducers
from stepwell.testing import Runner
from tests.support.flows import line

T = TypeVar("T")


@attrs.frozen
class Box(Generic[T]):
    item: T


@attrs.frozen
class Crate(Box[list[T]], Generic[T]):
    label: T


@attrs.frozen
class Shipment(Crate[int]):
    pass


class Page(TypedDict, Generic[T]):
    items: list[T]
    next: NotRequired[Page[T]]


class BytePage(Page[bytes]):
    pass


class Link(NamedTuple):
    rest: Self | None


@attrs.frozen
class Item:
    of_the_module: int


@dataclasses.dataclass
class Derived:
    twice: int = dataclasses.field(init=False)


@attrs.define
class Untyped:
    loose = attrs.field()


def holding(annotation):
    state = dataclasses.make_dataclass("Holder", [("x", annotation)])
    return line(lambda state: None, state=state), state


def comes_back(flow, value):
    return repr(Runner([flow]).start(flow, value).result()) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Box[bytes], Box(b"")),
        (Box, Box([1])),
        (Crate[bytes], Crate([b"a"], b"b")),
        (Box[int] | Box[bytes], Box(b"")),
        (Page[bytes], {"items": [], "next": {"items": [b"a"]}}),
        (BytePage, {"items": [b"a"]}),
        (Link, Link(Link(None))),
        (TypeAliasType("Pair", tuple[T, T], type_params=(T,))[bytes], (b"a", b"b")),
    ],
)
def test_generic_and_recursive_types(annotation, value):
    flow, state = holding(annotation)
    assert comes_back(flow, state(value))


def test_a_state_may_inherit_from_a_generic_class():
    flow = line(lambda state: None, state=Shipment)
    assert comes_back(flow, Shipment([1], 2))
    with pytest.raises(errors.InvalidValue, match=r"item\[0\]: expected int"):
        comes_back(flow, Shipment(["1"], 2))


def test_classes_of_a_function_are_found_and_hide_those_of_the_module():
    from datetime import date

    @attrs.frozen
    class Item:
        of_the_function: int

    @dataclasses.dataclass
    class Local:
        class Kind(enum.Enum):
            ONE = 1

        item: Item
        kind: Kind
        parent: Local | None = None
        date: date = None

    flow = Flow("flow", Local)
    flow.edge(START, flow.node(lambda state: None, name="node"))
    parent = Local(Item(1), Local.Kind.ONE, date=date.min)
    assert comes_back(flow, dataclasses.replace(parent, parent=parent))
    with pytest.raises(errors.InvalidFlow, match="which is not defined at run time"):
        line(lambda state: None, state=Local).compile()


NEW_SYNTAX = """
type Log[X] = Annotated[list[X], reducers.append()]
type Term = Leaf[bytes] | Branch

@attrs.frozen
class Leaf[X]:
    item: X

@attrs.frozen
class Branch:
    left: Term

@attrs.frozen
class State:
    log: Annotated[Log[Term], "doc"]
"""

if sys.version_info >= (3, 12):

    def test_the_type_statement(monkeypatch):
        module = type(sys)("new_syntax")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        vars(module).update(attrs=attrs, Annotated=Annotated, reducers=reducers)
        exec(NEW_SYNTAX, vars(module))
        term = module.Branch(module.Leaf(b""))
        flow = line(lambda state: {"log": [term]}, state=module.State)
        assert Runner([flow]).start(flow, module.State([term])).result().log == [term, term]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (complex, "complex cannot be stored: see stepwell.register_type"),
        (Box[list[Exception]], "Exception cannot be stored"),
        (Callable[[int], int], "is not a type that can be stored"),
        (type[int], "type cannot be stored"),
        (Literal[b"a"], "has no JSON form"),
        (Derived, "Derived cannot be rebuilt from its fields"),
        (Untyped, "Untyped.loose: it has no annotation"),
        ("Missing", "names 'Missing', which is not defined"),
        ("1 +", "is invalid"),
        (TypeAliasType("Nested", "list[Nested]"), "only a class or a TypedDict may"),  # noqa: F821
        (Item | attrs.make_class("Item", []), "two members named Item"),
        (list[Item] | list[attrs.make_class("Item", [])], "two members named list[Item]"),
        (list[Literal["a"]] | list[Literal["b"]], "two members named list[Literal]"),
    ],
)
def test_an_annotation_that_cannot_be_stored_is_refused_at_compile(annotation, message):
    with pytest.raises(errors.InvalidFlow) as caught:
        holding(annotation)[0].compile()
    assert message in str(caught.value)


def record(*fields):
    return dataclasses.make_dataclass("Record", fields)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (record(("a", Item), ("b", Link)), record(("b", Link), ("a", Item))),
        (record(("a", int, 1)), record(("a", int, 2))),
        (record(("a", int)), TypedDict("Other", {"a": int})),
        (Item | Link | None, None | Link | Item),
        (Literal["a", 1], Literal[1] | Literal["a"]),
        (enum.Enum("E", {"A": 1, "B": 2}), enum.Enum("E", {"B": 2, "A": 1})),
        (Annotated[list[int], "doc"], TypeAliasType("Numbers", list[int])),
        (
            tuple[Box[list[int]], Box[list[int]]],
            tuple[Box[list[int]], Box[Annotated[list[int], "doc"]]],
        ),
    ],
)
def test_spelling_order_and_defaults_are_not_in_the_fingerprint(one, other):
    assert holding(one)[0].fingerprint == holding(other)[0].fingerprint


def test_descriptors_are_the_same_on_every_python():
    flow, _ = holding(dict[str, Crate[int | None] | Page[bytes] | Link | Literal["a", 1]])
    members = {
        "Crate[int | None]": {"record": 1},
        "Link": {"record": 2},
        "Literal": {"choice": ["a", 1]},
        "Page[bytes]": {"record": 3},
    }
    assert [entry["fields"] for entry in flow.document["records"]] == [
        {"x": {"dict": ["str", {"union": members}]}},
        {"item": {"list": {"optional": "int"}}, "label": {"optional": "int"}},
        {"rest": {"optional": {"record": 2}}},
        {"items": {"list": "bytes"}, "next": {"record": 3}},
    ]
