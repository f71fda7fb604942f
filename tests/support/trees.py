"""A copy of the source tree, for tests that change the source and see what follows."""

import io
import os
import shutil
import subprocess
import sys
import tokenize

from tests.support.processes import ROOT


class Tree:
    def __init__(self, directory):
        self.directory = directory
        ignored = shutil.ignore_patterns("__pycache__")
        for part in ("core", "adapters", "migrations", "tests", "examples"):
            shutil.copytree(ROOT / part, directory / part, symlinks=True, ignore=ignored)
        shutil.copy(ROOT / "pyproject.toml", directory)
        packages = [directory / "core", directory / "adapters/postgres"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))}
        self.where = {"cwd": directory, "env": environment}
        """Arguments for `subprocess`, with which Python imports this copy."""

    def replace(self, path, old, new):
        text = (self.directory / path).read_text("utf-8")
        assert text.count(old) == 1, f"{path} has {old!r} {text.count(old)} times"
        (self.directory / path).write_text(text.replace(old, new), "utf-8")

    def rename(self, folder, names):
        """Change identifiers, as an editor would. Strings stay as they are."""
        for path in (self.directory / folder).rglob("*.py"):
            lines = io.StringIO(path.read_text("utf-8")).readlines()
            for token in reversed(list(tokenize.generate_tokens(iter(lines).__next__))):
                if token.type == tokenize.NAME and token.string in names:
                    (row, start), (_, end), line = token.start, token.end, lines[token.start[0] - 1]
                    lines[row - 1] = line[:start] + names[token.string] + line[end:]
            path.write_text("".join(lines), "utf-8")

    def python(self, *arguments, **options):
        """What it prints."""
        command = [sys.executable, *map(str, arguments)]
        ran = subprocess.run(command, capture_output=True, text=True, **self.where, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout
