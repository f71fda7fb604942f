"""Strict mypy and strict pyright report each planted mistake, and nothing in correct code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
SOURCES = [ROOT / "core", *sorted((ROOT / "adapters").iterdir())]
Places = set[tuple[str, int]]


def output_of(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(folder: Path) -> Places:
    lines = output_of("mypy", "--strict", "--output=json", *folder.glob("*.py")).splitlines()
    found = [error for error in map(json.loads, lines) if error["severity"] == "error"]
    return {(Path(error["file"]).name, error["line"]) for error in found}


def pyright(folder: Path) -> Places:
    settings = {"typeCheckingMode": "strict", "extraPaths": [str(path) for path in SOURCES]}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    # With JSON output, the launcher does not ask PyPI for a newer version.
    text = output_of("pyright", "--outputjson", "--pythonpath", sys.executable, "-p", folder)
    found = json.loads(text)["generalDiagnostics"]
    return {(Path(error["file"]).name, error["range"]["start"]["line"] + 1) for error in found}


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_exactly_the_planted_mistakes_are_reported(checker: str, tmp_path: Path) -> None:
    manual = (ROOT / "docs/workflows.md").read_text()
    (tmp_path / "manual.py").write_text(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0])
    for name in ("sample.py", "mistakes.py"):
        (tmp_path / name).write_text((HERE / name).read_text())
    lines = enumerate((HERE / "mistakes.py").read_text().splitlines(), 1)
    planted = {("mistakes.py", number) for number, line in lines if line.endswith("  # wrong")}
    reported = {"mypy": mypy, "pyright": pyright}[checker](tmp_path)
    assert {"missed": planted - reported, "right": reported - planted} == {
        "missed": set(),
        "right": set(),
    }
