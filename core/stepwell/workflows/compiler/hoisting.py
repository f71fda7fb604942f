"""Gives each await that may be durable a statement of its own, in Python's order of evaluation.

Afterwards a site is always `temporary = await operand`, and stands only in `if`, `while`, `for` and
`try`. What Python evaluates before a site is put into temporaries, which are stored like locals.
"""

import ast
import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from stepwell.workflows.compiler import scopes
from stepwell.workflows.compiler.names import Names
from stepwell.workflows.compiler.syntax import (
    FUNCTIONS,
    TRIES,
    code,
    digest,
    expression,
    own_nodes,
)

Block: TypeAlias = list[ast.stmt]
ADDERS = frozenset(["append", "appendleft", "add", "extend"])
"""The methods of built-in containers that touch none of the items already there."""


class Hoister:
    def __init__(
        self, tree: ast.AsyncFunctionDef, names: Names, sites: Mapping[ast.AST, Any]
    ) -> None:
        self._names, self._sites = names, sites
        self.hidden: dict[str, str] = {}
        """What each of the compiler's variables holds, in words that outlast edits elsewhere."""
        nodes = list(ast.walk(tree))
        changing = {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
        changing |= {name for n in nodes if isinstance(n, ast.Nonlocal) for name in n.names}
        self._steady = names.locals - changing
        """The locals that no expression assigns, so that one may read them late."""

    def variable(self, meaning: str) -> str:
        name = f"_sw_{len(self.hidden)}"
        self.hidden[name] = meaning
        self._steady.add(name)
        return name

    def has_site(self, *nodes: ast.AST | None) -> bool:
        return any(node in self._sites for node in own_nodes(*filter(None, nodes)))

    def block(self, statements: Block) -> Block:
        out: Block = []
        for statement in statements:
            if self.has_site(statement):
                self._statement(statement, out)
            else:
                out.append(statement)
        return out

    def _statement(self, node: ast.stmt, out: Block) -> None:
        match node:
            case ast.Assign() | ast.AnnAssign():
                return self._assign(node, out)
            case ast.AugAssign():
                return self._augment(node, out)
            case ast.Assert(test, message):
                failing = "M = MESSAGE\n  raise E(M)" if message else "raise E"
                error, name = (
                    expression("_sw_segment.AssertionError", node),
                    self.variable("assert"),
                )
                template = f"if __debug__:\n if not TEST:\n  {failing}"
                checked = code(template, node, TEST=test, E=error, M=name, MESSAGE=message)
                return out.extend(self.block(checked))
            case ast.While() if self.has_site(node.test):
                return self._while(node, out)
            case ast.Match():
                return self._match(node, out)
            case ast.For():
                node.iter = self._value(node.iter, out)
                if self.has_site(*node.body, *node.orelse):
                    name = self.variable(" ".join(["for", *sorted(self._meanings(node.target))]))
                    out += code("IT = _sw_segment.iterate(X)", node.iter, IT=name, X=node.iter)
                    node.iter = expression(name, node.iter)
            case ast.If():
                node.test = self._value(node.test, out)
            case ast.With() | ast.AsyncWith():
                node.items[0].context_expr = self._value(node.items[0].context_expr, out)
            case ast.AsyncFor():
                node.iter = self._value(node.iter, out)
            case ast.Expr() | ast.Return() | ast.Raise():
                self._operands(node, out)
        for part in [node, *node.handlers] if isinstance(node, TRIES) else [node]:
            for field in ("body", "orelse", "finalbody"):
                if hasattr(part, field):
                    setattr(part, field, self.block(getattr(part, field)))
        return out.append(node)

    def _meanings(self, target: ast.expr) -> list[str]:
        return [self.hidden.get(name, name) for name in scopes.bound(target)]

    def _assign(self, node: ast.Assign | ast.AnnAssign, out: Block) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return self._operands(targets[0], out)
        value = self._value(node.value, out)
        if len(targets) > 1 or self.has_site(*targets):
            value = self._temporary(value, out)
        for target in targets:
            self._operands(target, out)
            out.append(ast.copy_location(ast.Assign([target], copy.copy(value)), node))
        return None

    def _augment(self, node: ast.AugAssign, out: Block) -> None:
        target = node.target
        if not isinstance(target, ast.Name):
            self._operands(target, out, keep_all=True)
        read: Any = copy.copy(target)
        read.ctx = ast.Load()
        old = self._kept(read, out)
        assert isinstance(old, ast.Name)
        value = self._value(node.value, out)
        out.append(ast.copy_location(ast.AugAssign(_target(old), node.op, value), node))
        if old is not read:
            out.append(ast.copy_location(ast.Assign([target], old), node))

    def _while(self, node: ast.While, out: Block) -> None:
        before: Block = []
        test, ended = self._value(node.test, before), self.variable("while")
        parts = {"BEFORE": before, "TEST": test, "BODY": self.block(node.body)}
        loop = "while True:\n BEFORE\n if not TEST:\n  ENDED = True\n  break\n BODY"
        if node.orelse:
            loop = f"ENDED = False\n{loop}\nif ENDED:\n ELSE"
        out += code(loop, node.test, ENDED=ended, ELSE=self.block(node.orelse), **parts)

    def _match(self, node: ast.Match, out: Block) -> None:
        """The cases only choose, and an `if` for each runs its body."""
        subject = self._temporary(self._value(node.subject, out), out)
        chosen, bodies = self.variable("match"), list[ast.stmt]()
        out += code("CHOSEN = None", node.subject, CHOSEN=chosen)
        for number, case in enumerate(node.cases):
            guard, at = case.guard or expression("True", case.pattern), case.pattern
            choose = self.block(
                code(f"if GUARD: CHOSEN = {number}", at, GUARD=guard, CHOSEN=chosen)
            )
            # The guard comes after the `match`, since a site cannot stand inside one.
            matches = self.variable("case")
            marked = ast.match_case(at, None, code("MATCHES = True", at, MATCHES=matches))
            trial = [ast.copy_location(ast.Match(copy.copy(subject), [marked]), at)]
            template = "if CHOSEN is None:\n MATCHES = False\n TRIAL\n if MATCHES:\n  CHOOSE"
            out += code(template, at, CHOSEN=chosen, MATCHES=matches, TRIAL=trial, CHOOSE=choose)
        for number, case in reversed(list(enumerate(node.cases))):
            parts = {"CHOSEN": chosen, "BODY": self.block(case.body), "REST": bodies}
            bodies = code(f"if CHOSEN == {number}:\n BODY\nelse:\n REST", case.pattern, **parts)
        out += bodies

    def _value(self, node: ast.expr, out: Block) -> ast.expr:
        """An expression with no site that stands for `node`, once `out` has run."""
        if not self.has_site(node):
            return node
        match node:
            case ast.Await(operand) if node in self._sites:
                node.value, name = self._value(operand, out), self.variable(self._sites[node].what)
                out += code("RESULT = AWAIT", node, RESULT=name, AWAIT=node)
                return expression(name, node)
            case ast.BoolOp(operator, [first, *rest]):
                others = (
                    ast.copy_location(ast.BoolOp(operator, rest), node) if rest[1:] else rest[0]
                )
                test = "R" if isinstance(operator, ast.And) else "not R"
                return self._by(f"R = A\nif {test}: R = B", node, out, A=first, B=others)
            case ast.IfExp(test, body, orelse):
                return self._by("if T: R = A\nelse: R = B", node, out, T=test, A=body, B=orelse)
            case ast.Compare(left, [first, *operators], [middle, *rest]) if self.has_site(*rest):
                left = self._kept(self._value(left, out), out)
                middle = self._temporary(self._value(middle, out), out)
                links = [ast.Compare(left, [first], [middle]), ast.Compare(middle, operators, rest)]
                placed: list[ast.expr] = [ast.copy_location(link, node) for link in links]
                return self._value(ast.copy_location(ast.BoolOp(ast.And(), placed), node), out)
            case ast.ListComp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node, out)
        self._operands(node, out)
        return node

    def _by(self, template: str, node: ast.expr, out: Block, **parts: Any) -> ast.expr:
        name = self.variable("choice")
        out += self.block(code(template, node, R=name, **parts))
        return expression(name, node)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.DictComp, out: Block
    ) -> ast.expr:
        first, result = self._value(node.generators[0].iter, out), self.variable("comprehension")
        node.generators[0].iter = expression("None", node)
        own = scopes.bound(*(generator.target for generator in node.generators))
        _rename(node, {name: self.variable(name) for name in sorted(own)})
        node.generators[0].iter = first
        if isinstance(node, ast.DictComp):
            key = self.variable("key")
            body = code(
                "K = KEY\nR[K] = VALUE", node, R=result, K=key, KEY=node.key, VALUE=node.value
            )
        else:
            adder = "append" if isinstance(node, ast.ListComp) else "add"
            body = code(f"R.{adder}(ITEM)", node, R=result, ITEM=node.elt)
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                body = code("if TEST:\n BODY", test, TEST=test, BODY=body)
            parts = {"TARGET": generator.target, "ITEMS": generator.iter, "BODY": body}
            body = code("for TARGET in ITEMS:\n BODY", generator.iter, **parts)
        empty = {ast.ListComp: "[]", ast.SetComp: "{*()}", ast.DictComp: "{}"}[type(node)]
        out += self.block([*code(f"R = {empty}", node, R=result), *body])
        return expression(result, node)

    def _operands(self, node: ast.AST, out: Block, *, keep_all: bool = False) -> None:
        """Hoist from the operands of a node that evaluates them all, from left to right."""
        slots = _slots(node)
        last = max((n for n, (part, _) in enumerate(slots) if self.has_site(part)), default=-1)
        for number, (part, put) in enumerate(slots if keep_all else slots[: last + 1]):
            part = self._value(part, out)
            if keep_all or number < last:
                is_unpacked = isinstance(put, _Unpacked)
                part = expression("{**M}", part, M=part) if is_unpacked else part
                part = self._kept(part, out, is_called=isinstance(node, ast.Call) and not number)
            put(part)

    def _kept(self, node: ast.expr, out: Block, *, is_called: bool = False) -> ast.expr:
        """An expression that gives after a site what `node` gives now."""
        owner = node.value if isinstance(node, ast.Attribute) and node.attr in ADDERS else None
        plain = owner if is_called and owner else node
        if isinstance(plain, ast.Name) and plain.id in self._steady:
            if plain.id not in self.hidden:  # It is read now too, in case that raises.
                out.append(ast.copy_location(ast.Expr(copy.deepcopy(node)), node))
            return node
        if isinstance(node, ast.Starred):
            node.value = self._temporary(expression("[*X]", node, X=node.value), out)
            return node
        if isinstance(node, ast.FormattedValue):
            text = self._temporary(ast.copy_location(ast.JoinedStr([node]), node), out)
            return ast.copy_location(ast.FormattedValue(text, -1, None), node)
        is_lambda = isinstance(node, ast.Lambda) and not (
            node.args.defaults or any(node.args.kw_defaults)
        )
        return node if is_lambda or self._names.is_fixed(node) else self._temporary(node, out)

    def _temporary(self, node: ast.expr, out: Block) -> ast.expr:
        plain = copy.deepcopy(node)
        _rename(plain, self.hidden)
        name = self.variable(f"value {digest(plain)}")
        out += code("NAME = VALUE", node, NAME=name, VALUE=node)
        return expression(name, node)


Put: TypeAlias = Callable[[ast.expr], object]


class _Unpacked:
    """Puts back an operand that stands after `**`."""

    def __init__(self, put: Put) -> None:
        self._put = put

    def __call__(self, part: ast.expr) -> None:
        self._put(part)


def _slots(node: ast.AST) -> list[tuple[ast.expr, Put]]:
    """The operands in the order of their evaluation, each with the way to replace it."""

    def item(items: list[Any], n: int) -> tuple[ast.expr, Put]:
        return items[n], lambda part: items.__setitem__(n, part)

    def field(owner: ast.AST, name: str) -> tuple[ast.expr, Put]:
        return getattr(owner, name), lambda part: setattr(owner, name, part)

    def unpacked(slot: tuple[ast.expr, Put]) -> tuple[ast.expr, Put]:
        return slot[0], _Unpacked(slot[1])

    slots = []
    if isinstance(node, ast.Dict):
        for n, key in enumerate(node.keys):
            value = item(node.values, n)
            slots += [item(node.keys, n), value] if key else [unpacked(value)]
        return slots
    for name, part in ast.iter_fields(node):
        if isinstance(part, ast.expr) and not (
            isinstance(node, ast.NamedExpr) and name == "target"
        ):
            slots.append(field(node, name))
        for n, member in enumerate(part) if isinstance(part, list) else ():
            if isinstance(member, ast.keyword):
                slots.append(
                    field(member, "value") if member.arg else unpacked(field(member, "value"))
                )
            elif isinstance(member, ast.expr):
                slots.append(item(part, n))
    return slots


def _target(name: ast.Name) -> ast.Name:
    return ast.copy_location(ast.Name(name.id, ast.Store()), name)


def _rename(node: ast.AST, names: Mapping[str, str]) -> None:
    if isinstance(node, ast.Name):
        node.id = names.get(node.id, node.id)
    for part in ast.iter_child_nodes(node):
        own = scopes.local_names(node) if isinstance(node, FUNCTIONS) and part is node.body else ()
        _rename(part, {old: new for old, new in names.items() if old not in own} if own else names)
