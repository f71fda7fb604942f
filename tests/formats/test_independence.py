"""What is stored depends on no Python name, no class's default and no policy."""

import json
from typing import get_args

import attrs
import pytest

from stepwell.events import Event
from stepwell.format.events import EVENTS
from stepwell.format.layout import Layout
from tests.formats.rewriting import FIXTURES, rewrite
from tests.support.trees import Tree

MODEL = "core/stepwell/machine/model"


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def assert_same_bytes_and_folds(tree):
    assert tree.python("-m", "tests.formats.rewriting").splitlines() == [*map(rewrite, FIXTURES)]


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_every_text_of_a_release_is_written_again_byte_for_byte(folder):
    found = json.loads(rewrite(folder))
    assert (found["changed"], found["count"] > 400) == ([], True)


def test_renaming_classes_and_attributes_changes_no_byte_and_no_fingerprint(tree):
    classes = [cls.__name__ for cls in get_args(Event)] + ["Visit", "OpenWait", "Reducer"]
    attributes = ["is_undo", "undoes", "arrived", "objection", "retry_at", "upgraded", "waited"]
    attributes += ["last_visit", "opened_at", "not_before", "at_once", "keep", "max_delay"]
    names = {name: f"{name}_renamed" for name in classes + attributes}
    tree.rename("core", names)
    tree.rename("tests/formats", names)
    assert tree.python("-c", "from stepwell.events import Scheduled_renamed; print('renamed')")
    assert_same_bytes_and_folds(tree)


def test_changing_a_classs_default_changes_no_byte(tree):
    tree.replace(f"{MODEL}/events.py", "waited: bool = True", "waited: bool = False")
    tree.replace(f"{MODEL}/events.py", "outcome: str = OK", "outcome: str = 'other'")
    assert_same_bytes_and_folds(tree)


def test_tuning_a_policy_changes_no_fold(tree):
    tree.replace(f"{MODEL}/run.py", "ISOLATE_AFTER = 2", "ISOLATE_AFTER = 1")
    tree.replace(f"{MODEL}/run.py", "time = self._work_time()", "time = None")
    assert_same_bytes_and_folds(tree)


def test_every_event_has_a_layout_and_a_layout_has_every_attribute():
    assert {layout.cls for layout in EVENTS.values()} == set(get_args(Event))
    with pytest.raises(TypeError, match=r"disagree about \['added'\]"):
        Layout(attrs.make_class("Grown", ["node", "added"]), node="node")
