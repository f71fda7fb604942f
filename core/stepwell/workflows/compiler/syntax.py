"""Small tools for reading and writing Python's syntax trees."""

import ast
import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
TRIES = (ast.Try, ast.TryStar)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
_OPAQUE = (*FUNCTIONS, ast.ClassDef, ast.Name, ast.Constant)


def code(template: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
    """Statements at the place of `at`. A name in capitals stands for one of `parts`.

    A part is an expression, a list of statements, or a string that names a variable.
    """
    return _filled(_parsed(template), at, parts)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _parsed(template: str) -> list[ast.stmt]:
    return ast.parse(template).body


def _filled(part: Any, at: ast.AST, parts: dict[str, Any]) -> Any:
    if type(part) is list:
        filled = [_filled(item, at, parts) for item in part]
        return [node for item in filled for node in (item if type(item) is list else [item])]
    if not isinstance(part, ast.AST) or not (part._fields or part._attributes):
        return part
    if type(part) is ast.Name and part.id in parts:
        if not isinstance(given := parts[part.id], str):
            return given
        part = ast.Name(given, part.ctx)
    elif type(part) is ast.Expr and type(given := parts.get(getattr(part.value, "id", ""))) is list:
        return given or ast.copy_location(ast.Pass(), at)
    fields = {name: _filled(value, at, parts) for name, value in ast.iter_fields(part)}
    return ast.copy_location(type(part)(**fields), at)


def expression(template: str, at: ast.AST, **parts: Any) -> ast.expr:
    [statement] = code(f"_ = {template}", at, **parts)
    assert isinstance(statement, ast.Assign)
    return statement.value


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """The nodes of one scope, in the order of the source. Of an inner function, only its own."""
    pending = list(reversed(roots))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _OPAQUE):
            pending += reversed(list(ast.iter_child_nodes(node)))


def has_exit(statements: Iterable[ast.AST], kind: type[ast.stmt]) -> bool:
    """Whether a `break`, a `continue` or a `return` in these statements leaves them."""
    for node in statements:
        if isinstance(node, kind):
            return True
        if isinstance(node, LOOPS) and kind is not ast.Return:
            inner: Iterable[ast.AST] = node.orelse
        else:
            inner = (
                () if isinstance(node, (*FUNCTIONS, ast.ClassDef)) else ast.iter_child_nodes(node)
            )
        if has_exit(inner, kind):
            return True
    return False


def digest(node: ast.AST) -> str:
    """Equal for equal code, whatever its formatting and the version of Python."""
    return hashlib.sha256(ascii(list(_words(node))).encode()).hexdigest()[:8]


def _words(part: object) -> Iterator[object]:
    if isinstance(part, ast.Constant):
        yield from [ascii(part.value)] if part.value != "" else []
    elif isinstance(part, ast.AST) and not isinstance(part, ast.expr_context):
        yield type(part).__name__
        yield from (word for _, value in ast.iter_fields(part) for word in _words(value))
    elif isinstance(part, list):
        yield from (word for item in part for word in _words(item))
    elif isinstance(part, str | int):
        yield part
