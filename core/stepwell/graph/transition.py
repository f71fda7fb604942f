"""All that is the same for every run that moves from one graph of a flow to another."""

import functools
from collections.abc import Collection, Iterator, Mapping

from stepwell.graph.awaits import match
from stepwell.graph.graph import ERROR, OK, Graph, source_name, sources_of
from stepwell.graph.lineage import Lineage
from stepwell.graph.parts import START
from stepwell.graph.reach import Arrivals, shared_nodes, stuck_joins
from stepwell.graph.upgrades import EVERY_VERSION, UNVERSIONED, number_of, show
from stepwell.values.conversion import UNCHANGED, Conversion, conversion
from stepwell.values.shape import Json, Misfit

OTHER_KIND = "a graph, an activity and a workflow cannot adopt each other's runs"


class Transition:
    """From `old` to `new`, which is the older of the two if a run is being moved back."""

    def __init__(self, lineage: Lineage, old: Graph, new: Graph) -> None:
        self.lineage, self.old, self.new = lineage, old, new
        self.is_back = lineage.is_older(new, old) and not lineage.is_older(old, new)
        self.state: Conversion = conversion(old.state, new.state)
        self.nodes = _renames(old.nodes, new.nodes, old.former_nodes, new.former_nodes)
        """The new name of each node that has one."""
        self._unmatched: set[str] = set()
        if old.kind.is_workflow and new.kind.is_workflow:
            matched = match([*old.kind.awaits.values()], [*new.kind.awaits.values()])
            self.nodes = {name: other for name, other in matched.items() if other != name}
            self._unmatched = old.kind.awaits.keys() - matched.keys()
            # Its other fields are converted one by one, if the run still needs them.
            self.state = conversion(*(g.kind.input_shape(g.state) for g in (old, new)))
        self.signals = _renames(old.signals, new.signals, old.former_signals, new.former_signals)
        self.upgrades: tuple[str, ...] = ()
        """The keys of the functions in the `upgrade=` of `new` to apply, in order."""
        self.gap: str | None = None
        """Why no state can be converted, though its types may fit."""
        self._obstacles: dict[tuple[object, object], set[str]] = {}
        if self.is_back:
            self._check_way_back()
        elif EVERY_VERSION not in new.upgrades:
            self._choose_upgrades()
        elif self.state.differs or old.version != new.version:
            self.upgrades = (EVERY_VERSION,)

    @property
    def changes_kind(self) -> bool:
        return type(self.old.kind) is not type(self.new.kind)

    @property
    def keeps_state(self) -> bool:
        return self.state is UNCHANGED and not self.upgrades

    def node(self, name: str) -> str:
        """An await that has no counterpart beyond doubt gets a name that no node has."""
        return f"{name}\t" if name in self._unmatched else self.nodes.get(name, name)

    def undone_node(self, name: str) -> str:
        """Any await of the same thing has the same undo."""
        if name not in self._unmatched:
            return self.node(name)
        what = self.old.kind.awaits[name].what
        return next((a.name for a in self.new.kind.awaits.values() if a.what == what), f"{name}\t")

    def lack_of(self, name: str) -> str:
        """How to say that `new` lacks a node."""
        if name not in self._unmatched:
            return f"node {name!r}"
        if self.undone_node(name) not in self.new.nodes:
            return f"the await {name!r}"
        return f"a way to tell which await is {name!r}: give that one the label {name!r}"

    def lacking_locals(self, name: str) -> list[str]:
        """What the code after an await reads in `new`, and `old` does not store there."""
        old, new = self.old.kind.awaits.get(name), self.new.kind.awaits.get(self.node(name))
        return [local for local in new.needs if local not in old.keeps] if old and new else []

    def signal(self, name: str) -> str:
        """Also for a name that only a sender with other code knew."""
        return self.new.signal_named(self.signals.get(name, name))

    def source(self, name: str) -> str:
        """The new name of a node or a join."""
        return source_name(sorted(map(self.node, sources_of(name))))

    def write(self, field: str, new_field: str, value: Json, *, whole: bool = False) -> Json:
        """A write to a field of `old`, as one to a field of `new`. Raises `Misfit`."""
        old, new = self.old.fields[field], self.new.fields[new_field]
        shapes = (old.shape, new.shape) if whole else (old.write, new.write)
        return conversion(*shapes).convert(value)

    def signal_value(self, name: str, value: Json) -> Json:
        """The value of a signal that `new` has. Raises `Misfit`."""
        field, new_field = self.old.signals.get(name), self.new.signals[self.signal(name)]
        if new_field is None:
            if value is not None:
                raise Misfit("it takes no value")
            return None
        if field is None:
            return self.new.fields[new_field].write.check(value)
        return self.write(field, new_field, value)

    @functools.cached_property
    def keeps_signals(self) -> bool:
        """Whether `new` reads every signal as it was sent to a run of `old`."""
        old, new = self.old, self.new
        for name, field in old.signals.items():
            if (new_name := new.signal_named(name)) not in new.signals:
                return False
            new_field = new.signals[new_name]
            if field is None or new_field is None:
                if field != new_field:
                    return False
            elif conversion(old.fields[field].write, new.fields[new_field].write).differs:
                return False
        return True

    def obstacles(self, at: frozenset[str], arrived: frozenset[tuple[str, str]]) -> set[str]:
        """What the routes of `new` lack for a run that stands at these nodes of `old`."""
        if (at, arrived) not in self._obstacles:
            old, new = self.old, self.new
            joins = {join for join, _ in arrived if self.source(join) not in new.join_names}
            found = {f"the join of {sources_of(join)}" for join in joins}
            for join in () if joins else self._stuck_joins(at, arrived):
                found.add(f"a way to fill the join of {sources_of(join)} from where it is")
            once = {self.node(node) for node in old.nodes - shared_nodes(old, at)}
            if twice := once & shared_nodes(new, map(self.node, at)):
                found.add(f"a join before node {min(twice)!r}, which its branches would each run")
            self._obstacles[at, arrived] = found
        return self._obstacles[at, arrived]

    def _stuck_joins(self, at: Collection[str], arrived: Arrivals) -> Iterator[str]:
        """The joins that a run could half fill only in `new`."""
        moved = {(self.source(join), self.node(node)) for join, node in arrived}
        # A source that only a timeout or a failure would reach is as good as passed.
        for mishaps in (False, True) if self.new.joins else ():
            before = {self.source(join) for join in stuck_joins(self.old, at, arrived, mishaps)}
            yield from stuck_joins(self.new, map(self.node, at), moved, mishaps) - before

    def lacks_edge(self, node: str, outcome: str) -> bool:
        """Whether only `old` goes on after this outcome, where `new` would fail the run."""
        renamed = self.node(node), self.signals.get(outcome, outcome)
        is_handled = outcome in (OK, ERROR) or renamed in self.new.exits
        return (node, outcome) in self.old.exits and not is_handled

    @property
    def fits_all(self) -> bool:
        """Whether it takes no look at a run to tell that it has a place, and a state that fits."""
        old, new = self.old, self.new
        joins = {self.source(join) for join in old.join_names}
        has_fields = all(
            name in new.fields and field.reducer == new.fields[name].reducer
            for name, field in old.fields.items()
        )
        has_signals = all(new.signals.get(self.signal(s)) == f for s, f in old.signals.items())
        is_linear = not new.joins and all(len(e.targets()) < 2 for e in old.exits.values())
        is_routed_alike = is_linear or old.document["edges"] == new.document["edges"]
        is_alike = has_fields and has_signals and is_routed_alike and joins == new.join_names
        return is_alike and not (self.risks or self.state.risks)

    @functools.cached_property
    def risks(self) -> list[str]:
        """Which runs would be suspended, as far as the graphs tell."""
        old, new = self.old, self.new
        if self.changes_kind or self.gap:
            return [f"every unfinished run, since {self.gap or OTHER_KIND}"]
        kept = {node for node in old.nodes if self.node(node) in new.nodes}
        risks = [f"are at node {node!r} or have to undo it" for node in old.nodes - kept]
        risks += [
            f"have to undo node {n!r}"
            for n in kept & old.undos.keys()
            if self.node(n) not in new.undos
        ]
        gone = {name for name in old.signals if self.signal(name) not in new.signals}
        risks += [f"wait for signal {name!r}" for name in gone]
        risks += [
            f"need the edge of node {node!r} on {outcome!r}"
            for node, outcome in old.exits
            if node in kept and outcome not in gone and self.lacks_edge(node, outcome)
        ]
        joins = {join for join in old.join_names if self.source(join) not in new.join_names}
        risks += [f"have branches on their way to the join of {sources_of(join)}" for join in joins]
        added = new.join_names - {self.source(join) for join in old.join_names}
        stuck = {join for at in [START.value, *kept] for join in self._stuck_joins([at], set())}
        risks += [f"have passed a source of the join of {sources_of(j)}" for j in stuck & added]
        risks += [
            f"are at {node!r} and so lack the local {local!r}"
            for node in (() if new.upgrades else kept)
            for local in self.lacking_locals(node)
            if local not in new.kind.input_shape(new.state).optional  # type: ignore[attr-defined]
        ]
        found = [f"runs that {risk}" for risk in sorted(risks)]
        if self.state.risks and not self.upgrades:
            changes = "; ".join(map(str, self.state.risks))
            found.insert(0, f"runs whose state does not fit, since no upgrade= takes it: {changes}")
        return found

    def _choose_upgrades(self) -> None:
        own, keys, lineage = self.old.version, list(self.new.upgrades), self.lineage
        if own == self.new.version:
            return
        if own not in keys:
            keys = [key for key in keys if not self._is_before(key, own)]
        chain = keys[keys.index(own) :] if own in keys else keys
        lacking = sorted(self._once_upgraded(self.old, self.new) - set(chain))
        # A version that was deployed with no function for this one has the same state.
        if not lacking and chain and chain[0] != own and not lineage.knows(chain[0]):
            lacking = [own]
        if lacking:
            version = show(lacking[0])
            self.gap = (
                f"upgrade= has no entry for version {version}; give it a function, "
                f"or {{{version}: None}} if the state needs no change"
            )
        self.upgrades = tuple(key for key in chain if self.new.upgrades[key])

    def _is_before(self, version: str, other: str) -> bool:
        are_numbered = number_of(version) is not None and number_of(other) is not None
        is_known = version == UNVERSIONED or are_numbered or self.lineage.knows(version)
        return is_known and self.lineage.precedes(version, other)

    def _once_upgraded(self, older: Graph, newer: Graph) -> set[str]:
        """The versions from `older` on whose state a graph up to `newer` has had to convert."""
        lineage, found = self.lineage, set()
        for stored in lineage.stored:
            if not (stored.upgraded and stored.is_trusted and lineage.is_older(older, stored)):
                continue
            if stored.version == older.version or lineage.precedes(newer.version, stored.version):
                continue
            keys = {older.version if key == EVERY_VERSION else key for key in stored.upgraded}
            found |= {key for key in keys if not self._is_before(key, older.version)}
        return found

    def _check_way_back(self) -> None:
        forward = Transition(self.lineage, self.new, self.old)
        if forward.upgrades or self._once_upgraded(self.new, self.old):
            self.gap = "its state has the form that an upgrade gives, so it needs a downgrade"


transition = functools.lru_cache(maxsize=256)(Transition)


def _renames(
    old: Collection[str], new: Collection[str], had: Mapping[str, str], has: Mapping[str, str]
) -> dict[str, str]:
    """`had` and `has` give the name of each former one. A run that moves back goes by `had`."""
    renames = {name: former for former, name in had.items() if former in new} | dict(has)
    return {name: renames[name] for name in old if name in renames and name not in new}
