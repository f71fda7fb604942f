"""Things that happen to a run of a random flow, fed straight to the machine.

Run as a program, it plays the specs and scripts on its standard input and prints their logs.
"""

import itertools
import json
import sys

from hypothesis import strategies as st

from stepwell import Fail, errors
from stepwell.execution.deploys import examine, successors
from stepwell.execution.results import failed, result_of
from stepwell.format import dump_events, load_run
from stepwell.graph.lineage import Lineage, StoredVersion
from stepwell.machine import Run, decide, plan
from stepwell.machine.lifecycle.adoption import Stranded
from stepwell.machine.model import commands as c
from stepwell.machine.model.messages import (
    ChildOutcome,
    Message,
    RunOutcome,
    Signalled,
    Stop,
    UnreadMessage,
)
from stepwell.machine.model.run import StartOptions
from stepwell.times import SECOND
from stepwell.values import to_stored
from tests.property.specs import (
    NODES,
    SIGNALS,
    Everything,
    Other,
    Wider,
    build,
    rarely,
    returned,
    returns,
    small,
    writes,
)

BLANK = Run("scope", "id")
REFUSALS = (
    errors.QuestionClosed,
    errors.AlreadyTerminal,
    errors.UnresolvedEffect,
    errors.DefinitionMismatch,
)

# For each node what it returns, or None while it is still running.
reports = st.lists(
    rarely(st.none(), ..., 5).flatmap(lambda x: returns if x else st.none()), min_size=4, max_size=4
)
HAPPENINGS = {
    "report": reports,
    "signal": st.tuples(st.sampled_from(list(SIGNALS)), small),
    "answer": small,
    "tick": small,
    "child": st.tuples(small, small),
    "mend": st.none() | writes,
    "crash": st.none(),
    "suspend": st.none(),
    "cancel": rarely(st.just(True), False),
    "deploy": st.sampled_from(["wider", "base", "other"]),
}
_WEIGHTED = [*["report"] * 8, *["signal", "answer", "tick", "child", "mend"] * 3, *HAPPENINGS]
happening = st.sampled_from(_WEIGHTED).flatmap(
    lambda kind: st.tuples(st.just(kind), HAPPENINGS[kind])
)
happenings = st.lists(happening, min_size=20, max_size=50)


class Play:
    """The least that a driver does for one run. `carry` gives the run that it decides on."""

    def __init__(self, spec, carry=lambda run, moments: run):
        self.versions = {
            "base": build(spec).compile(),
            "wider": build(spec, Wider).compile(),
            "other": build(spec, Other).compile(),
        }
        self.lineage = Lineage(tuple(StoredVersion.of(p.graph) for p in self.versions.values()))
        self.program = self.deployed = self.versions["base"]
        self.carry, self.now, self.holder, self.inherited = carry, SECOND, 1, False
        self.inbox, self.children, self.numbers = [], [], itertools.count()
        self.stops, self.attempts, self.reported = [], [], []
        options = StartOptions(deadline=spec["deadline"] and self.now + spec["deadline"] * SECOND)
        start = c.Start(to_stored(self.program.state, Everything(), "input"), None, options)
        self.moments = [decide(self.program.graph, BLANK, start, self.now)]

    @property
    def run(self):
        return self.moments[-1].run

    def happen(self, kind, detail):
        """Returns the code of a refusal."""
        self.loaded = self.carry(self.run, self.moments)
        try:
            if command := getattr(self, kind)(detail):
                self.commit(command)
        except REFUSALS as refusal:
            return refusal.code
        return None

    def commit(self, command):
        moment = decide(self.program.graph, self.loaded, command, self.now)
        self.inherited &= not isinstance(command, c.Advance)
        self.inbox = [message for message in self.inbox if message not in moment.taken]
        self.children += [started.run for started in moment.children]
        self.stops += [id for id, _ in moment.messages]
        self.moments += [moment] if moment.events else []
        self.loaded = moment.run

    def tasks(self):
        """As in a worker, a crash and a stop go on the record first."""
        if self.inherited or any(isinstance(message.content, Stop) for message in self.inbox):
            return []
        return plan(self.deployed.graph, self.run, self.now, self.holder)

    def advance(self, reports=(), running=()):
        mismatch = None
        if self.deployed is not self.program and not self.loaded.ending:
            found = examine(
                successors(self.lineage, self.program.graph, [self.deployed]),
                self.loaded,
                self.inbox,
            )
            if isinstance(found, Stranded):
                mismatch = str(found)
            else:
                self.program = self.deployed
                self.commit(found[1])
        return c.Advance(
            *(reports, self.inbox),
            holder=self.holder,
            inherited=self.inherited,
            running=running,
            alone=True,
            mismatch=mismatch,
        )

    def send(self, content):
        if not self.run.ending:
            self.inbox.append(Message(next(self.numbers), self.now, content))

    def report(self, values):
        reports, running = [], []
        for task in self.tasks():
            node, value = task.visit.node, values[NODES.index(task.visit.node)]
            if value is None:
                running.append(node)
                continue
            self.attempts.append(task)
            if value["kind"] == "raise":
                result = failed(node, Fail("no") if value["final"] else ValueError("boom"))
                harmless = value["final"] or value["harmless"]
                reports.append(c.AttemptReport(task.visit, result, value["final"], harmless))
            else:
                result = result_of(
                    self.program.graph, self.program, "", returned(value), lambda p: p
                )
                reports.append(c.AttemptReport(task.visit, result))
        # After a lost reply, old reports come again. They must count for nothing.
        repeated, self.reported = self.reported[-6:], self.reported + reports
        return self.advance([*repeated, *reports[::-1], *reports], running)

    def tick(self, seconds):
        self.now += seconds * SECOND + 1

    def signal(self, detail):
        self.now += 1
        self.send(Signalled(*detail, "id"))

    def child(self, detail):
        which, output = detail
        if self.children:
            self.now += 1
            link = self.children.pop(which % len(self.children)).parent
            outcome = (
                RunOutcome(output) if output else RunOutcome(failure=errors.Failure("child", "x"))
            )
            self.send(ChildOutcome(link.visit, link.index, outcome, 1, bool(output)))

    def answer(self, number):
        self.now += 1
        asking = [wait for wait in self.loaded.waits.values() if wait.question]
        inbox = [UnreadMessage(m.at, getattr(m.content, "name", None)) for m in self.inbox]
        wait = asking and asking[number % len(asking)]
        return wait and c.Answer(wait.question.id, wait.visit, number, inbox)

    def crash(self, _):
        self.holder, self.inherited = self.holder + 1, True

    def deploy(self, version):
        self.holder, self.deployed = self.holder + 1, self.versions[version]

    def cancel(self, at_once):
        self.send(Stop(at_once=at_once))

    def suspend(self, _):
        return c.Suspend(reason="hold")

    def mend(self, written):
        stuck = sorted((v for v in self.loaded.visits.values() if v.stuck), key=lambda v: v.node)
        if not stuck:
            return c.Release([self.deployed.graph], self.lineage)
        value = written is not None and returned({"kind": "writes", "writes": written})
        return c.Resolve(
            stuck[0],
            None if written is None else result_of(self.program.graph, self.program, "", value),
        )


def play(spec, script, *carry):
    played = Play(spec, *carry)
    for happening in script:
        played.happen(*happening)
    return played


def log_of(moments):
    return [dump_events(moment.events) for moment in moments]


def restarted(run, moments):
    return load_run(BLANK, log_of(moments), len(moments))


if __name__ == "__main__":
    print(json.dumps([log_of(play(*case).moments) for case in json.load(sys.stdin)]))
