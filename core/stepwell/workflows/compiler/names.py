"""What the names in a workflow stand for when it compiles."""

import ast
import builtins
import contextlib
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any

from stepwell.values.models import is_model
from stepwell.workflows.compiler import scopes
from stepwell.workflows.compiler.source import Source
from stepwell.workflows.compiler.syntax import COMPREHENSIONS

UNKNOWN: Any = object()


class Names:
    def __init__(self, source: Source, tree: ast.AsyncFunctionDef) -> None:
        function, self._tree = source.function, tree
        self.locals, self.definitions = scopes.local_names(tree), scopes.definitions(tree)
        values = vars(builtins) | function.__globals__
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            values.pop(name, None)
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                values[name] = cell.cell_contents
        # A name that the function assigns, in any of its scopes, may stand for anything.
        inner = [node for node in ast.walk(tree) if isinstance(node, COMPREHENSIONS)]
        assigned = scopes.bound(*tree.body, *(g.target for node in inner for g in node.generators))
        self.values = {k: v for k, v in values.items() if k not in self.locals | assigned}
        for statement in dict.fromkeys(self.definitions.values()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                with contextlib.suppress(ImportError):  # The function will raise it itself.
                    module = compile(ast.Module([statement], []), source.file, "exec")
                    exec(module, function.__globals__, self.values)

    def value(self, node: ast.AST | None, *, is_certain: bool = True) -> Any:
        """What a name or a dotted name stands for, or `UNKNOWN`. It runs none of the user's code.

        Only the attributes of modules and classes are certain to stay what they are.
        """
        if isinstance(node, ast.Name):
            return self.values.get(node.id, UNKNOWN)
        if not isinstance(node, ast.Attribute):
            return UNKNOWN
        owner = self.value(node.value, is_certain=is_certain)
        if isinstance(owner, types.ModuleType):
            return getattr(owner, node.attr, UNKNOWN)
        if owner is UNKNOWN or (is_certain and not isinstance(owner, type)):
            return UNKNOWN
        found = inspect.getattr_static(owner, node.attr, UNKNOWN)
        if isinstance(found, staticmethod):
            return found.__func__
        return UNKNOWN if hasattr(type(found), "__get__") else found

    def is_fixed(self, node: ast.AST) -> bool:
        """Whether it makes no difference when the expression is evaluated."""
        if isinstance(node, ast.Constant):
            return True
        value = self.value(node)
        if value is UNKNOWN and isinstance(node, ast.Attribute):
            # A method of a global, such as a logger's.
            owner = self.value(node.value)
            method = inspect.getattr_static(owner, node.attr, None)
            is_method = isinstance(method, classmethod) or inspect.isroutine(method)
            return owner is not UNKNOWN and is_method and not isinstance(owner, dict | list | set)
        return value is not UNKNOWN and (callable(value) or isinstance(value, types.ModuleType))

    def evaluate(self, node: ast.expr) -> Any:
        """The value of a type or a label. It is `UNKNOWN` if that depends on a local."""
        if any(name.id not in self.values for name in scopes.reads(node)):
            return UNKNOWN
        try:
            return eval(compile(ast.Expression(node), "", "eval"), dict(self.values))
        except Exception:
            return UNKNOWN

    def mentioned(self) -> Mapping[str, Any]:
        """All that the function names outside itself, by dotted name."""
        nodes: Iterator[ast.AST] = (node for part in self._tree.body for node in ast.walk(part))
        found = {node: self.value(node, is_certain=False) for node in nodes}
        for node in found:
            # `Page[Item]` is a class of its own to Pydantic.
            if isinstance(node, ast.Subscript) and is_model(found[node.value]):
                found[node] = self.evaluate(node)
        return {ast.unparse(node): value for node, value in found.items() if value is not UNKNOWN}
