import pytest
from hypothesis import strategies as st

from examples.checkout import Bank, Order, checkout
from stepwell.testing import Counterexample, Runner, explore

orders = st.builds(Order, cents=st.integers(1, 10_000))


def pays_for_what_is_shipped(run, bank):
    order = run.describe().state
    charged = [cents for _, cents in bank.charges]
    assert charged == ([order.cents] if order.shipped else [])


def found_in(flow):
    with pytest.raises(Counterexample) as caught:
        explore(flow, inputs=orders, invariant=pays_for_what_is_shipped, resources=Bank)
    print(caught.value)
    with pytest.raises(AssertionError):
        exec(caught.value.snippet, globals() | {"flow": flow, "Runner": Runner})
    return caught.value.story


def test_it_finds_the_double_charge():
    story = found_in(checkout(forgets_key=True))
    assert "'charge'" in story[1]
    assert len(story) <= 6


def test_it_finds_the_missing_refund():
    story = found_in(checkout(forgets_refund=True))
    assert "3 days, 0:00:00 passes" in story
    assert len(story) <= 4


def test_the_mended_saga_passes():
    explore(checkout(), inputs=orders, invariant=pays_for_what_is_shipped, resources=Bank)
