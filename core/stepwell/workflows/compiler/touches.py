"""Which locals a statement may change, so that a step's cost does not follow all that a run holds.

Code can change only what it can reach from a local that it reads. `results.append(x)` reaches the
list but none of its items, so those need not be compared with what is stored.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence

from stepwell.workflows.compiler import scopes
from stepwell.workflows.compiler.hoisting import ADDERS
from stepwell.workflows.compiler.liveness import with_captured
from stepwell.workflows.compiler.names import Names
from stepwell.workflows.compiler.sites import Site
from stepwell.workflows.compiler.syntax import own_nodes

ADDED_TO, SET_IN, DEEP = 1, 2, 4
"""It may have got more items; or other items; or all that it holds may have changed."""


class Touches:
    """Each stored variable has three bits, for how far a statement may have changed its object."""

    def __init__(
        self, variables: Sequence[str], names: Names, sites: Mapping[ast.AST, Site]
    ) -> None:
        self.bits = {name: 1 << 3 * number for number, name in enumerate(variables)}
        self._names, self._sites = names, sites

    def of(self, *nodes: ast.AST) -> int:
        own = list(own_nodes(*nodes))
        depths = {name: ADDED_TO for node in own for name in self._shallow_operands(node)}
        depths |= {node: ADDED_TO for node in nodes if isinstance(node, ast.Name)}  # A bare test.
        augmented = {node.target for node in own if isinstance(node, ast.AugAssign)}
        for node in own:
            is_set = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            if is_set and node not in augmented:
                depths[node.value] = SET_IN  # type: ignore[attr-defined]
        mask = 0
        for read in (name for node in nodes for name in scopes.reads(node)):
            for name in with_captured({read.id}, self._names.definitions):
                mask |= self.bits.get(name, 0) * (
                    depths.get(read, DEEP) if name == read.id else DEEP
                )
        return mask

    def _shallow_operands(self, node: ast.AST) -> Iterator[ast.AST]:
        match node:
            case ast.Expr(ast.Attribute(owner, method) | ast.Call(ast.Attribute(owner, method))):
                yield from [owner] if method in ADDERS else []
            case ast.Expr(value) | ast.UnaryOp(ast.Not(), value):
                yield value
            case ast.Call(function, [argument]) if self._names.value(function) is len:
                yield argument
            case ast.Await(ast.Call(_, args, keywords)) if site := self._sites.get(node):
                yield from (
                    [*args, *(k.value for k in keywords)] if site.step else []
                )  # It gets copies.
