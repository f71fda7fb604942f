"""Rolling deploys and rollbacks on workers, and `check`, `adopt` and `status`."""

import threading
from datetime import date

import attrs
import pytest

from stepwell import Obstacle, Wait, errors
from stepwell.events import Adopted, Crashed
from stepwell_postgres.store import deploys
from tests.support.flows import State, events, line, result
from tests.support.waiting import DEADLINE, parked, reaching, until

IN_CENTS = {"1": lambda state: state | {"n": state["n"] * 100}}


def shop(version=None, *later, first=lambda state: Wait("go"), state=State, **options):
    settings = {"version": version, **options}
    flow = line(first, *later, state=state, settings=settings)
    flow.signal("go"), flow.signal("set", into="n")
    return flow


def fraud_check(state):
    return {"flag": True}


def park(db, flow, *states, scope="default"):
    runs = db.client(scope=scope).start_many(flow, states)
    while db.worker([flow]).step():
        pass
    return runs


def counts(report):
    names = ["current", "adopted", "upgraded", "suspended", "newer", "running"]
    return {name: getattr(report, name) for name in names if getattr(report, name)}


@pytest.mark.parametrize("versions", [(None, None), ("1", "2")])
def test_a_run_of_newer_clients_waits_for_newer_workers(db, versions):
    old, new = shop(versions[0], upgrade=dict), shop(versions[1], fraud_check)
    client, admin = db.client(), db.admin()
    versions[0] or db.worker([old]).step()  # With no numbers, the store must have seen it first.
    run = client.start(new, State())
    run.signal("go")
    db.serve([old], poll=0.02)
    older = client.start(old, State())
    older.signal("go"), result(older)
    assert db.worker([old]).step() == 0
    assert (run.describe().status, run.describe().unserved, admin.status().unserved) == (
        "ready",
        ("flow",),
        1,
    )
    db.serve([new])
    assert result(run).flag


def test_the_worker_with_the_newest_code_adopts_though_an_older_one_started_later(db):
    [run] = park(db, shop("1"), State(5))
    db.serve([shop("3", fraud_check, upgrade=IN_CENTS)], poll=0.02)
    db.serve([shop("2", upgrade=IN_CENTS)], poll=0.02)
    run.signal("go")
    assert (result(run), len(events(run, Adopted))) == (State(500, flag=True), 1)


def test_check_changes_nothing_and_adopt_does_what_it_says(db, monkeypatch):
    monkeypatch.setattr(deploys, "_BATCH", 2)
    admin, told = db.admin(), []
    new = shop("3", fraud_check, upgrade={"1": lambda s: s | {"n": 100 // s["n"]}, "2": None})
    fine = park(db, shop("1"), *[State(5)] * 3)
    [refused] = park(db, shop("1"), State(0), scope="acme")
    park(db, shop("2"), State(), State())
    [newer] = park(db, shop("4"), State())
    park(db, line(lambda state: None, name="other"), State())
    stored = db.sql("select (select count(*) from moments), (select count(*) from flows)")

    [checked] = admin.check([new], progress=lambda reports: told.append(reports[0].total))
    assert counts(checked) == {"adopted": 2, "upgraded": 3, "suspended": 1, "newer": 1}
    assert (checked.fits, told) == (False, [2, 4, 6])
    assert "ZeroDivisionError" in checked.obstacles[0].reason
    assert [(o.count, o.examples) for o in checked.obstacles] == [
        (1, [("acme", refused.id)]),
        (1, [("default", newer.id)]),
    ]
    assert counts(admin.check([new], scope="acme")[0]) == {"suspended": 1}
    assert db.sql("select (select count(*) from moments), (select count(*) from flows)") == stored

    assert admin.adopt([new], actor="ann") == [checked]
    assert counts(admin.adopt([new])[0]) == {"current": 5, "suspended": 1, "newer": 1}
    assert [(e.upgraded, e.actor) for e in events(fine[0], Adopted)] == [(True, "ann")]
    db.serve([new])
    assert fine[0].describe().status == "waiting"
    fine[0].signal("go")
    assert result(fine[0]) == State(20, flag=True)


def test_adopt_leaves_a_run_that_a_worker_holds_and_takes_one_whose_worker_died(db):
    began, may_return = threading.Event(), threading.Event()
    old = shop("1", first=lambda state: began.set() or (may_return.wait(DEADLINE) and {"n": 1}))
    new, admin = shop("2", first=lambda state: {"n": 2}, upgrade=IN_CENTS), db.admin()
    db.serve([old], lease=600)
    db.callback(may_return.set)
    run = db.client().start(old, State())
    assert began.wait(DEADLINE)
    assert counts(admin.adopt([new])[0]) == {"running": 1}
    with pytest.raises(errors.DefinitionMismatch, match="a worker of an older version is running"):
        db.client().run(new, run.id).signal("set", 5)

    db.sql("update runs set wake_at = now()")
    assert counts(admin.adopt([new])[0]) == {"upgraded": 1}
    may_return.set()
    db.serve([new])
    assert (result(run).n, len(events(run, Crashed))) == (2, 1)


def test_a_signal_in_the_callers_transaction_may_need_the_run_adopted(db):
    [run] = park(db, shop("1"), State(5))
    new, client = shop("2", upgrade=IN_CENTS), db.client()
    with db.connect() as connection:
        client.run(new, run.id).signal("set", 7, conn=connection)
    found = run.describe()
    assert (found.fingerprint, found.state.n, found.unread) == (new.fingerprint, 500, 1)


def test_after_a_rollback_an_operator_moves_runs_back(db):
    grown = attrs.make_class(
        "S", {"note": attrs.field(type=str, default="-")}, (State,), frozen=True, slots=True
    )
    old, admin = shop("1"), db.admin()
    new = shop("1", fraud_check, state=grown)
    db.worker([old]).step()
    plain, noted = park(db, new, grown(), grown(note="gift"))
    db.serve([old], poll=0.02)
    plain.signal("go")
    assert counts(admin.adopt([old])[0]) == {"newer": 2}
    assert counts(admin.check([old], back=True)[0]) == {"adopted": 1, "suspended": 1}
    [report] = admin.adopt([old], back=True)
    assert "field 'note' is gone" in report.obstacles[0].reason
    assert result(db.client().run(old, plain.id)) == State()

    def without_note(state):
        return {name: value for name, value in state.items() if name != "note"}

    assert counts(admin.adopt([old], back=True, downgrade=without_note)[0]) == {"upgraded": 1}
    assert noted.describe().fingerprint == old.fingerprint


def test_a_run_goes_back_past_an_upgrade_only_through_a_downgrade(db):
    old, new, admin = shop("1"), shop("2", upgrade=IN_CENTS), db.admin()
    [run] = park(db, old, State(5))
    admin.adopt([new])
    [report] = admin.adopt([old], back=True)
    reason = "its state has the form that an upgrade gives, so it needs a downgrade"
    assert report.obstacles == [Obstacle(reason, 1, [("default", run.id)])]
    with pytest.raises(errors.InvalidArgument, match="needs back=True"):
        admin.adopt([old], downgrade=dict)
    admin.adopt([old], back=True, downgrade={"2": lambda state: state | {"n": state["n"] // 100}})
    assert run.describe().state.n == 5
    admin.adopt([new])
    assert run.describe().state.n == 500


def test_status_counts_the_runs_that_no_code_fits_before_they_wake(db, monkeypatch):
    def build(*nodes):
        flow = line(lambda state: Wait("go") if state.n else None, *nodes)
        flow.signal("go")
        return flow

    early, late, _ = park(db, build(lambda state: Wait("go")), State(1), State(0), State(0))
    admin = db.admin()
    assert admin.status().unserved == 3
    db.serve([build()], poll=0.02)
    assert (admin.status().unserved, admin.status().unexamined) == (2, 0)
    late.signal("go"), early.signal("go")
    reaching(late, "suspended"), result(early)
    assert admin.status().unserved == 2
    monkeypatch.setattr(deploys, "_MOST_EXAMINED", 0)
    assert (admin.status().unserved, admin.status().unexamined) == (1, 1)


def test_a_schedule_that_newer_code_has_set_starts_no_run_in_older_code(db):
    old, new = (shop(v, first=lambda state: None) for v in "12")
    client = db.client()
    db.serve([old], poll=0.02)
    client.schedule("s").set(new, State(), every=0.01)
    runs = [client.lookup(until(client.runs)[0].id), client.schedule("s").trigger()]
    assert [run.describe().fingerprint for run in runs] == [new.fingerprint] * 2


def test_a_tenant_has_no_say_in_the_order_of_versions(secured, roles):
    first, second = shop("a"), shop("b", fraud_check)
    secured.client(roles.acme, scope="acme").start(second, State())
    run = secured.client(roles.globex, scope="globex").start(first, State(3))
    with secured.worker([first], roles.worker):
        parked(run)
    secured.serve([second], roles.worker, poll=0.02)
    run.signal("go")
    assert result(run).flag


def test_a_tenants_newer_code_may_adopt_its_run_to_send_a_value(secured, roles):
    old, new = shop("1"), shop("2", upgrade=IN_CENTS)
    client = secured.client(roles.acme, scope="acme")
    run = client.start(old, State(5))
    client.run(new, run.id).signal("set", 7)
    assert client.run(new, run.id).describe().fingerprint == new.fingerprint
    assert counts(secured.admin(roles.app).check([new])[0]) == {"current": 1}


@pytest.mark.parametrize("adopter", ["worker", "admin"])
def test_a_signal_that_comes_in_the_course_of_an_adoption_keeps_its_type(db, adopter):
    def build(annotation, **options):
        state = attrs.make_class("S", {"n": attrs.field(type=annotation)}, frozen=True)
        return shop(first=lambda state: Wait("set"), state=state, output="n", **options)

    def upgrade(state):
        run.signal("set", day, id="once")
        return {"n": "none"}

    day = date(2030, 1, 31)
    [run] = park(db, build(date), {"n": "2000-01-01"})
    new = build(date | str, version="2", upgrade={None: upgrade})
    if adopter == "admin":
        assert counts(db.admin().adopt([new])[0]) == {"upgraded": 1}
    else:
        run.signal("go")
    db.serve([new], poll=0.02)
    assert result(db.client().run(new, run.id)) == day
