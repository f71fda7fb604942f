"""Backward passes over the hoisted function: the live locals at each site, and what follows it."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from stepwell.graph.parts import END
from stepwell.workflows.compiler import scopes
from stepwell.workflows.compiler.sites import Site
from stepwell.workflows.compiler.syntax import TRIES, has_exit, own_nodes

Facts: TypeAlias = frozenset[Any]
_NONE: Facts = frozenset()


class Exits(NamedTuple):
    """What holds where each way out of a block leads."""

    breaking: Facts = _NONE
    continuing: Facts = _NONE
    returning: Facts = _NONE
    raising: Facts = _NONE


class Backward:
    """Each method is given what holds after some code, and returns what holds before it."""

    may_swallow = False
    """Whether a `with` block may swallow an exception."""

    def __init__(self, sites: Mapping[ast.AST, Site]) -> None:
        self._sites = sites

    def evaluate(self, node: ast.AST, after: Facts) -> Facts:
        return after

    def bind(self, target: ast.AST, after: Facts) -> Facts:
        return after

    def stop(self, site: Site, after: Facts, raising: Facts) -> Facts:
        raise NotImplementedError

    def block(self, statements: Sequence[ast.stmt], after: Facts, exits: Exits) -> Facts:
        for statement in reversed(statements):
            after = self._statement(statement, after, exits) | exits.raising
        return after

    def _statement(self, node: ast.stmt, after: Facts, exits: Exits) -> Facts:
        match node:
            case ast.Assign([target], value) if value in self._sites:
                stopped = self.stop(self._sites[value], self.bind(target, after), exits.raising)
                return self.evaluate(value, stopped)
            case ast.Return():
                return self.evaluate(node, exits.returning)
            case ast.Raise():
                return self.evaluate(node, _NONE)
            case ast.Break():
                return exits.breaking
            case ast.Continue():
                return exits.continuing
            case ast.If(test, body, orelse):
                either = self.block(body, after, exits) | self.block(orelse, after, exits)
                return self.evaluate(test, either)
            case ast.While() | ast.For() | ast.AsyncFor():
                return self._loop(node, after, exits)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                inner = exits._replace(raising=exits.raising | after) if self.may_swallow else exits
                before = self.block(body, after, inner)
                for item in reversed(items):
                    before = self.evaluate(item, self.bind(item, before))
                return before
            case ast.Match(subject, cases):
                before = after
                for case in cases:
                    chosen = self.block(case.body, after, exits)
                    chosen = self.evaluate(case.guard, chosen) if case.guard else chosen
                    before |= self.evaluate(case.pattern, self.bind(case.pattern, chosen))
                return self.evaluate(subject, before)
            case _ if isinstance(node, TRIES):
                return self._try(node, after, exits)
        return self.evaluate(node, self.bind(node, after))

    def _loop(self, node: ast.While | ast.For | ast.AsyncFor, after: Facts, exits: Exits) -> Facts:
        is_endless = isinstance(node, ast.While) and getattr(node.test, "value", None) is True
        ended, head = _NONE if is_endless else self.block(node.orelse, after, exits), _NONE
        # The first round finds all that holds at the head, and the second takes it into the body.
        for _ in range(2):
            body = self.block(node.body, head, exits._replace(breaking=after, continuing=head))
            if isinstance(node, ast.While):
                head = self.evaluate(node.test, body | ended)
            else:
                head = self.evaluate(node.target, self.bind(node.target, body)) | ended
                if any(part in self._sites for part in own_nodes(*node.body)):
                    head = self.evaluate(node.iter, head)
            head |= exits.raising
        return head if isinstance(node, ast.While) else self.evaluate(node.iter, head)

    def _try(self, node: ast.Try | ast.TryStar, after: Facts, exits: Exits) -> Facts:
        guarded = [*node.body, *node.handlers, *node.orelse]

        def finish(facts: Facts, kind: type[ast.stmt] | None = None) -> Facts:
            is_taken = kind is None or has_exit(guarded, kind)
            return self.block(node.finalbody, facts, exits) if is_taken else _NONE

        kinds = ast.Break, ast.Continue, ast.Return, None
        inner, after = Exits(*map(finish, exits, kinds)), finish(after)
        raising = inner.raising
        for handler in node.handlers:
            # After one handler of a group, another may run.
            leaving = after | raising if isinstance(node, ast.TryStar) else after
            handled = self.block(handler.body, leaving, inner)
            if handler.name:
                handled -= {handler.name}
            raising |= self.evaluate(handler.type, handled) if handler.type else handled
        if isinstance(node, ast.TryStar):
            raising |= frozenset().union(
                *(self.block(h.body, raising, inner) for h in node.handlers)
            )
        after = self.block(node.orelse, after, inner)
        return self.block(node.body, after, inner._replace(raising=raising))


class Liveness(Backward):
    """The locals that may be read after each site, before they are assigned again.

    With `is_cautious`, that includes those that only a swallowed exception, a `:=` that is skipped
    or a pattern that does not match would leave unassigned.
    """

    def __init__(
        self,
        sites: Mapping[ast.AST, Site],
        definitions: Mapping[str, ast.stmt],
        *,
        is_cautious: bool,
    ) -> None:
        super().__init__(sites)
        self._definitions, self.may_swallow = definitions, is_cautious
        self._known: dict[ast.AST, tuple[set[str], set[str], set[str]]] = {}
        self.live = defaultdict[Site, set[str]](set)

    def evaluate(self, node: ast.AST, after: Facts) -> Facts:
        read, _, by_walrus = self._effects(node)
        return after | read if self.may_swallow else (after | read) - by_walrus

    def bind(self, target: ast.AST, after: Facts) -> Facts:
        return after - self._effects(target)[1]

    def _effects(self, node: ast.AST) -> tuple[set[str], set[str], set[str]]:
        """What it reads, what it is sure to assign, and what it may assign by `:=`."""
        if node not in self._known:
            read = with_captured({name.id for name in scopes.reads(node)}, self._definitions)
            targets = {n.target for n in own_nodes(node) if isinstance(n, ast.NamedExpr)}
            assigned = {name for name, at in scopes.bindings(node) if at not in targets}
            is_bare = isinstance(node, ast.AnnAssign) and node.value is None
            self._known[node] = read, set() if is_bare else assigned, {t.id for t in targets}
        return self._known[node]

    def _statement(self, node: ast.stmt, after: Facts, exits: Exits) -> Facts:
        before = super()._statement(node, after, exits)
        # Hoisting has parted a case's body from its pattern, which binds names only for that body.
        is_trial = isinstance(node, ast.Match) and not self.may_swallow
        return before - scopes.bound(*(case.pattern for case in node.cases)) if is_trial else before  # type: ignore[attr-defined]

    def stop(self, site: Site, after: Facts, raising: Facts) -> Facts:
        self.live[site] |= after | raising
        return after


def with_captured(names: set[str], definitions: Mapping[str, ast.stmt]) -> set[str]:
    """Whoever reads an inner function may call it, and so reads what that reads."""
    pending = list(names & definitions.keys())
    while pending:
        fresh = {name.id for name in scopes.reads(definitions[pending.pop()])} - names
        names = names | fresh
        pending += fresh & definitions.keys()
    return names


class Successors(Backward):
    """The sites that may come next after each, for drawing. `END` is a return."""

    def __init__(self, sites: Mapping[ast.AST, Site]) -> None:
        super().__init__(sites)
        self.next = defaultdict[Site, set[Any]](set)
        self.on_error = defaultdict[Site, set[Any]](set)

    def of_function(self, body: Sequence[ast.stmt]) -> Facts:
        return self.block(body, frozenset([END]), Exits(returning=frozenset([END])))

    def block(self, statements: Sequence[ast.stmt], after: Facts, exits: Exits) -> Facts:
        """Any statement may raise, but a drawing shows only where a site or a `raise` does."""
        for statement in reversed(statements):
            is_raise = isinstance(statement, ast.Raise)
            after = exits.raising if is_raise else self._statement(statement, after, exits)
        return after

    def stop(self, site: Site, after: Facts, raising: Facts) -> Facts:
        self.next[site] |= after
        self.on_error[site] |= raising
        return frozenset([site])
