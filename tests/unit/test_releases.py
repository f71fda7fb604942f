"""`assert_compatible`."""

import attrs
import pytest

from stepwell import START, Flow, errors
from stepwell.testing import assert_compatible, record_release


@attrs.frozen
class Old:
    cents: int


@attrs.frozen
class Grown(Old):
    note: str = ""


@attrs.frozen
class Retyped:
    cents: str


def version(state=Old, node="pay", signal="go", was=(), **options):
    flow = Flow("order", state, **options)
    flow.signal(signal)
    flow.edge(START, flow.node(print, name=node, was=was))
    return flow


@pytest.fixture
def folder(tmp_path):
    record_release(version(), tmp_path / "releases")
    return tmp_path / "releases"


@pytest.mark.parametrize(
    "flows",
    [
        version(),
        version(Grown),
        version(version="2"),
        version(node="charge", was="pay"),
        version(Retyped, upgrade=dict),
        [version(), version(node="x")],
    ],
)
def test_what_adopts_or_still_holds_every_release_passes(folder, flows):
    assert assert_compatible(flows, folder) is None


@pytest.mark.parametrize(
    ("flow", "told"),
    [
        (version(Retyped), "runs whose state does not fit.*field 'cents' has another type"),
        (version(node="charge"), "runs that are at node 'pay'"),
        (version(version="3", upgrade={"2": dict}), "every unfinished run.*no entry"),
        (version(signal="stop", upgrade=dict), "runs that wait for signal 'go'"),
    ],
)
def test_anything_else_says_which_runs_would_be_suspended(folder, flow, told):
    with pytest.raises(AssertionError, match=rf"order-\w+\.json: {told}"):
        assert_compatible(flow, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_document_may_have_been_saved_by_an_editor(folder, encoding):
    [path] = folder.iterdir()
    path.write_text(path.read_text(), encoding, newline="\r\n")
    with pytest.raises(AssertionError, match="has another type"):
        assert_compatible(version(Retyped), folder)


def test_a_check_that_checks_nothing_fails(folder):
    with pytest.raises(AssertionError, match="has no release"):
        assert_compatible(version(), folder / "typo")
    (folder / "notes.json").write_text("{")
    with pytest.raises(errors.InvalidArgument, match=r"notes\.json is not a flow's document"):
        assert_compatible(version(), folder)
