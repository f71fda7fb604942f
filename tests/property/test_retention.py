"""Pruning and compaction never change what an unfinished run does."""

from hypothesis import given
from hypothesis import strategies as st

from stepwell import START, Call, Flow, Wait, activity
from stepwell.format import dump_events, load_run
from stepwell.machine import Run
from stepwell.machine.lifecycle.compaction import baseline
from tests.property.scripts import happenings, play
from tests.property.specs import specs
from tests.support.database import Database
from tests.support.examples import examples
from tests.support.flows import F, State


@examples(50)
@given(specs(), happenings, st.data())
def test_a_baseline_at_any_revision_gives_the_same_moments(flow, script, data):
    def from_compacted(run, moments):
        log = [moment.events for moment in moments]
        at = data.draw(st.integers(0, len(log) - 1))
        if at and (event := baseline(moments[at].run)):
            # An interrupted compaction has left any beginning.
            log = [*log[: data.draw(st.integers(1, at))], [event], *log[at + 1 :]]
        stored = [dump_events(events) for events in log]
        return load_run(Run("scope", "id"), stored, len(moments))

    assert play(flow, script, from_compacted).moments == play(flow, script).moments


@activity
async def double(n: int) -> int:
    return 2 * n


async def spin(state):
    return {"n": state.n + 1}


def saga(undone):
    """Each signal makes it call a child and spin, which soon makes its history long."""
    flow = Flow("saga", State)
    flow.signal("add", into=F.total)
    flow.node(lambda state: Wait("add", writes={"n": 0}), name="wait")
    flow.node(
        lambda state: Call(double, state.total, into=F.anything, writes={"trail": ["called"]}),
        name="call",
        undo=lambda state, ctx: undone.append((ctx.scope, state)),
    )
    flow.chain(START, "wait", "call", flow.node(spin))
    flow.edge(spin, spin, when=F.n < 55)
    flow.edge(spin, "wait", otherwise=True)
    return flow


steps = st.sampled_from(["parents", "parents", "children", "prune", "prune"]) | st.integers(1, 6)


@examples(4)
@given(st.lists(steps, min_size=25, max_size=30))
def test_a_run_that_is_pruned_at_random_does_what_its_twin_does(server_url, script):
    undone = []
    flow = saga(undone)
    with Database(server_url) as db:
        client, admin = db.client(), db.admin()
        twins = [client.scoped(scope).start(flow, State()) for scope in ("pruned", "kept")]
        workers = {"parents": db.worker([flow]), "children": db.worker([double])}
        for step in [1, 2, *["parents", "children"] * 2, "parents", "prune", *script]:
            if step == "prune":
                admin.prune(runs=0, items=0, history=0, scope="pruned")
            elif step in workers:
                while workers[step].step():
                    pass
            else:
                assert len({run.signal("add", step, id=str(step)) for run in twins}) == 1
            one, other = (run.describe() for run in twins)
            assert (one.state, one.waits, one.unread) == (other.state, other.waits, other.unread)
        assert len(twins[0].history()) < len(twins[1].history())
        for run in twins:
            run.cancel()
        with db.worker([flow, double]):
            for run in twins:
                list(run.watch())
    pruned, kept = (
        [s.total for where, s in undone if where == scope] for scope in ("pruned", "kept")
    )
    assert pruned == kept != []
