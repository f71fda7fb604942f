"""A function's source, and the way back from a changed tree to a function."""

import __future__

import ast
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

import attrs

from stepwell.errors import InvalidArgument, InvalidFlow


@attrs.frozen
class Source:
    function: Any
    lines: list[str]
    first_line: int

    @classmethod
    def of(cls, function: Callable[..., Any], name: str) -> "Source":
        if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
            raise InvalidArgument(
                f"@workflow takes a plain function, not {function!r}: it compiles the source, so "
                "no other decorator may stand below it. A name is name="
            )
        code = function.__code__
        if not inspect.iscoroutinefunction(function):
            problem = (
                "it must not yield"
                if code.co_flags & inspect.CO_ASYNC_GENERATOR
                else "it must be `async def`"
            )
            raise InvalidFlow(name, [f"{code.co_filename}:{code.co_firstlineno}: {problem}"])
        try:
            source = cls(function, *inspect.getsourcelines(code))
            is_found = getattr(source.tree(), "name", None) == code.co_name
        except (OSError, SyntaxError, IndexError):
            is_found = False
        if not is_found:
            problem = (
                f"there is no source to read for it in {code.co_filename}; define it in a file or "
                "a notebook's cell, and ship the .py files"
            )
            raise InvalidFlow(name, [problem])
        return source

    @property
    def file(self) -> str:
        return str(self.function.__code__.co_filename)

    def place(self, line: int) -> str:
        return f"{self.file}:{line}"

    def text(self, line: int) -> str:
        return self.lines[line - self.first_line].strip()

    def tree(self) -> ast.AsyncFunctionDef:
        """A new one, with the lines and columns of the file."""
        # Removing the indentation would change multi-line strings.
        is_indented = self.lines[0][:1].isspace()
        with warnings.catch_warnings(action="ignore"):
            [top] = ast.parse("if 1:\n" * is_indented + "".join(self.lines)).body
        found: Any = top.body[0] if isinstance(top, ast.If) else top
        return ast.increment_lineno(found, self.first_line - 1 - is_indented)  # type: ignore[no-any-return]

    def build(self, definition: ast.AsyncFunctionDef) -> Callable[..., Any]:
        """The function for a changed tree, with the original's globals and closure."""
        original, code = self.function, self.function.__code__
        [outer] = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass").body
        assert isinstance(outer, ast.FunctionDef)
        outer.body = [definition]
        # Under another name, so that the function's own still means the workflow.
        definition.name = "_sw_workflow"
        flags = code.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings(action="ignore"):  # Python has given them for the original.
            module = compile(ast.Module([outer], []), self.file, "exec", flags, dont_inherit=True)
        inner = _inner_code(_inner_code(module))
        cells = dict(zip(code.co_freevars, original.__closure__ or (), strict=True))
        return types.FunctionType(
            inner.replace(co_name=code.co_name, co_qualname=code.co_qualname),
            original.__globals__,
            closure=tuple(cells[name] for name in inner.co_freevars),
        )


def _inner_code(code: types.CodeType) -> types.CodeType:
    return next(found for found in code.co_consts if isinstance(found, types.CodeType))
