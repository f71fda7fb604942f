"""Reducers, and the views that follow their patches without decoding the field again."""

import dataclasses
import decimal
import operator
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Final, NamedTuple

import attrs
import pytest
from typing_extensions import TypeAliasType

from stepwell import START, Flow, Replace, Wait, errors
from stepwell.execution.view import View
from stepwell.reducers import append, first, last, merge, sum, union
from stepwell.testing import Runner
from tests.support.flows import failure, line


class Row(NamedTuple):
    id: int | None
    text: str = ""


class Callable:
    """Metadata of another library."""

    def __call__(self):
        pass


Log = TypeAliasType("Log", Annotated[list[int], append()])


def holder(annotation):
    return dataclasses.make_dataclass("Holder", [("x", annotation)])


def writing(annotation, initial, *writes):
    state = holder(annotation)
    flow = line(*[lambda state, value=value: {"x": value} for value in writes], state=state)
    return Runner([flow]).start(flow, state(initial))


CASES = [
    (Annotated[int, last()], 0, [1, 2], 2),
    (Annotated[int | None, first()], None, [None, 1, 2], 1),
    (Annotated[int | None, first()], None, [1, Replace(2), 3], 2),
    (Annotated[int | None, first()], None, [1, Replace(None), 3], 3),
    (Annotated[int, sum], 1, [2, Replace(10), -1], 9),
    (Annotated[float, sum()], 0, [0.5, 1], 1.5),
    (Annotated[Decimal, sum()], Decimal("1e30"), [Decimal("0.10")], Decimal(f"{10**30}.10")),
    (Annotated[timedelta, sum()], timedelta(0), [timedelta(1)] * 2, timedelta(2)),
    (Annotated[list[int], append()], [1], [(2,), [], {4, 3}], [1, 2, 3, 4]),
    (Annotated[tuple[int, ...], append(keep=2)], (1,), [[2, 3, 4], [5]], (4, 5)),
    (Annotated[tuple[int, ...], append()], (1,), [Replace((7,)), [8]], (7, 8)),
    (Annotated[list[list[int]], append()], [], [[[1]], [[2]]], [[1], [2]]),
    (Annotated[Log, "doc", Callable()], [1], [[2]], [1, 2]),
    (Final[Annotated[list[int], append()]], [1], [[2]], [1, 2]),
    (Annotated[list[int | None], union()], [2], [[1, None, 2, 1], [None]], [2, 1, None]),
    (Annotated[list[Decimal], union()], [Decimal("1.0")], [[Decimal(1)]], [Decimal("1.0")]),
    (Annotated[frozenset[int], union()], frozenset([2]), [[1], {2}], frozenset([1, 2])),
    (
        Annotated[tuple[Row, ...], union(by="id")],
        (Row(1), Row(None), Row(2)),
        [[Row(3), Row(1, "a"), Row(3, "b")]],
        (Row(1, "a"), Row(None), Row(2), Row(3, "b")),
    ),
    (
        Annotated[list[dict[str, Any]], union(by="id")],
        [{"id": 1}],
        [[{"id": 1, "a": 2}]],
        [{"id": 1, "a": 2}],
    ),
    (Annotated[dict[int, str], merge()], {2: "a"}, [{1: "b"}, {}, {2: "c"}], {2: "c", 1: "b"}),
    (Annotated[dict[int, str], merge()], {2: "a"}, [Replace({}), {1: "b"}], {1: "b"}),
    (Annotated[dict[float, str], merge()], {1: "a"}, [{1.0: "b"}], {1: "b"}),
    (
        Annotated[dict[Decimal, int], merge()],
        {Decimal("1.0"): 1},
        [{Decimal("1.00"): 2}],
        {Decimal("1.0"): 2},
    ),
]


@pytest.mark.parametrize(("annotation", "initial", "writes", "expected"), CASES)
def test_writes_fold_alike_with_and_without_a_restart(annotation, initial, writes, expected):
    state, seen = holder(annotation), []
    nodes = [lambda state, value=value: {"x": value} for value in writes]
    flow = line(*nodes, seen.append, lambda state: Wait("go"), seen.append, state=state)
    flow.signal("go")
    runner = Runner([flow])
    with decimal.localcontext(prec=3):
        run = runner.start(flow, state(initial))
    runner.restart()
    run.signal("go")
    assert [repr(state.x) for state in seen] == [repr(expected)] * 2


def test_writes_of_one_superstep_fold_in_the_order_of_their_nodes_names():
    state = holder(Annotated[list[str], append()])
    flow = Flow("flow", state)
    for name in "cab":
        flow.edge(START, flow.node(lambda state, ctx: {"x": [ctx.node]}, name=name))
    assert Runner([flow]).start(flow, state([])).result().x == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("annotation", "initial", "write", "code", "message"),
    [
        (Annotated[list[str], append()], [], "ab", "invalid_value", "expected a list of str to"),
        (Annotated[list[int], append()], [], [1, "2"], "invalid_value", "x[1]: expected int"),
        (Annotated[set[Any], union()], set(), [[1]], "invalid_value", "unhashable"),
        (Annotated[list[Row], union(by="id")], [], [Row(None)], "invalid_value", "x[0].id: union"),
        (Annotated[list[Any], union(by="id")], [], [1], "invalid_value", "x[0].id: union"),
        (Annotated[timedelta, sum()], timedelta.max, timedelta(1), "invalid_write", "of range"),
        (Annotated[Decimal, sum()], Decimal("1e2000"), Decimal(1), "invalid_write", "of range"),
    ],
)
def test_a_write_that_cannot_be_reduced_fails(annotation, initial, write, code, message):
    failed = failure(writing(annotation, initial, write))
    assert (failed.node, failed.code) == ("n1", code)
    assert message in failed.message


def test_a_sender_is_told_of_an_item_without_its_key():
    flow = line(lambda state: Wait("go"), state=holder(Annotated[list[Any], union(by="id")]))
    flow.signal("go", into="x")
    run = Runner([flow]).start("flow", {"x": []})
    with pytest.raises(errors.InvalidValue, match="needs a value"):
        run.signal("go", [{}])


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Annotated[set[int], append()], "needs a list or a tuple"),
        (Annotated[list[int] | None, append()], "needs a list or a tuple"),
        (Annotated[list[int], merge()], "needs a dict"),
        (Annotated[str, sum()], "needs an int"),
        (Annotated[list[Row], union(by="nope")], "items with that field"),
        (Annotated[list[int], operator.add], "a function cannot be a reducer"),
        (Annotated[Log, last()], "more than one reducer"),
        (Annotated[int, sum] | None, "must annotate the whole field"),
        (dict[str, Log], "must annotate the whole field"),
    ],
)
def test_a_reducer_that_does_not_fit_is_refused_at_compile(annotation, message):
    with pytest.raises(errors.InvalidFlow, match=message):
        writing(annotation, None, None)


@attrs.frozen
class Stock:
    left: int = attrs.field(validator=attrs.validators.ge(0))


@pytest.mark.parametrize("stored", [{}, {"left": 1, "more": 2}, {"left": "1"}, {"left": -1}, []])
def test_the_view_of_a_damaged_state_is_a_decode_error(stored):
    program = line(lambda state: None, state=Stock).compile()
    with pytest.raises(errors.DecodeError):
        View(program, stored).state()


def test_a_view_follows_a_state_that_changed_without_a_patch():
    view = View(line(lambda state: None, state=Stock).compile(), {"left": 1})
    assert view.state() == Stock(1)
    assert view.after([], {"left": 2}).state() == Stock(2)
