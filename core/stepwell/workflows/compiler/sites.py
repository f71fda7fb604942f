"""Finds the awaits that may be durable, and refuses what would not be, or would change."""

import ast
import asyncio
import inspect
import time
from collections.abc import Iterable
from typing import Any

import attrs

from stepwell.errors import StepwellError
from stepwell.graph.awaiting import not_durable_here
from stepwell.graph.flow import Definition
from stepwell.graph.parts import Signal
from stepwell.graph.returns import All, Ask, Call, Map, Sleep, Wait, labelled
from stepwell.limits import check_id
from stepwell.workflows.compiler.names import UNKNOWN, Names
from stepwell.workflows.compiler.source import Source
from stepwell.workflows.compiler.syntax import COMPREHENSIONS, FUNCTIONS, TRIES, digest, own_nodes
from stepwell.workflows.segment import SLEEPS
from stepwell.workflows.steps import Function, Step

_WAITS = (Sleep, Wait, Ask, All, Map, Call)
_SLEEPS = (asyncio.sleep, time.sleep)
_READ_LOCALS = (locals, vars, dir, eval, exec)
_IN_WITH = (
    "an open `with` block cannot span a durable await; close it before, move it into a step, "
    "or write `try`"
)
_ELSEWHERE = "a durable await cannot stand {}; await it before, into a variable"


@attrs.define(eq=False)
class Site:
    """An await at which the function may stop."""

    line: int
    what: str
    digest: str
    is_certain: bool
    """If not, only its value will tell whether it is durable."""
    is_in_try: bool
    label: str | None = None
    step: Step[Any, Any] | None = None
    """If it runs in the workflow's own run."""
    callee: Definition[Any, Any] | None = None
    """If it is known to start children of only this."""
    may_call: bool = False
    answer: Any = UNKNOWN
    """The type of an `Ask`."""
    number: int = 0
    name: str = ""


class Finder:
    def __init__(self, source: Source, names: Names) -> None:
        self._source, self._names = source, names
        self.sites: dict[ast.AST, Site] = {}
        self.faults: list[str] = []
        self._tries = 0

    def find(self, tree: ast.AsyncFunctionDef) -> None:
        self._visit_all(tree.body, None)
        code = self._source.function.__code__
        for node in (node for part in tree.body for node in ast.walk(part)):
            name = getattr(node, "id", None) or getattr(node, "attr", "")
            is_private = name.startswith("__") and not name.endswith("__")
            mangled = [
                n for n in code.co_names + code.co_varnames if n.endswith(name) and n != name
            ]
            if name.startswith("_sw_") or (is_private and mangled):
                self._refuse(node, f"the name {name} cannot be used here; rename it")
        for node in own_nodes(*tree.body):
            if isinstance(node, TRIES) and any(n in self.sites for n in own_nodes(*node.body)):
                self._check_handlers(node.handlers)
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                # It would assign a local where no other pass looks for that.
                body = node.body if isinstance(node.body, list) else [node.body]
                head = [part for part in ast.iter_child_nodes(node) if part not in body]
                if any(isinstance(part, ast.NamedExpr) for part in own_nodes(*head)):
                    self._refuse(node, "`:=` cannot stand in a definition's head; assign before it")

    def _refuse(self, node: Any, problem: str) -> None:
        self.faults.append(f"{self._source.place(node.lineno)}: {problem}")

    def _visit_all(self, nodes: Iterable[ast.AST | None], barred: str | None) -> None:
        for node in filter(None, nodes):
            self._visit(node, barred)

    def _visit(self, node: ast.AST, barred: str | None) -> None:
        """`barred` says why the function cannot stop here, if it cannot."""
        if isinstance(node, ast.Await):
            self._await(node, barred)
        elif isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, ast.Expr) and (what := self._durable(node.value)):
            self._refuse(node, f"{what} is never awaited, so it would not run; add `await`")
        is_try = isinstance(node, TRIES)
        self._tries += is_try
        limits = _limits(node)
        for part in ast.iter_child_nodes(node):
            self._visit(part, barred or limits.get(part) or limits.get(None))
        self._tries -= is_try

    def _call(self, node: ast.Call) -> None:
        function = self._names.value(node.func)
        if any(function is sleep for sleep in _SLEEPS):
            self._refuse(node, SLEEPS.format(ast.unparse(node.func)))
        reads_locals = any(function is builtin for builtin in _READ_LOCALS)
        if reads_locals and len(node.args) < 1 + (function in (eval, exec)):
            self._refuse(node, f"{function.__name__}() would see only the stored locals; name them")
        if inspect.isroutine(function) and (function.__module__ or "").startswith("asyncio"):
            awaited = {n.value for n in ast.walk(node) if isinstance(n, ast.Await)}
            for what in filter(
                None, (self._durable(n) for n in ast.walk(node) if n not in awaited)
            ):
                self._refuse(node, not_durable_here(what, is_wrapped=True))

    def _durable(self, node: ast.AST) -> str | None:
        """How to speak of the expression, if it is sure to make a call or a wait."""
        if isinstance(node, ast.Call):
            function = self._names.value(node.func)
            if isinstance(function, Function) or any(function is wait for wait in _WAITS):
                return f"{ast.unparse(node.func)}(...)"
        return None

    def _await(self, node: ast.Await, barred: str | None) -> None:
        operand, label = node.value, None
        if isinstance(operand, ast.Call) and self._names.value(operand.func) is labelled:
            label, operand = self._label(operand)
        function = self._names.value(operand.func) if isinstance(operand, ast.Call) else UNKNOWN
        is_certain = bool(self._durable(operand))
        if barred and is_certain:
            self._refuse(node, barred)
        is_plain = inspect.iscoroutinefunction(function) and not isinstance(function, Function)
        if barred or is_plain:
            return
        site = Site(node.lineno, "", digest(operand), is_certain, self._tries > 0, label)
        if isinstance(operand, ast.Call) and is_certain:
            self._describe(site, function, operand)
        else:
            site.what, site.may_call = f"await {_head(operand)}"[:200], True
        self.sites[node] = site

    def _label(self, call: ast.Call) -> tuple[str | None, ast.expr]:
        try:
            label, operand = call.args
            return check_id("a label", self._names.evaluate(label)), operand
        except (ValueError, StepwellError):
            self._refuse(call, "labelled() takes a constant name, and then what to await")
            return None, call

    def _describe(self, site: Site, function: Any, call: ast.Call) -> None:
        given = [self._names.value(argument) for argument in call.args]
        if isinstance(function, Step) and not function._parts.limits:
            site.what, site.step = function.name, function
        elif isinstance(function, Function):
            site.what, site.callee, site.may_call = f"call {function.name}", function, True
        elif function is Wait:
            site.what = " ".join(["wait", *(s.name for s in given if isinstance(s, Signal))])[:200]
        elif function is Ask:
            keywords = [keyword.value for keyword in call.keywords if keyword.arg == "type"]
            written = next(iter([*call.args[1:2], *keywords]), None)
            site.what, site.answer = "ask", self._names.evaluate(written) if written else str
            if site.answer is UNKNOWN:
                self._refuse(call, "the type of an Ask must not depend on a local; write it out")
        elif function is Sleep:
            site.what = "sleep"
        else:
            site.callee = given[0] if given and isinstance(given[0], Definition) else None
            name = f" {site.callee.name}" if site.callee else ""
            site.what, site.may_call = function.__name__.lower() + name, True

    def _check_handlers(self, handlers: Iterable[ast.ExceptHandler]) -> None:
        """A step's exception is rebuilt from the classes that the function names."""
        for written in filter(None, (handler.type for handler in handlers)):
            for part in written.elts if isinstance(written, ast.Tuple) else [written]:
                if self._names.value(part, is_certain=False) is UNKNOWN:
                    self._refuse(
                        part,
                        f"`except {ast.unparse(part)}` is around a durable await, so it must name "
                        "a class that is defined or imported outside the workflow",
                    )


def _limits(node: ast.AST) -> dict[ast.AST | None, str]:
    """The parts of a node in which the function cannot stop, and why. None stands for all."""

    def where(parts: Iterable[ast.AST | None], place: str) -> dict[ast.AST | None, str]:
        return dict.fromkeys(parts, _ELSEWHERE.format(place))

    match node:
        case ast.With() | ast.AsyncWith():
            return dict.fromkeys([*node.items[1:], *node.body], _IN_WITH)
        case ast.withitem(_, target) if target:
            return {target: _IN_WITH}
        case ast.AsyncFor():
            problem = "an `async for` cannot be stored; collect its items in a list first"
            return dict.fromkeys([node.target, *node.body, *node.orelse], problem)
        case ast.GeneratorExp():
            return {None: "a generator cannot be stored; write a list comprehension"}
        case _ if isinstance(node, COMPREHENSIONS) and any(g.is_async for g in node.generators):
            return where([None], "in an `async for`")
        case _ if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            return {None: not_durable_here("a call or a wait", is_wrapped=False)}
        case ast.TryStar():
            return where(node.handlers, "in an `except*`")
        case ast.ExceptHandler(written) if written:
            return where([written], "in the class of an `except`")
        case ast.For(target) | ast.comprehension(target):
            return where([target], "in the target of a `for`")
        case ast.Tuple(ctx=ast.Store()) | ast.List(ctx=ast.Store()) | ast.Delete():
            return where([None], "in a target")
        case ast.AnnAssign(annotation=annotation):
            return where([annotation], "in an annotation")
    return where([None], "in a template") if type(node).__name__ == "TemplateStr" else {}


def _head(node: ast.expr) -> str:
    """What an await that is known only at run time is called."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{_head(owner)}.{name}"
        case ast.Subscript(owner):
            return f"{_head(owner)}[]"
        case ast.Call(function):
            return _head(function)
    return "..."
