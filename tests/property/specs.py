"""Strategies for whole flows and for what their nodes return, as plain JSON, and their builders."""

from typing import Annotated

import attrs
from hypothesis import strategies as st

import stepwell
from stepwell import END, START, Flow, Replace, Retry, activity, changed, reducers, refs

NODES = ["a", "b", "c", "d"]
SIGNALS = {"kept": "total", "unkept": "last"}
OUTCOMES = ["error", "timeout", "side", *SIGNALS]
MAX_STEPS = 8


@attrs.frozen
class Everything:
    plain: int = 0
    last: Annotated[int, reducers.last()] = 0
    first: Annotated[int | None, reducers.first()] = None
    total: Annotated[int, reducers.sum()] = 0
    recent: Annotated[tuple[int, ...], reducers.append(keep=3)] = ()
    members: Annotated[frozenset[str], reducers.union()] = frozenset()
    table: Annotated[dict[str, int], reducers.merge()] = attrs.Factory(dict)
    failures: tuple[stepwell.ChildFailure, ...] = ()


@attrs.frozen
class Wider(Everything):
    added: int = 7


@attrs.frozen
class Other(Everything):
    required: int = attrs.field(kw_only=True)


@activity
def child(n: int) -> int: ...


F = refs(Everything)
GUARDS = {
    None: None,
    "small": F.total < 6,
    "not one": F.plain != 1,
    "grew": changed(F.recent),
    "empty": ~F.members,
}


def rarely(strategy, usual=None, one_in=4):
    return st.integers(1, one_in).flatmap(lambda n: strategy if n == one_in else st.just(usual))


small = st.integers(0, 3)
letters = st.sampled_from(["x", "y", "z", "w"])
writes = st.fixed_dictionaries(
    {},
    optional={
        "plain": rarely(st.just(2), 1),
        "last": small,
        "first": st.none() | small | st.fixed_dictionaries({"replace": st.none() | small}),
        "total": small | st.fixed_dictionaries({"replace": small}),
        "recent": st.lists(small, max_size=4),
        "members": st.lists(letters, max_size=3),
        "table": st.dictionaries(letters, small, max_size=2),
    },
)


def kind(name, **parts):
    return st.fixed_dictionaries({"kind": st.just(name), "writes": writes, **parts})


parking = {"timeout": rarely(small, one_in=2), "unless": rarely(st.sampled_from(list(SIGNALS)))}
returns = st.one_of(
    kind("writes"),
    kind("wait", signal=st.sampled_from(list(SIGNALS)), **parking),
    kind("raise", final=rarely(st.just(True), False), harmless=st.booleans()),
    kind("route"),
    kind("sleep", seconds=small, **parking),
    kind("ask", id=rarely(st.just("same")), **parking),
    kind(
        "map",
        inputs=st.lists(small, max_size=3),
        limit=st.sampled_from([None, 1, 2]),
        errors=st.booleans(),
        **parking,
    ),
)


@st.composite
def specs(draw):
    """Any graph: cycles, joins, guards, and edges for most outcomes, or few runs would get far."""
    targets = st.sampled_from([*NODES, *NODES, "END"])
    guards = rarely(st.sampled_from([name for name in GUARDS if name]), one_in=2)
    nodes, edges = {}, []
    for number, name in enumerate(NODES):
        nodes[name] = {
            "attempts": draw(st.integers(1, 3)),
            "delay": draw(st.integers(0, 2)),
            "once": draw(rarely(st.just(True), False)),
            "undo": draw(st.booleans()),
        }
        edges.append(
            [[draw(st.sampled_from(["START", *NODES[:number]]))], "ok", name, draw(rarely(guards))]
        )
        edges.append([[name], "ok", draw(targets), draw(guards)])
        edges += [
            [[name], on, draw(targets), None] for on in OUTCOMES if draw(st.integers(0, 7)) < 7
        ]
    for sources in draw(
        st.lists(st.lists(st.sampled_from(NODES), min_size=2, unique=True), max_size=2)
    ):
        edges.append([sorted(sources), "ok", draw(targets), draw(rarely(guards))])
    for name in NODES:
        is_guarded = all(when for sources, on, _, when in edges if (sources, on) == ([name], "ok"))
        if is_guarded and draw(st.booleans()):
            edges.append([[name], "ok", draw(targets), "otherwise"])
    return {"nodes": nodes, "edges": edges, "deadline": draw(rarely(st.integers(1, 9), one_in=8))}


def build(spec, state=Everything, function=lambda state: None, undo=repr, **options):
    flow, ends = Flow("random", state, max_steps=MAX_STEPS, **options), {"START": START, "END": END}
    for name, field in SIGNALS.items():
        flow.signal(name, into=field, keep=name == "kept")
    for name, node in spec["nodes"].items():
        retry = Retry(node["attempts"], delay=node["delay"], jitter=0)
        effect = "once" if node["once"] else None
        flow.node(
            function, name=name, retry=retry, effect=effect, undo=undo if node["undo"] else None
        )
    for sources, on, target, when in spec["edges"]:
        guard = {"otherwise": True} if when == "otherwise" else {"when": GUARDS[when]}
        flow.edge([ends.get(s, s) for s in sources], ends.get(target, target), on=on, **guard)
    return flow


def returned(value):
    """What a node would return, for one of `returns`."""
    written = {
        field: Replace(v["replace"]) if isinstance(v, dict) and "replace" in v else v
        for field, v in value["writes"].items()
    }
    rest = {"writes": written, "timeout": value.get("timeout"), "unless": value.get("unless") or ()}
    match value["kind"]:
        case "route":
            return stepwell.Route("side", written)
        case "sleep":
            return stepwell.Sleep(value["seconds"], **rest)
        case "wait":
            return stepwell.Wait(value["signal"], **rest)
        case "ask":
            return stepwell.Ask("?", into="last", id=value["id"], **rest)
        case "map":
            errors = "failures" if value["errors"] else None
            options = {"into": "recent", "limit": value["limit"], "errors": errors}
            return stepwell.Map(child, value["inputs"], **options, **rest)
    return written
