"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support.pages import python_blocks, write_files
from tests.support.processes import ROOT

PAGES = sorted(ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    for name in write_files(page, tmp_path):
        runner = ["-m", "pytest"] if name.startswith("test_") else []
        command = [sys.executable, *runner, name]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr


def test_links_resolve_and_the_readme_lists_every_page():
    def links(page):
        prose = re.sub(r"`[^`\n]+`", "", page.read_text("utf-8"))  # `tools[name](x)` is no link.
        found = re.findall(r"\]\(([^)#:]+)[)#]", prose)
        return {(page.parent / link).resolve() for link in found}

    assert links(ROOT / "README.md") >= set(PAGES)
    assert [
        link for page in [*ROOT.glob("*.md"), *PAGES] for link in links(page) if not link.exists()
    ] == []
