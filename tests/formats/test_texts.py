"""The stored forms that only the PostgreSQL adapter uses, and when a snapshot is worth it."""

import pytest

from stepwell import Failure, errors
from stepwell import format as stored
from stepwell.events import Scheduled
from stepwell.machine import Run
from stepwell.machine.model.messages import ChildOutcome, RunOutcome, Signalled, Stop
from stepwell.machine.model.results import NodeResult
from stepwell.machine.schedules import Schedule, Timing

FAILURE = Failure("code", "message")
SCHEDULE = Schedule("s", "n", "f", "0", {"n": 1}, Timing(every=5), "skip", "all", {"a": "b"}, 1, 9)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("result", NodeResult("side", {"n": [1]}, ("n",), failure=FAILURE)),
        ("outcome", RunOutcome({"n": 1})),
        ("schedule", SCHEDULE),
    ],
)
def test_each_comes_back_or_is_refused(kind, value):
    dump, load = getattr(stored, f"dump_{kind}"), getattr(stored, f"load_{kind}")
    assert load(dump(value)) == value
    for damaged in ("", "7", '{"os": "system"}'):
        with pytest.raises(errors.DecodeError, match=f"stored {kind} is damaged"):
            load(damaged)
    with pytest.raises(errors.NewerFormat, match=f"stored {kind} is in the newer format 99"):
        load('{"format": 99, "novelty": true}')


def test_a_snapshot_and_a_moment_come_back_or_are_refused():
    run, events = Run("scope", "id", 3, state={"n": 1}), [Scheduled("a", 1)]
    for dump, load, value in [
        (stored.dump_snapshot, stored.load_snapshot, run),
        (stored.dump_events, stored.load_events, events),
    ]:
        format, text = dump(value)
        assert (format, load(format, text)) == (1, value)
        for damaged in [(1, "7"), (0, text), ("1", text)]:
            with pytest.raises(errors.DecodeError, match="is damaged"):
                load(*damaged)
        with pytest.raises(errors.NewerFormat) as newer:
            load(99, "{}")
        assert (newer.value.format, "damaged" in str(newer.value)) == (99, False)


@pytest.mark.parametrize(
    "content", [Signalled("go", [1], "id"), Stop("why"), ChildOutcome(1, 2, RunOutcome(3), 1, True)]
)
def test_a_message_comes_back_or_is_refused(content):
    kind, text = stored.dump_content(content)
    assert stored.load_content(kind, text) == content
    for damaged in [("other", text), (kind, "7")]:
        with pytest.raises(errors.DecodeError, match="stored message"):
            stored.load_content(*damaged)
    for any_kind in (kind, "other"):
        with pytest.raises(errors.NewerFormat):
            stored.load_content(any_kind, '{"format": 99}')


def snapshots(size_at, moments=2000):
    cost, taken = stored.LoadCost(), []
    for n in range(moments):
        cost.add("x" * 1000)
        if snapshot := cost.snapshot(Run("scope", "id", state={"text": "x" * size_at(n)})):
            taken.append(n)
            assert stored.LoadCost.of_snapshot(snapshot[1]) == cost
    return taken


def test_a_snapshot_is_taken_only_where_it_halves_a_load():
    assert snapshots(lambda n: 10)[:3] == [26, 53, 80]
    assert snapshots(lambda n: 1000 * n) == []
    assert 3 <= len(snapshots(lambda n: 200_000)) <= 12
