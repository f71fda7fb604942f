"""Clocks, randomness and I/O stay out of the machine."""

import ast
from pathlib import Path

import pytest

import stepwell

PURE_MODULES = {
    *("attrs", "cattrs", "collections", "contextlib", "decimal", "enum", "functools"),
    *("hashlib", "itertools", "json", "operator", "re", "stepwell", "typing", "uuid"),
    *("bisect", "cronsim", "zoneinfo"),
}
IMPURE_NAMES = {"open", "print", "hash", "__import__", "uuid1", "uuid4", "getcontext"}
CORE = Path(stepwell.__file__).parent
SOURCES = sorted([*CORE.glob("machine/**/*.py"), *CORE.glob("format/**/*.py")])


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: str(path.relative_to(CORE)))
def test_the_machine_uses_nothing_impure(source):
    modules, names = set(), set()
    for node in ast.walk(ast.parse(source.read_text())):
        match node:
            case ast.Import():
                modules |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                modules.add(node.module)
                names |= {alias.name for alias in node.names}
            case ast.Name(name) | ast.Attribute(attr=name):
                names.add(name)
    assert {module.split(".")[0] for module in modules} <= PURE_MODULES
    assert not names & IMPURE_NAMES
