"""A value that is far too large is refused before it is copied."""

import tracemalloc
from typing import Any

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell import Ask, Call, Wait, activity, errors, register_type
from stepwell.testing import Runner
from stepwell.values.sizes import screen_size
from stepwell.values.text import dumps
from tests.support.flows import State, failure, line


def doubled(wrap):
    value = [1]
    for _ in range(60):
        value = wrap(value)
    return value


ENDLESS = doubled(lambda value: [value, value])


@activity
def echo(value: Any) -> Any:
    return ENDLESS


@pytest.mark.parametrize(
    "make",
    [
        lambda: ENDLESS,
        lambda: doubled(lambda value: {"a": value, "b": value}),
        lambda: "é" * 20_000_000,
        lambda: ["x" * 10**6] * 5000,
        lambda: [10**3000] * 10**5,
    ],
)
def test_an_input_is_refused_in_little_memory(make):
    flow, value = line(lambda state: None), make()
    runner = Runner([flow])
    tracemalloc.start()
    try:
        for target, input in [(flow, State(anything=value)), ("flow", {"anything": value})]:
            with pytest.raises(errors.TooLarge):
                runner.start(target, input)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "node",
    [
        lambda state: {"anything": ENDLESS},
        lambda state: Ask("?", into="n", data=ENDLESS),
        lambda state: Call(echo, ENDLESS),
        lambda state: Call(echo, 1),
        lambda state, ctx: ctx.publish("stream", ENDLESS),
        lambda state, ctx: ctx.emit(ENDLESS),
    ],
)
def test_so_is_whatever_a_node_hands_over(node):
    flow = line(node)
    assert failure(Runner([flow, echo]).start(flow, State())).code == "too_large"


def test_so_are_signals_and_items():
    flow = line(lambda state: Wait("set"))
    flow.signal("set", into="anything")
    runner = Runner([flow])
    with pytest.raises(errors.TooLarge):
        runner.start(flow, State()).signal("set", ENDLESS)
    with pytest.raises(errors.TooLarge):
        runner.stream("stream").publish(ENDLESS)


def test_a_type_that_stores_itself_counts_by_what_it_stores():
    class Blob:
        def __init__(self, text):
            self.text = text

    class Plain(pydantic.BaseModel):
        text: str

    class Packed(Plain):
        @pydantic.field_serializer("text")
        def pack(self, text):
            return text[:1]

    register_type(Blob, stored_as=str, encode=lambda blob: blob.text[:100], decode=Blob)
    text = "x" * 2000
    screen_size("value", [[Blob(text)] * 5, Packed(text=text)], 1000)
    for value in ([Blob(text) for _ in range(50)], Plain(text=text)):
        with pytest.raises(errors.TooLarge):
            screen_size("value", value, 1000)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_nothing_that_fits_is_refused(value):
    screen_size("value", [value, value], len(dumps([value, value])))
