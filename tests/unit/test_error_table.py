"""The manual's tables of codes are those of the code."""

import re
from typing import get_args

import stepwell.errors
import stepwell_postgres.errors
from stepwell.machine.model.run import SuspensionCode
from tests.support.processes import ROOT

PAGE = (ROOT / "docs/errors.md").read_text("utf-8")


def rows(heading):
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    found = [
        line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")
    ]
    assert all(cause and remedy for *_, cause, remedy in found)
    return [[cell.strip("`") for cell in row[:-2]] for row in found]


def test_every_exception_is_listed_under_its_own_code():
    base = stepwell.errors.StepwellError
    members = [*vars(stepwell.errors).values(), *vars(stepwell_postgres.errors).values()]
    classes = {m for m in members if isinstance(m, type) and issubclass(m, base)} - {base}
    assert rows("Exceptions") == sorted([cls.code, cls.__name__] for cls in classes)
    assert len({cls.code for cls in classes}) == len(classes)


def test_every_failure_and_suspension_is_listed():
    holds = set(get_args(SuspensionCode))
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("core/stepwell/machine/**/*.py"))
    written = set(re.findall(r'Failure\(\s*"(\w+)"', source)) - holds
    chosen = {"node_failed", "cancelled", "terminated"}
    assert {code for [code] in rows("Failures")} == written | chosen
    assert {code for [code] in rows("Suspensions")} == holds
