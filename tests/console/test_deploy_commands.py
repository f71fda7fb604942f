"""`stepwell check` and `stepwell adopt`, and what `status` says after a deploy."""

import json

from stepwell import Wait
from tests.support.flows import State, line


def shop(version, *later, **options):
    flow = line(
        lambda s: Wait("go") if s.n else None, *later, settings={"version": version} | options
    )
    flow.signal("go")
    return flow


OLD = shop("1", lambda state: Wait("go"))
SHORTER = shop("2")
NEW = shop("3", repr, upgrade={"1": lambda state: state | {"n": state["n"] * 100}})


def in_euros(state):
    return state | {"n": state["n"] // 100}


def test_a_deploy_from_its_check_to_its_rollback(db, stepwell):
    client = db.client()
    first, _ = client.start(OLD, State(5), id="first"), client.start(OLD, State(), id="second")
    db.worker([OLD]).step()

    checked = stepwell("check", f"{__name__}:SHORTER")
    assert checked.code == 6
    assert checked.out.split("\n")[1].split() == ["flow", "0", "1", "0", "1", "0"]
    assert "1 run of flow: the deployed flow lacks what the run is using: node 'n2'" in checked.out
    assert "such as second" in checked.out
    told = json.loads(stepwell("check", f"{__name__}:SHORTER", "--json").out)
    assert (told["fits"], told["flows"][0]["obstacles"][0]["examples"]) == (
        False,
        [["default", "second"]],
    )
    with db.worker([SHORTER]):
        assert "no live worker's code fits 1 run" in stepwell("status").out
        assert (stepwell("status").code, stepwell("status", "--max-unserved", 1).code) == (6, 0)

    assert "This code fits every run." in stepwell("check", f"{__name__}:NEW").out
    assert stepwell("adopt", f"{__name__}:NEW", "--json").json["flows"][0]["upgraded"] == 2
    assert "with its state converted" in stepwell("show", "first", "--history").out

    back = "adopt", f"{__name__}:OLD", "--back"
    assert "--yes" in stepwell(*back).complaint(2)
    assert "needs a downgrade" in stepwell(*back, "--yes").out
    assert stepwell(*back, "--yes", "--downgrade", f"{__name__}:in_euros").code == 0
    assert (first.describe().fingerprint, first.describe().state.n) == (OLD.fingerprint, 5)
