"""A flow as data: all that the machine needs, rebuilt from JSON alone."""

import hashlib
import reprlib
from collections import defaultdict
from typing import Final

import attrs

from stepwell.errors import InvalidValue
from stepwell.graph.document import read_reducer, read_retry
from stepwell.graph.fields import Field
from stepwell.graph.guards import Predicate, read_guard
from stepwell.graph.kinds import kind_of
from stepwell.graph.limit import Rule
from stepwell.graph.refs import field_name
from stepwell.graph.upgrades import EVERY_VERSION, UNVERSIONED
from stepwell.values.descriptors import read_records
from stepwell.values.shape import Json
from stepwell.values.text import canonical

OK: Final = "ok"
ERROR: Final = "error"
TIMEOUT: Final = "timeout"


@attrs.define
class Exits:
    """The edges of one outcome of a node or a join."""

    edges: list[tuple[Predicate | None, str]] = attrs.Factory(list)
    otherwise: list[str] = attrs.Factory(list)
    fixed: list[str] | None = None
    """The targets of `edges`, if none has a guard. Most have none, and every step reads this."""

    def targets(self) -> set[str]:
        return {target for _, target in self.edges}.union(self.otherwise)


@attrs.frozen
class Join:
    name: str
    sources: tuple[str, ...]


def source_name(sources: list[str]) -> str:
    """A node's name, or for a join a name that no node can have."""
    return "\n".join(sources)


def sources_of(name: str) -> list[str]:
    """The inverse of `source_name`."""
    return name.split("\n")


def fingerprint_of(document: Json) -> str:
    return hashlib.sha256(canonical(document).encode()).hexdigest()


class Graph:
    """`document` is what the fingerprint covers. `settings` may change under one fingerprint."""

    def __init__(self, document: Json, settings: Json) -> None:
        self.document, self.settings = document, settings
        self.fingerprint = fingerprint_of(document)
        self.name: str = document["name"]
        self.version: str = document["version"] or UNVERSIONED
        self.kind = kind_of(document)
        self.output: str | None = document["output"]
        records = read_records(document["records"], settings["defaults"], settings["declared"])
        for record, names in zip(records, settings["defaulted"], strict=True):
            record.defaulted = set(names)
        self.state = records[0]
        self.nodes: frozenset[str] = frozenset(document["nodes"])
        reducers = {name: read_reducer(stored) for name, stored in document["reducers"].items()}
        self.fields = {
            name: Field(name, shape, reducers.get(name))
            for name, shape in self.state.fields.items()
        }
        self.signals: dict[str, str | None] = {
            name: signal["into"] for name, signal in document["signals"].items()
        }
        """Each signal's field."""
        self.unkept = {name for name, signal in document["signals"].items() if not signal["keep"]}
        self.retries = {node: read_retry(stored) for node, stored in settings["retries"].items()}
        self.undos = {node: read_retry(stored) for node, stored in settings["undos"].items()}
        """The nodes that have an undo function, and its retries."""
        self.undone_on_failure: frozenset[str] = frozenset(settings.get("undo_on_failure", ()))
        self.once: frozenset[str] = frozenset(settings["once"])
        plain = [(EVERY_VERSION, True)] if settings["has_upgrade"] else []
        self.upgrades: dict[str, bool] = dict(settings.get("upgrades", plain))
        """The keys of `upgrade=` in the order of their chain, and whether each has a function."""
        self.former_nodes: dict[str, str] = settings.get("former_nodes", {})
        """The node that each `was=` stands for."""
        self.former_signals: dict[str, str] = settings.get("former_signals", {})
        self.needed_result: str | None = settings["needed_result"]
        self.limits = [Rule.read(stored, self.state) for stored in settings["limits"]]
        self.max_steps: int = settings["max_steps"]
        self.max_bytes: int = settings["max_bytes"]
        self.max_unread: int = settings["max_unread"]

        exits: dict[tuple[str, str], Exits] = defaultdict(Exits)
        for edge in document["edges"]:
            group = exits[source_name(edge["from"]), edge["on"]]
            if edge["otherwise"]:
                group.otherwise.append(edge["to"])
            else:
                group.edges.append(
                    (edge["when"] and read_guard(edge["when"], self.state), edge["to"])
                )
        for group in exits.values():
            if not any(when for when, _ in group.edges):
                group.fixed = [to for _, to in group.edges]
        self.exits = dict(exits)
        """By source and outcome."""
        self.joins: dict[str, list[Join]] = {}
        """The joins that each node is a source of."""
        for name, _ in self.exits:
            join = Join(name, tuple(sources_of(name)))
            for source in join.sources if len(join.sources) > 1 else ():
                self.joins.setdefault(source, []).append(join)
        self.join_names = {join.name for joins in self.joins.values() for join in joins}

    def signal_named(self, name: str) -> str:
        """The name that a signal has now."""
        return self.former_signals.get(name, name)

    def field(self, field: object) -> Field:
        """The field that a node names, by a reference or a string."""
        name = field_name(field)
        if name not in self.fields:
            known = ", ".join(self.fields)
            raise InvalidValue(
                f"the state has no field {reprlib.repr(name)}; its fields are {known}"
            )
        return self.fields[name]
