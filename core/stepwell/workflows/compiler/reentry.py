"""Adds the guards by which the hoisted function can be entered at any site.

The function keeps the user's own statements. `_sw_at` is the number of the site to reach, or 0
once it is reached. While it is set, other statements are skipped, and each `if`, loop and `try`
takes the branch that holds the site. The function leaves at a site by a `return`, which no
`finally` acts on.

Guards stand on the line of the `def`, so that a debugger stops only at the lines that do run.
"""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from stepwell.workflows.compiler import scopes
from stepwell.workflows.compiler.hoisting import Block, Hoister
from stepwell.workflows.compiler.names import Names
from stepwell.workflows.compiler.sites import Site
from stepwell.workflows.compiler.syntax import TRIES, code, expression, has_exit, own_nodes
from stepwell.workflows.compiler.touches import Touches

_SITE = """
if _sw_at:
    _sw_at = 0
    ARRIVE
else:
    LEAVE
"""
_ARRIVE = "RESULT = _sw_segment.arrive()"
_LEAVE = """
RESULT = OPERAND
if RESULT is _sw_segment or _sw_segment.is_durable(RESULT, {number}):
    return _sw_segment.leave(_sw_locals())
RESULT = await RESULT
"""
_FOR = """
for _sw_item in ((_sw_segment.again(ITERATOR) if _sw_at <= {last} else ()) if _sw_at else ITERATOR):
    if not _sw_at:
        TAKE
    BODY
else:
    ELSE
"""
# A hidden local says how the `try` was left, and that is done again.
_FINALLY = """
try:
    if _sw_at > {last}:
        if HOW == "raise":
            raise VALUE
        if HOW == "return":
            return (_sw_returned := VALUE)
    else:
        HOW, VALUE = "return", None
        try:
            GUARDED
        except _sw_segment.BaseException as _sw_error:
            HOW, VALUE = "raise", _sw_error
            raise
finally:
    if not _sw_segment.has_left:
        if HOW == "return" and not _sw_at:
            VALUE = _sw_returned
        FINAL
        if HOW == "return":
            _sw_returned = VALUE
"""
_GUARDED_IN_LOOP = """
for _sw_item in (0,):
    BODY
    HOW = "end"
    break
else:
    HOW = "continue"
if HOW == "return":
    HOW = "break"
"""


def held_by(
    hoister: Hoister, body: Block, sites: Mapping[ast.AST, Site]
) -> dict[ast.AST, list[str]]:
    """The hidden locals of each handler and each `finally` that has a site."""
    held: dict[ast.AST, list[str]] = {}
    for node in own_nodes(*body):
        if isinstance(node, ast.ExceptHandler) and hoister.has_site(*node.body):
            held[node] = [hoister.variable("except")]
        elif isinstance(node, TRIES) and hoister.has_site(*node.finalbody):
            held[node] = [hoister.variable("finally"), hoister.variable("finally with")]
    return held


class Rewriter:
    def __init__(
        self,
        tree: ast.AsyncFunctionDef,
        names: Names,
        sites: Mapping[ast.AST, Site],
        held: Mapping[ast.AST, Sequence[str]],
        touches: Touches,
    ) -> None:
        self._tree, self._sites, self._held, self._touches = tree, sites, held, touches
        self._repeated = set(names.definitions.values())
        self._top = ast.Pass(
            lineno=tree.lineno, end_lineno=tree.lineno, col_offset=0, end_col_offset=0
        )

    def function(self, hidden: Sequence[str]) -> ast.AsyncFunctionDef:
        """It takes the segment, the number of a site or 0, and the values of the locals by name."""
        declarations = scopes.declared(self._tree.body)
        body = _Plain(bool(self._held)).visit(ast.Module(self._tree.body, [])).body
        variables = dict.fromkeys([*scopes.parameters(self._tree), *self._touches.bits])
        opening = " = ".join([*hidden, "_sw_returned", "None\n_sw_touched = 0\n"]) + "".join(
            f"if {name!r} in _sw_values: {name} = _sw_values[{name!r}]\n" for name in variables
        )
        [function] = self._code(
            "async def f(_sw_segment, _sw_at, _sw_values, _sw_locals):\n BODY",
            BODY=[*declarations, *self._code(opening), *self._block(body)],
        )
        assert isinstance(function, ast.AsyncFunctionDef)
        return function

    def _code(self, template: str, **parts: Any) -> Block:
        return code(template, self._top, **parts)

    def _numbers(self, *nodes: ast.AST) -> list[int]:
        """Those of their sites. Rewriting a statement takes its sites out of the tree."""
        return [self._sites[node].number for node in own_nodes(*nodes) if node in self._sites]

    def _last(self, *nodes: ast.AST) -> int:
        return max(self._numbers(*nodes), default=0)

    def _touching(self, *nodes: ast.AST, at: ast.AST) -> Block:
        mask = self._touches.of(*nodes)
        return code(f"_sw_touched |= {mask}", at) if mask else []

    def _block(self, statements: Sequence[ast.stmt]) -> Block:
        out: Block = []
        skipped: Block = []
        for node in statements:
            if not (last := self._last(node)) and node not in self._repeated:
                skipped += [*self._touching(node, at=node), node]
                continue
            out += self._code("if not _sw_at:\n BODY", BODY=skipped) if skipped else []
            skipped = []
            if last:
                out += self._code(f"if _sw_at <= {last}:\n BODY", BODY=self._statement(node))
            else:
                out.append(node)
        # An entry has reached its site by now. A block with none runs only after that.
        return out + skipped

    def _statement(self, node: ast.stmt) -> Block:
        if isinstance(node, ast.Assign):
            return self._site(node)
        if isinstance(node, TRIES):
            return self._try(node)
        assert isinstance(node, ast.If | ast.While | ast.For)
        last = self._last(*node.body)
        parts: dict[str, Any] = {"BODY": self._block(node.body), "ELSE": self._block(node.orelse)}
        if isinstance(node, ast.For):
            take = code("TARGET = _sw_segment.took(_sw_item)", node.target, TARGET=node.target)
            take = [*self._touching(node.target, at=node.target), *take]
            return self._code(_FOR.format(last=last), ITERATOR=node.iter, TAKE=take, **parts)
        word = "if" if isinstance(node, ast.If) else "while"
        head = f"{word} (_sw_at <= {last} if _sw_at else TEST)"
        chosen = self._code(f"{head}:\n BODY\nelse:\n ELSE", TEST=node.test, **parts)
        return [*self._touching(node.test, at=self._top), *chosen]

    def _site(self, node: ast.Assign) -> Block:
        awaited, [result] = node.value, node.targets
        assert isinstance(awaited, ast.Await)
        assert isinstance(result, ast.Name)
        site, operand, touching = (
            self._sites[awaited],
            awaited.value,
            self._touching(awaited, at=awaited),
        )
        if site.step and not site.label and isinstance(operand, ast.Call):  # It needs no `Call`.
            operand.args[:0] = [expression(str(site.number), operand), operand.func]
            operand.func = expression("_sw_segment.call_step", operand)
        leave = code(_LEAVE.format(number=site.number), awaited, RESULT=result.id, OPERAND=operand)
        return self._code(
            _SITE,
            ARRIVE=code(_ARRIVE, awaited, RESULT=result.id),
            LEAVE=[*touching, *leave],
        )

    def _try(self, node: ast.Try | ast.TryStar) -> Block:
        last, guarded = (
            self._last(*node.body, *node.handlers, *node.orelse),
            [*node.body, *node.handlers, *node.orelse],
        )
        exits: dict[type, bool] = {
            kind: has_exit(guarded, kind) for kind in (ast.Break, ast.Continue)
        }
        final, node.finalbody = self._block(node.finalbody), []
        body = self._handled(node) if node.handlers else self._block(node.body)
        if not final:
            return body
        if node not in self._held:
            template = "try:\n BODY\nfinally:\n if not _sw_segment.has_left:\n  FINAL"
            return self._code(template, BODY=body, FINAL=final)
        how, value = self._held[node]
        wrapper = _GUARDED_IN_LOOP if any(exits.values()) else "BODY\nHOW = 'end'"
        parts = {"GUARDED": self._code(wrapper, BODY=body, HOW=how), "FINAL": final}
        out = self._code(_FINALLY.format(last=last), HOW=how, VALUE=value, **parts)
        for kind, word in [(ast.Break, "break"), (ast.Continue, "continue")]:
            out += self._code(f"if HOW == {word!r}: {word}", HOW=how) if exits[kind] else []
        return out

    def _handled(self, node: ast.Try | ast.TryStar) -> Block:
        """To enter a handler, the body raises its exception again, which only that one catches."""
        body = self._code(
            f"if _sw_at <= {self._last(*node.body)}:\n BODY", BODY=self._block(node.body)
        )
        for handler in reversed(node.handlers):
            numbers = self._numbers(*handler.body)
            last, inner = max(numbers, default=0), self._block(handler.body)
            if isinstance(node, ast.Try):
                caught = handler.type or expression("_sw_segment.BaseException", handler)
                chosen = f"(_sw_segment.BaseException if _sw_at <= {last} else ()) if _sw_at else X"
                handler.type = expression(chosen, handler.type or handler, X=caught)
            if handler in self._held:
                [error], first = self._held[handler], min(numbers)
                body += self._code(f"if {first} <= _sw_at <= {last}: raise ERROR", ERROR=error)
                if handler.name:
                    named = "if not _sw_at: E = ERROR\ntry:\n BODY\nfinally:\n E = None\n del E"
                    inner = self._code(named, E=handler.name, ERROR=error, BODY=inner)
                handler.name = error
            handler.body = inner
        node.body, node.orelse = body, self._block(node.orelse)
        return [node]


class _Plain(ast.NodeTransformer):
    """Takes out declarations, which go to the top, and notes the value that is being returned."""

    def __init__(self, notes_returns: bool) -> None:
        self._notes_returns = notes_returns

    def visit(self, node: Any) -> Any:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.expr():
                return node
            case ast.Global() | ast.Nonlocal():
                return ast.copy_location(ast.Pass(), node)
            case ast.Return(value) if self._notes_returns:
                value = value or expression("None", node)
                return code("return (_sw_returned := VALUE)", node, VALUE=value)
            case ast.Try(finalbody=final) if self._notes_returns and has_exit(final, ast.Return):
                # A return in here may be called off, and then the earlier one goes on.
                saved = f"_sw_returned_{node.lineno}_{node.col_offset}"
                self.generic_visit(node)
                if not any(isinstance(part, ast.Await) for part in own_nodes(*final)):
                    template = "SAVED = _sw_returned\nFINAL\n_sw_returned = SAVED"
                    node.finalbody = code(template, final[0], SAVED=saved, FINAL=node.finalbody)
                return node
        return self.generic_visit(node)
