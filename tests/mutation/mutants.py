"""Runs mutmut over `machine` in a copy of the tree, with the tests that need no database.

Drawing examples takes far longer than playing them, so the model's are drawn once, beforehand.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from hypothesis import given

from tests.property.scripts import happenings
from tests.property.specs import specs
from tests.support.examples import examples

ROOT = Path(__file__).parents[2]
TREE = ROOT / ".stepwell/mutation"
# They need a server or another process, read the source, wait in real time, or have backslashes in
# their ids, which mutmut cannot select.
LEFT_OUT = [
    "postgres",
    "processes",
    "traceback",
    "purity",
    "error_table",
    "times_out",
    "1500",
    "500_runs",
    "test_exploration.py",
    "stored_form",
    "awkward",
]
SETTINGS = """
[tool.mutmut]
source_paths = ["stepwell"]
only_mutate = ["stepwell/machine/*"]
also_copy = ["examples", "docs", "cases.json"]
disable_mutation_types = ["string.wrap", "string.lower", "string.upper"]
timeout_multiplier = 3
use_git_change_detection = false
pytest_add_cli_args = ["--import-mode=importlib", "-p", "no:xdist", "-p", "no:stepwell", "-k", "{}"]
pytest_add_cli_args_test_selection = ["tests/unit", "tests/contract", "tests/test_cases.py"]
""".format(" and ".join(f"not {word}" for word in LEFT_OUT))
NO_DATABASE = """
from tests.support.waiting import until

until.__defaults__ = None, 0.2  # A Runner that has not got there never will.

def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "db" not in item.fixturenames]
"""
REPLAY = """
import json, pathlib, pytest
from tests.property.test_model import check
from tests.property.test_past import check_forks, check_retry

from tests.property.test_schedules import test_the_latest_tick_of_an_interval

CASES = json.loads(pathlib.Path("cases.json").read_text())

@pytest.mark.parametrize("part", range(10))
def test_cases(part):
    for case in CASES[part::10]:
        check(*case)

@pytest.mark.parametrize("check", [check_forks, check_retry])
def test_past(check):
    for case in CASES[:200]:
        check(*case)
"""


def main():
    cases = []
    examples(400)(given(specs(), happenings)(lambda spec, script: cases.append((spec, script))))()
    shutil.rmtree(TREE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", TREE / "docs")
    for source, target in [
        ("core/stepwell", "stepwell"),
        ("tests", "tests"),
        ("examples", "examples"),
    ]:
        shutil.copytree(ROOT / source, TREE / target)
    (TREE / "cases.json").write_text(json.dumps(cases))
    (TREE / "pyproject.toml").write_text(SETTINGS)
    (TREE / "tests/test_cases.py").write_text(REPLAY)
    with (TREE / "tests/conftest.py").open("a") as conftest:
        conftest.write(NO_DATABASE)
    for command in (["run", *sys.argv[1:]], ["results"]):
        subprocess.run([Path(sys.executable).with_name("mutmut"), *command], cwd=TREE, check=True)


if __name__ == "__main__":
    main()
