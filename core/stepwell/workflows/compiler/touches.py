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


class Touches:
    """Each stored variable has two bits: one for its own object, and one for all that it holds."""

    def __init__(
        self, variables: Sequence[str], names: Names, sites: Mapping[ast.AST, Site]
    ) -> None:
        self.bits = {name: 1 << 2 * number for number, name in enumerate(variables)}
        self._names, self._sites = names, sites

    def of(self, *nodes: ast.AST) -> int:
        shallow = {name for node in own_nodes(*nodes) for name in self._shallow_operands(node)}
        shallow |= {node for node in nodes if isinstance(node, ast.Name)}  # The test of an `if`.
        read = [name for node in nodes for name in scopes.reads(node)]
        deep = with_captured({n.id for n in read if n not in shallow}, self._names.definitions)
        mask = sum(self.bits.get(name, 0) for name in {name.id for name in read})
        return mask | sum(2 * self.bits.get(name, 0) for name in deep)

    def _shallow_operands(self, node: ast.AST) -> Iterator[ast.AST]:
        match node:
            case ast.Expr(ast.Attribute(owner, method) | ast.Call(ast.Attribute(owner, method))):
                yield from [owner] if method in ADDERS else []
            case ast.Subscript(owner, _, ast.Store()) if not isinstance(node.slice, ast.Slice):
                yield from [owner] if node not in self._augmented else []
            case ast.AugAssign(target):
                self._augmented = {target}
            case ast.Expr(value) | ast.UnaryOp(ast.Not(), value):
                yield value
            case ast.Call(function, [argument]) if self._names.value(function) is len:
                yield argument
            case ast.Await(ast.Call(_, args, keywords)) if site := self._sites.get(node):
                # A step gets copies, unless its name has been given to something else.
                yield from [*args, *(k.value for k in keywords)] if site.step else []

    _augmented: set[ast.AST] = set()  # noqa: RUF012
