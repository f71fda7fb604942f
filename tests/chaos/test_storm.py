"""The short form of `make chaos`."""

from tests.chaos.storm import FAULTS, storm


def test_no_promise_is_broken(tmp_path):
    broken, counts = storm(tmp_path, total=1500, seconds=20, pause=0.3, seed=1)
    assert not broken
    assert counts["runs"] == 1500
    assert counts["cancels"]
    assert all(counts.get(fault) for fault in FAULTS)
