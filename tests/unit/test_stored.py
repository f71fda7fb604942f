"""The stored forms that only the PostgreSQL adapter uses, and when a snapshot is worth it."""

import pytest

from stepwell import Failure, errors
from stepwell.machine import Run, stored
from stepwell.machine.messages import ChildOutcome, Outcome, Signalled, Stop
from stepwell.machine.results import Result
from stepwell.machine.schedules import Schedule, Timing

FAILURE = Failure("code", "message")
SCHEDULE = Schedule("s", "n", "f", "0", {"n": 1}, Timing(every=5), "skip", "all", {"a": "b"}, 1, 9)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("result", Result("side", {"n": [1]}, ("n",), failure=FAILURE)),
        ("outcome", Outcome({"n": 1})),
        ("schedule", SCHEDULE),
        ("snapshot", Run("scope", "id", 3, state={"n": 1})),
    ],
)
def test_each_comes_back_or_is_refused(kind, value):
    dump, load = getattr(stored, f"dump_{kind}"), getattr(stored, f"load_{kind}")
    assert load(dump(value)) == value
    for damaged in ("", "7", '{"os": "system"}'):
        with pytest.raises(errors.DecodeError, match=f"stored {kind} is damaged"):
            load(damaged)


@pytest.mark.parametrize(
    "content", [Signalled("go", [1], "id"), Stop("why"), ChildOutcome(1, 2, Outcome(3), 1, True)]
)
def test_a_message_comes_back_or_is_refused(content):
    kind, text = stored.dump_content(content)
    assert stored.load_content(kind, text) == content
    for damaged in [("other", text), (kind, "7")]:
        with pytest.raises(errors.DecodeError, match="stored message"):
            stored.load_content(*damaged)


def snapshots(size_at, moments=2000):
    cost, taken = stored.LoadCost(), []
    for n in range(moments):
        cost.add("x" * 1000)
        if text := cost.snapshot(Run("scope", "id", state={"text": "x" * size_at(n)})):
            taken.append(n)
            assert stored.LoadCost.of_snapshot(text) == cost
    return taken


def test_a_snapshot_is_taken_only_where_it_halves_a_load():
    assert snapshots(lambda n: 10)[:3] == [26, 53, 80]
    assert snapshots(lambda n: 1000 * n) == []
    assert 3 <= len(snapshots(lambda n: 200_000)) <= 12
