"""Which names a piece of code binds and reads."""

import ast
from collections.abc import Iterable, Iterator

from stepwell.workflows.compiler.syntax import COMPREHENSIONS, FUNCTIONS, own_nodes


def bindings(*roots: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each name that the code binds or deletes in its own scope, with the node that does."""
    nodes = list(own_nodes(*roots))
    targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    inner = set(own_nodes(*targets))
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) if node not in inner:
                yield name, node
            case ast.alias(name, other):
                yield other or name.partition(".")[0], node
            case ast.MatchMapping(rest=str(name)):
                yield name, node
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, node
            case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar() if node.name:
                yield node.name, node


def bound(*roots: ast.AST) -> set[str]:
    return {name for name, _ in bindings(*roots)}


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]


def declared(body: Iterable[ast.AST]) -> list[ast.Global | ast.Nonlocal]:
    return [node for node in own_nodes(*body) if isinstance(node, ast.Global | ast.Nonlocal)]


def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    body = function.body if isinstance(function.body, list) else [function.body]
    outer = {name for statement in declared(body) for name in statement.names}
    return {*parameters(function), *bound(*body)} - outer


def reads(node: ast.AST) -> Iterator[ast.Name]:
    """The uses of names of this scope or an outer one, also from inner functions."""
    if isinstance(node, ast.Name):
        yield from [node] if not isinstance(node.ctx, ast.Store) else []
    elif isinstance(node, FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        outside = [part for part in ast.iter_child_nodes(node) if part not in body]
        yield from _all_reads(outside)
        yield from _all_reads(body, local_names(node))
    elif isinstance(node, COMPREHENSIONS):
        first = node.generators[0]
        yield from reads(first.iter)
        parts = [part for part in ast.iter_child_nodes(node) if part is not first]
        own = bound(*(generator.target for generator in node.generators))
        yield from _all_reads([*parts, first.target, *first.ifs], own)
    else:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target
        yield from _all_reads(ast.iter_child_nodes(node))


def _all_reads(nodes: Iterable[ast.AST], but: Iterable[str] = ()) -> Iterator[ast.Name]:
    return (name for node in nodes for name in reads(node) if name.id not in but)


def definitions(function: ast.AsyncFunctionDef) -> dict[str, ast.stmt]:
    """The imports and inner functions that are made again at each entry, and so are not stored."""
    names = [name for name, _ in bindings(*function.body)] + parameters(function)
    inner = [node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal)]
    names += [name for node in inner for name in node.names]
    stores = (node for node in ast.walk(function) if isinstance(node, ast.Attribute))
    changed = {getattr(n.value, "id", "") for n in stores if not isinstance(n.ctx, ast.Load)}
    found: dict[str, ast.stmt] = {}
    for statement in filter(_is_repeatable, function.body):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            # Made again, it would lack its attributes, or the locals in its annotations.
            head = [getattr(statement, field, None) for field in ("args", "returns")]
            annotated = {name.id for name in _all_reads(filter(None, head))}
            if bound(statement) & changed or annotated.intersection(names) - found.keys():
                continue
        if all(names.count(name) == 1 for name in bound(statement)):
            found |= dict.fromkeys(bound(statement), statement)
    return found


def _is_repeatable(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import() | ast.ImportFrom():
            return True
        case (
            ast.FunctionDef(args=args, decorator_list=[])
            | ast.AsyncFunctionDef(args=args, decorator_list=[])
            | ast.Assign([ast.Name()], ast.Lambda(args))
        ):
            defaults = [*args.defaults, *args.kw_defaults]
            return all(isinstance(default, ast.Constant | None) for default in defaults)
    return False
