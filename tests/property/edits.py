"""Flows of parallel stages, the edits that people make to them, and what each should run.

A node has an identity, which is its number, and a name that may change. Odd ones wait for a signal.
"""

import itertools
from datetime import date
from typing import Annotated

import attrs

from stepwell import START, Flow, Wait, reducers

DAY = date(2030, 1, 31)
EDITS = ["insert", "branch", "extend", "remove", "swap", "flatten", "rename", "lose name"]
EDITS += ["widen", "add field", "version", "upgrade", "upgrade"]


@attrs.frozen
class Spec:
    stages: tuple[tuple[tuple[int, ...], ...], ...]
    """Each stage's branches, each a chain of nodes. A join lies between two stages."""
    names: dict[int, tuple[str, ...]] = attrs.Factory(dict)
    """For a node that has been renamed: the names that its `was=` has, and its own last."""
    version: int = 1
    upgrades: tuple[int, ...] = ()
    """The versions whose amounts are ten times too small for the next."""
    is_wide: bool = False
    fields: int = 0
    serial: int = 0

    @property
    def nodes(self):
        return [node for stage in self.stages for branch in stage for node in branch]

    def name(self, node):
        return self.names.get(node, [f"n{node}"])[-1]

    def edges(self):
        """Each a set of sources and a target. None is START."""
        ends = frozenset([None])
        for stage in self.stages:
            for branch in stage:
                yield ends, branch[0]
                yield from ((frozenset([a]), b) for a, b in itertools.pairwise(branch))
            ends = frozenset(branch[-1] for branch in stage)

    def will_run(self, at, arrived):
        """The nodes after those `at` which a run stands, or None if it would not end well."""
        ran, pending, arrived = [], list(at), set(arrived)
        if not set(at) <= {None, *self.nodes}:
            return None
        while pending:
            node = pending.pop()
            for sources in {sources for sources, _ in self.edges() if node in sources}:
                arrived.add((sources, node))
                if all((sources, source) in arrived for source in sources):
                    arrived -= {(sources, source) for source in sources}
                    targets = [target for other, target in self.edges() if other == sources]
                    ran, pending = ran + targets, pending + targets
        return None if arrived or len({*ran, *at}) < len(ran) + len(at) else sorted(ran)


def edited(spec, kind, where):
    stages, serial = list(spec.stages), spec.serial + 1
    at, node = where % len(stages), spec.nodes[where % len(spec.nodes)]
    stage, fresh, changes = stages[at], 100 + 2 * serial + where // 7 % 2, {}
    match kind:
        case "insert":
            stages.insert(where % (len(stages) + 1), ((fresh,),))
        case "branch":
            stages[at] = (*stage, (fresh,))
        case "extend":
            stages[at] = ((*stage[0], fresh), *stage[1:])
        case "remove" if len(spec.nodes) > 1:
            kept = [[tuple(n for n in branch if n != node) for branch in s] for s in stages]
            stages = [tuple(filter(None, s)) for s in kept if any(s)]
        case "swap":
            stages[at], stages[at - 1] = stages[at - 1], stage
        case "flatten":
            stages[at : at + 1] = [(branch,) for branch in stage]
        case "rename" | "lose name":
            former = spec.names.get(node, (f"n{node}",)) if kind == "rename" else ()
            changes = {"names": spec.names | {node: (*former, f"n{node}_{serial}")}}
        case "widen":
            changes = {"is_wide": True}
        case "add field":
            changes = {"fields": spec.fields + 1}
        case "version" | "upgrade":
            upgrades = (*spec.upgrades, spec.version) if kind == "upgrade" else spec.upgrades
            changes = {"version": spec.version + 1, "upgrades": upgrades}
    return attrs.evolve(spec, stages=tuple(stages), serial=serial, **changes)


def identity(name):
    return None if name == START.value else int(name[1:].partition("_")[0])


def amount_in(spec):
    return 10 ** len(spec.upgrades)


def build(spec, name):
    types = {
        "amount": (int, amount_in(spec)),
        "day": (date | str if spec.is_wide else date, DAY),
        "ran": (Annotated[tuple[int, ...], reducers.append()], ()),
        **{f"extra{n}": (int, n) for n in range(spec.fields)},
    }
    fields = {name: attrs.field(type=type, default=value) for name, (type, value) in types.items()}
    upgrade = {
        str(version): _times_ten if version in spec.upgrades else None
        for version in range(1, spec.version)
    }
    state = attrs.make_class("State", fields, frozen=True)
    flow = Flow(name, state, version=str(spec.version), upgrade=upgrade)
    # The serial makes a new graph of an edit that leads back to an earlier one.
    flow.signal("poke"), flow.signal(f"edit{spec.serial}")

    def step(state, ctx):
        assert state.amount == amount_in(spec)
        node = identity(ctx.node)
        return Wait(ctx.node, writes={"ran": [node]}) if node % 2 else {"ran": [node]}

    for node in spec.nodes:
        was = spec.names.get(node, ())[:-1]
        flow.node(step, name=spec.name(node), was=was)
        if node % 2:
            flow.signal(spec.name(node), was=was)
    for sources, target in spec.edges():
        flow.edge([START if n is None else spec.name(n) for n in sources], spec.name(target))
    return flow


def _times_ten(state):
    return state | {"amount": state["amount"] * 10}
