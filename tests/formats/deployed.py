"""The fixtures' flows that a deploy changes, and what each worker is given."""

import attrs

from stepwell import END, START, Flow, Map, Wait
from tests.formats.flows import AT_ONCE, UNCHANGED, F, State, saga, until_mended


def _invoice(name, state, **options):
    flow = Flow(name, state, **options)
    flow.signal("go")
    flow.node(lambda state: None, name="book", undo=lambda state: None)
    flow.node(lambda state: Wait("go"), name="wait")
    flow.node(lambda state: Wait("go"), name="again")
    flow.chain(START, "book", "wait", "again")
    return flow


Cents = attrs.make_class("Cents", {"cents": attrs.field(type=int)})
old_invoice, old_bill = _invoice("invoice", Cents), _invoice("bill", Cents)
invoice = _invoice("invoice", State, upgrade=lambda old: {"n": old["cents"]})
bill = _invoice("bill", State)
"""It does not fit the runs of `old_bill`, which are suspended."""


def _doubt(state):
    raise ConnectionResetError


def _tour(state_class, version, older=""):
    """Its next version renames all that a run can hold."""

    def named(name):
        return {"name": f"{name} {version}", "was": f"{name} {older}" if older else ()}

    def node(name, function=lambda state: None, **options):
        return flow.node(function, **named(name), **options)

    flow = Flow("tour", state_class, version=version)
    flow.signal("go")
    flow.signal("enough")
    flow.signal(**named("unread"))
    book, doubt = (
        node("book", undo=lambda state: None),
        node("doubt", _doubt, undo=lambda state: None, retry=AT_ONCE),
    )
    # Its child is suspended, so the wait is still detached when the run is adopted.
    leave = node("leave", lambda state: Map(saga, [State("bad undo")], unless="enough"))
    wait, arrive, drop = node("wait", lambda state: Wait("go")), node("arrive"), node("drop")
    charge = node("charge", until_mended, effect="once")
    flow.edge(START, book)
    flow.edge(book, [doubt, leave, wait, arrive, drop])
    flow.edge(doubt, END, on="error")
    flow.edge(drop, END, when=F.n > 100)
    flow.edge([wait, arrive], node("joined"))
    flow.edge(leave, charge, on="enough")
    return flow


Wider = attrs.make_class("Wider", {"more": attrs.field(type=int, default=0)}, (State,), frozen=True)
old_tour, tour = _tour(State, "1"), _tour(Wider, "2", "1")

BEFORE_THE_DEPLOY = [*UNCHANGED, old_invoice, old_bill, old_tour]
AFTER_THE_DEPLOY = [*UNCHANGED, invoice, bill, tour]
FLOWS = [*AFTER_THE_DEPLOY, old_bill]
ALL_VERSIONS = [*FLOWS, old_invoice, old_tour]
