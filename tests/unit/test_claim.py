"""The states of a claim, driven by hand."""

import contextvars

import pytest

from stepwell import Limit, Sleep
from stepwell.execution.claim import Claim
from stepwell.execution.inputs import first_state
from stepwell.machine import Run, decide
from stepwell.machine.model.commands import Start
from stepwell.machine.model.messages import Message, Stop
from tests.support.flows import State, line


class Host:
    resources, draining = None, False

    def __init__(self, flow, **options):
        self.program, self.evidence = flow.compile(), []
        graph = self.graph = self.program.graph
        state, _ = first_state(graph, self.program, State(), "input")
        self.run = decide(graph, Run("scope", "id"), Start(state), 1).run
        options = {"holder": 7, "inherited": False} | options
        self.claim = Claim(self, Run("scope", "id"), self.program, print, **options)

    def time(self):
        return 1

    def body(self, program, node, *, undo):
        return program.bodies[node]

    def callee(self, program):
        return program

    def keep_evidence(self, run, report, revision=0):
        self.evidence.append((report.visit.node, revision))

    def load(self, *inbox):
        assert self.claim.next_state() == "loading"
        self.claim.loaded(self.graph, self.run, inbox)

    def attempt(self):
        attempts = self.claim.start_attempts()
        for attempt in attempts:
            self.claim.reported(attempt, contextvars.copy_context().run(attempt.call))
        return len(attempts)

    def propose(self, **options):
        assert self.claim.next_state() == "deciding"
        return self.claim.propose(**options)

    def commit(self, **options):
        moment = self.propose(**options).moment
        self.claim.committed()
        self.run = moment.run
        return [type(event).__name__ for event in moment.events]


def test_it_goes_on_until_the_run_parks():
    host = Host(line(lambda state: None, lambda state: Sleep(9)))
    assert host.attempt() == 0
    host.load()
    assert (host.attempt(), host.commit(), host.claim.state) == (
        1,
        ["Finished", "Scheduled"],
        "idle",
    )
    assert (host.attempt(), host.commit(), host.claim.state) == (1, ["Parked"], "ended")


def test_it_asks_for_one_thing_at_a_time():
    host = Host(line(lambda state: None, lambda state: None))
    host.load()
    host.attempt()
    host.propose()
    host.claim.notify()
    assert (host.claim.next_state(), host.claim.state) == (None, "committing")
    host.claim.committed()
    assert (host.attempt(), host.claim.next_state()) == (0, "loading")


@pytest.mark.parametrize("why", ["busy", "revision_changed", "inbox_changed"])
def test_a_refused_moment_is_decided_again_with_no_new_attempt(why):
    host = Host(line(lambda state: None))
    host.load()
    host.attempt()
    host.propose()
    host.claim.refused(why)
    if why != "busy":
        host.load()
    assert (host.attempt(), host.commit()) == (0, ["Finished", "Completed"])


def test_a_crash_and_a_cancel_are_recorded_before_any_node_starts():
    inherited, cancelled = (Host(line(lambda s: None), inherited=it) for it in (True, False))
    inherited.load()
    cancelled.load(Message(1, 1, Stop()))
    assert (inherited.attempt(), inherited.commit(), inherited.attempt()) == (0, ["Crashed"], 1)
    assert (cancelled.attempt(), cancelled.commit()[0]) == (0, "Cancelled")


def test_a_limited_run_starts_no_node_until_it_is_admitted():
    passing, waiting = (Host(line(len, settings={"limits": Limit(concurrency=1)})) for _ in "ab")
    for host in (passing, waiting):
        host.load()
        assert (host.attempt(), host.claim.next_state()) == (0, "at_gates")
    passing.claim.admitted()
    waiting.claim.refused("limited")
    assert (passing.attempt(), waiting.attempt(), waiting.claim.state) == (1, 0, "ended")


def test_a_crowded_driver_gets_the_run_back_between_steps():
    host = Host(line(lambda state: None, lambda state: None))
    host.load()
    host.attempt()
    assert (host.commit(crowded=True), host.claim.state) == (["Finished", "Scheduled"], "ended")


def test_a_permit_is_used_by_a_closing_driver_and_its_lost_result_is_evidence():
    host = Host(line(lambda state: None, effect="once"))
    host.load()
    assert (host.attempt(), host.commit()) == (0, ["Permitted"])
    host.draining = True
    assert (host.claim.has_work_in_hand, host.attempt()) == (True, 1)
    host.propose()
    host.claim.refused("claim_lost")
    assert (host.claim.state, host.evidence) == ("ended", [("n1", 3)])
