"""Installed outside the checkout, as a user would have it."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.pages import python_blocks
from tests.support.processes import ROOT

pytestmark = pytest.mark.timeout(600)
BLOCKS = python_blocks(ROOT / "README.md")


def run(*command, cwd):
    ran = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


class Project:
    """An empty directory with an empty virtual environment."""

    def __init__(self, directory):
        self.directory, self.python = directory, directory / "venv/bin/python"
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=directory)

    def install(self, requirement):
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        run(*pip, "install", "--no-compile", requirement, cwd=self.directory)

    def run(self, *blocks):
        (self.directory / "example.py").write_text("\n".join(blocks))
        return run(self.python, "example.py", cwd=self.directory)


def copy_of_the_tree(directory):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "dist")
    return shutil.copytree(ROOT, directory, symlinks=True, ignore=ignored)


def test_a_wheel_has_all_of_the_sql_and_needs_no_symlink(tmp_path):
    tree = copy_of_the_tree(tmp_path / "tree")
    # A zip of the repository, or a checkout on Windows, has a text file in place of each.
    assert [path for path in tree.rglob("*") if path.is_symlink()] == []
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, tree, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".sql")}
    assert packed == {f"stepwell_postgres/{p.parent.name}/{p.name}" for p in tree.rglob("*.sql")}


def test_a_wheel_built_from_the_sdist_runs_the_readme(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    project = Project(tmp_path)

    project.install(wheel)
    missing = "import importlib.util; print(importlib.util.find_spec('psycopg'))"
    assert project.run(*BLOCKS[:-1], missing) == "None\n"
    command = [tmp_path / "venv/bin/stepwell", "migrate", "--sql"]
    refusal = subprocess.run(command, capture_output=True, text=True).stderr
    assert refusal.count("\n") == 1
    assert "[console]" in refusal

    project.install(f"{wheel}[all]")
    assert "approved" in project.run(*BLOCKS)
    assert "approved" in project.run(*BLOCKS)  # The same run, from the same database.
    assert "create table runs" in run(*command, cwd=tmp_path)
    # It needs a template and a style sheet.
    (tmp_path / "app.py").write_text(BLOCKS[0])
    assert "<style>" in run(command[0], "graph", "app:order", "--format", "svg", cwd=tmp_path)


def test_a_git_url_runs_the_readme(tmp_path):
    # A repository of its own, so that this tests the working tree.
    repository = copy_of_the_tree(tmp_path / "repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]):
        run(*git, *command, cwd=repository)
    project = Project(tmp_path)
    project.install(f"stepwell[all] @ git+file://localhost{repository}")
    assert "approved" in project.run(*BLOCKS)
