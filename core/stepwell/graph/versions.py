"""How one version of a flow differs from another, beyond added fields with defaults."""

from collections.abc import Iterator

from stepwell.graph.graph import Graph
from stepwell.graph.guards import show_guard
from stepwell.values.shape import Json
from stepwell.values.text import canonical, same


def differences(old: Json, new: Graph) -> list[str]:
    """What differs from the document `old`. If nothing does, `new` simply adopts its runs."""
    document = new.document
    found = list(_Types(old["records"], new).compare({"record": 0}, {"record": 0}, ""))
    for name in old["records"][0]["fields"]:
        reducers = old["reducers"].get(name), document["reducers"].get(name)
        if name in new.fields and not same(*reducers):
            found.append(f"field {name!r} has another reducer")
    for kind, names in [("node", _nodes), ("signal", _signals), ("edge", _edges)]:
        had, has = names(old), names(document)
        found += [f"{kind} {name} is gone" for name in had if name not in has]
        found += [f"{kind} {name} is new" for name in has if name not in had]
        found += [f"{kind} {n} has changed" for n in had if not same(had[n], has.get(n, had[n]))]
    return found + [
        f"its {key} is {document[key]!r}, not {old[key]!r}"
        for key in ("version", "input", "output")
        if old[key] != document[key]
    ]


def stranded(old: Json, new: Graph) -> list[str]:
    """What a run of `old` may be doing that not even an upgrade can carry over to `new`."""
    document = new.document
    joins = [{tuple(e["from"]) for e in d["edges"] if len(e["from"]) > 1} for d in (old, document)]
    places = [
        *(
            f"are at node {node} or have to undo it"
            for node in _nodes(old).keys() - _nodes(document).keys()
        ),
        *(f"wait for signal {name}" for name in _signals(old).keys() - _signals(document).keys()),
        *(f"have half filled the join of {list(join)}" for join in joins[0] - joins[1]),
    ]
    return sorted(places)


def _nodes(document: Json) -> dict[str, Json]:
    return dict.fromkeys(map(repr, document["nodes"]))


def _signals(document: Json) -> dict[str, Json]:
    return {repr(name): signal for name, signal in document["signals"].items()}


def _edges(document: Json) -> dict[str, Json]:
    edges: dict[str, Json] = {}
    for edge in document["edges"]:
        name = f"{' & '.join(edge['from'])} -> {edge['to']} on {edge['on']!r}"
        name += f" when {show_guard(edge['when'])}" if edge["when"] else ""
        edges.setdefault(name + " otherwise" * edge["otherwise"], []).append(canonical(edge))
    return edges


class _Types:
    def __init__(self, old_records: list[Json], new: Graph) -> None:
        self._old, self._new = old_records, new.document["records"]
        self._defaulted = new.settings["defaulted"]
        self._seen: set[tuple[int, int]] = set()

    def compare(self, old: Json, new: Json, path: str) -> Iterator[str]:
        if type(old) is dict and type(new) is dict and old.keys() == new.keys():
            if type(old.get("record")) is int:
                yield from self._compare_records(old["record"], new["record"], path)
            else:
                for key in old:
                    yield from self.compare(old[key], new[key], path)
        elif type(old) is list and type(new) is list and len(old) == len(new):
            for pair in zip(old, new, strict=True):
                yield from self.compare(*pair, path)
        elif not same(old, new):
            yield f"field {path!r} has another type"

    def _compare_records(self, number: int, new_number: int, path: str) -> Iterator[str]:
        if (number, new_number) in self._seen:
            return
        self._seen.add((number, new_number))
        old, new = self._old[number], self._new[new_number]
        if old["open"] != new["open"]:
            yield f"field {path!r} has another type"
        for name in sorted({*old["fields"], *new["fields"]}):
            inner = f"{path}.{name}" if path else name
            if name not in new["fields"]:
                yield f"field {inner!r} is gone"
            elif name not in old["fields"]:
                if name not in new["optional"] and name not in self._defaulted[new_number]:
                    yield f"field {inner!r} is new and has no default"
            elif (name in old["optional"]) != (name in new["optional"]):
                yield f"field {inner!r} has another type"
            else:
                yield from self.compare(old["fields"][name], new["fields"][name], inner)
