"""What is stored: how it grows, how it is read, and what damage does."""

import sys

import attrs
import pytest

from stepwell import END, Wait, errors
from stepwell.values.text import dumps
from tests.support.flows import F, State, failure, line, result
from tests.support.waiting import parked, until


def looping(node, *after):
    flow = line(node)
    flow.signal("go")
    flow.edge("n1", "n1", when=F.total < F.n)
    flow.edge("n1", flow.node(*after, name="after") if after else END, otherwise=True)
    return flow


def test_stored_bytes_follow_what_was_written_and_not_what_is_held(db):
    constant, shared = "c" * 2**20, []

    async def append(state):
        shared.append((id(state.text), id(state.trail[0]) if state.trail else None))
        return {"trail": [f"{state.total:1000}"], "total": 1}

    flow = looping(append)
    db.serve([flow])
    for steps in (500, 1000, 2000):
        shared.clear()
        run = db.client().start(flow, State(n=steps, text=constant))
        assert len(result(run).trail) == steps
        stored = db.value(
            "select (select sum(length(events::text)) from moments where run_id = %s)"
            " + (select coalesce(sum(length(run::text)), 0) from snapshots where run_id = %s)",
            *(run.id, run.id),
        )
        assert stored < 2**20 + 1400 * steps
        # A step that decoded the whole state again would see new objects.
        assert len(set(shared[1:])) == 1


@pytest.fixture
def long_parked_run(db):
    flow = looping(lambda state: {"total": 1}, lambda state: Wait("go"))
    db.serve([flow], lease=0.5, poll=0.1)
    run = db.client().start(flow, State(n=400))
    assert parked(run).state.total == 400
    until(lambda: db.sql("select from snapshots where revision > 300"))
    return run


def test_a_snapshot_stands_in_for_the_moments_before_it(db, long_parked_run):
    db.sql("update moments set events = '[1]' where revision < 300")
    long_parked_run.signal("go")
    assert result(long_parked_run).total == 400


@pytest.mark.parametrize("damage", ["format = 99, run = '{}'", "run = '[]'", "revision = 2"])
def test_an_unusable_snapshot_is_folded_again(db, long_parked_run, damage):
    db.sql(f"update snapshots set {damage}")
    assert long_parked_run.describe().state.total == 400
    long_parked_run.signal("go")
    assert result(long_parked_run).total == 400


@pytest.mark.parametrize(
    "damage",
    [
        """update moments set events = '[{"event": "this.Class"}]' where revision = 2""",
        """update moments set events = '[{"event": "finished", "node": 1}]' where revision = 2""",
        "update moments set format = 0 where revision = 2",
        "delete from moments where revision = 2",
    ],
)
def test_a_damaged_history_is_a_decode_error_and_stops_no_other_run(db, damage, caplog):
    flow = line(lambda state: Wait("go"))
    flow.signal("go")
    client = db.client()
    damaged = client.start(flow, State())
    db.worker([flow]).step()
    db.sql(damage)
    damaged.signal("go")
    db.serve([flow])
    until(lambda: "is suspended as damaged" in caplog.text)
    with pytest.raises(errors.DecodeError):
        damaged.describe()
    other = client.start(flow, State())
    other.signal("go")
    assert result(other) == State()


def test_a_value_edited_to_name_a_class_imports_nothing(db):
    @attrs.frozen
    class Holder:
        item: State | list[int] | dict[str, int]

    flow = line(lambda state: None, state=Holder)
    run = db.client().start(flow, Holder([]))
    forged = dumps({"$type": "this.Class", "value": {}})
    db.sql("update moments set events = replace(events::text, '[]', %s)::json", forged)
    db.serve([flow])
    assert failure(run).code == "decode_error"
    with pytest.raises(errors.DecodeError, match=r"state\.item"):
        _ = run.describe().state
    assert "this" not in sys.modules


def test_an_inbox_larger_than_one_moment_is_taken_in_order(db):
    flow = line(lambda state: Wait("item", timeout=0), lambda state: {"trail": [state.text[0]]})
    flow.signal("item", into=F.text)
    flow.edge("n2", "n1")
    flow.edge("n1", END, on="timeout")
    run = db.client().start(flow, State())
    for letter in "abcdef":
        run.signal("item", letter * 3 * 2**20)
    db.serve([flow])
    assert result(run).trail == tuple("abcdef")
    assert db.value("select count(*) from inbox") == 0


def test_a_waiting_run_goes_on_under_a_changed_function_body(db):
    def version(text):
        flow = line(lambda state: Wait("go"), lambda state: {"text": text})
        flow.signal("go")
        return flow

    run = db.client().start(version("old"), State())
    db.worker([version("old")]).step()
    run.signal("go")
    db.serve([version("new")])
    assert result(run).text == "new"
