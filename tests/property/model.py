"""What the manual says that a run does, in one mutable object. It imports nothing of Stepwell.

There are no events, patches or drafts here: it keeps whole states, and copies itself to go back.
"""

import copy
from types import SimpleNamespace as Thing

SECOND = 1_000_000
FIELD_OF = {"kept": "total", "unkept": "last"}
GUARDS = {
    None: lambda new, old: True,
    "small": lambda new, old: new["total"] < 6,
    "not one": lambda new, old: new["plain"] != 1,
    "grew": lambda new, old: new["recent"] != old["recent"],
    "empty": lambda new, old: not new["members"],
}


class Fails(Exception):
    pass


def reduced(state, field, value):
    if isinstance(value, dict) and "replace" in value:
        value = value["replace"]
    elif field == "first":
        value = value if state["first"] is None else state["first"]
    elif field == "total":
        value += state["total"]
    elif field == "recent":
        value = (state["recent"] + value)[-3:]
    elif field == "members":
        value = state["members"] | set(value)
    elif field == "table":
        value = state["table"] | value
    return state | {field: value}


def written(state, writes):
    for field, value in writes.items():
        state = reduced(state, field, value)
    return state


class Model:
    def __init__(self, spec, now, max_steps):
        self.nodes, self.edges, self.now, self.max_steps = (
            spec["nodes"],
            spec["edges"],
            now,
            max_steps,
        )
        self.deadline = spec["deadline"] and now + spec["deadline"] * SECOND
        self.state = {"plain": 0, "last": 0, "first": None, "total": 0, "recent": []}
        self.state |= {"members": set(), "table": {}, "failures": []}
        self.visits, self.waits, self.left, self.joins = {}, [], [], {}
        self.inbox, self.mail, self.children, self.pending_undos = [], [], [], []
        self.holds, self.version, self.deployed = set(), "base", "base"
        self.closing = self.ending = self.failure = None
        self.reached_end = self.dead_end = self.orphaned = False
        self.steps = self.crashes = self.visited = 0
        self.attempt(lambda: (self.follow(["START"], "ok", self.state), self.conclude()))
        self.continue_ending([])

    # What can be seen of it.

    def is_overdue(self):
        return bool(
            self.deadline and self.deadline <= self.now and not (self.closing or self.holds)
        )

    def is_due(self, visit):
        winding = self.closing or self.is_overdue()
        is_open = not visit.result and not visit.stuck and visit.at <= self.now
        return is_open and (not winding or visit.permit or visit.cut or bool(visit.undo))

    def tasks(self):
        if (
            self.orphaned
            or self.version != self.deployed
            or any(m.kind == "stop" for m in self.inbox)
        ):
            return {}
        return {
            node: (visit.attempt, visit.undo.state if visit.undo else self.state)
            for node, visit in self.visits.items()
            if self.is_due(visit)
            and (
                visit.permit == "ours" or not (self.holds or self.is_once(node) or self.is_suspect)
            )
        }

    def is_once(self, node):
        return self.nodes[node]["once"] and not self.visits[node].undo

    is_suspect = False

    # What can happen to it.

    def tick(self, seconds):
        self.now += seconds * SECOND + 1

    def send(self, **message):
        if not self.ending:
            self.inbox.append(Thing(at=self.now, **message))

    def signal(self, detail):
        self.now += 1
        self.send(kind="signal", name=detail[0], value=detail[1])

    def child(self, detail):
        if self.children:
            self.now += 1
            wait, index = self.children.pop(detail[0] % len(self.children))
            self.send(kind="child", wait=wait, index=index, value=detail[1])

    def cancel(self, at_once):
        self.send(kind="stop", at_once=at_once)

    def deploy(self, version):
        self.deployed = version
        for visit in self.visits.values():
            visit.permit = visit.permit and "theirs"

    def crash(self, _):
        self.deploy(self.deployed)
        self.orphaned = True

    def suspend(self, _):
        if self.ending:
            return "already_terminal"
        return self.holds.add("operator")

    def answer(self, number):
        self.now += 1
        if not (asking := [wait for wait in self.waits if wait.kind == "ask"]):
            return None
        wait = asking[number % len(asking)]
        unread = self.mail + [message for message in self.inbox if message.kind == "signal"]
        if wait.answer or any(ended is wait for ended, _, _ in self.endings(unread)):
            return "question_closed"
        wait.answer = Thing(value=number, at=self.now)
        return None

    def mend(self, writes):
        if self.ending:
            return "already_terminal"
        stuck = sorted(node for node, visit in self.visits.items() if visit.stuck)
        if not stuck:
            if self.holds and not self.fits():
                return "definition_mismatch"
            self.crashes = min(self.crashes, 2) if "worker_crashes" in self.holds else self.crashes
            return self.holds.clear()
        visit = self.visits[stuck[0]]
        visit.stuck = False
        if writes is None:
            self.again(visit, 0)
        elif visit.undo:
            self.leave(stuck[0])
        else:
            visit.result = {"kind": "writes", "writes": writes}
        if len(stuck) == 1:
            self.holds -= {"effect_unknown", "undo_failed"}
        return None

    def report(self, values):
        if self.ending:
            return "already_terminal"
        tasks = {node: values[node] for node in self.tasks()}
        if self.fits():
            if self.version != self.deployed:
                self.holds.discard("definition_mismatch")
            self.version = self.deployed
        self.read_inbox()
        if self.ending:
            return None
        (self.holds.discard if self.fits() else self.holds.add)("definition_mismatch")
        if self.is_overdue():
            self.close("cancelled", "deadline_passed")
        self.drop_unkept()
        self.take_over()
        for node, value in tasks.items():
            if value:
                self.take_result(node, value)
        if not self.closing and not self.holds:
            self.attempt(self.go_on)
        self.continue_ending([node for node, value in tasks.items() if not value])
        if not self.ending and not self.holds:
            self.start_children()
            self.is_suspect = False
            for node, visit in self.visits.items():
                if self.is_due(visit) and self.is_once(node):
                    visit.permit = "ours"
        return None

    # How it goes on.

    def fits(self):
        return self.deployed == self.version or (self.version, self.deployed) == ("base", "wider")

    def read_inbox(self):
        inbox, self.inbox = self.inbox, []
        for message in inbox:
            if self.ending:
                return
            if message.kind == "signal":
                self.mail.append(message)
            elif message.kind == "child":
                [wait] = [w for w in self.waits + self.left if w.number == message.wait]
                wait.ended[message.index], wait.last = message.value, message.at
                self.settle([wait])
            elif message.at_once:
                self.end("cancelled")
                self.failure = "terminated"
            elif not self.closing:
                self.close("cancelled", "cancelled")

    def take_over(self):
        lost = False
        for node, visit in self.visits.items():
            if visit.result or visit.stuck or visit.at > self.now:
                continue
            if visit.permit == "theirs":
                visit.stuck = True
                self.holds.add("effect_unknown")
            elif self.orphaned and not self.is_suspect and (visit.permit or not self.is_once(node)):
                lost, visit.cut = True, visit.cut or self.nodes[node]["undo"]
        self.orphaned = False
        if lost:
            self.crashes += 1
            self.is_suspect = self.crashes >= 2
            self.holds |= {"worker_crashes"} if self.crashes >= 4 else set()

    def take_result(self, node, value):
        visit, options = self.visits[node], self.nodes[node]
        if value["kind"] != "raise":
            visit.result = value
            return self.leave(node) if visit.undo else None
        may_retry = visit.attempt < options["attempts"] and not value["final"]
        if visit.permit and not (value["final"] or value["harmless"]):
            visit.stuck = True
            return self.holds.add("effect_unknown")
        if may_retry and (visit.undo or visit.cut or not self.closing):
            return self.again(
                visit, self.now + options["delay"] * 2 ** (visit.attempt - 1) * SECOND
            )
        if visit.undo:
            visit.stuck = True
            return self.holds.add("undo_failed")
        visit.result = value
        return None

    def again(self, visit, at):
        visit.attempt, visit.at, visit.permit = visit.attempt + 1, at, None
        self.is_suspect = self.crashes >= 2

    def leave(self, node):
        del self.visits[node]
        if not self.visits:
            self.steps, self.crashes, self.is_suspect = self.steps + 1, 0, False

    def attempt(self, work):
        try:
            work()
        except Fails as fails:
            self.close("failed", str(fails))

    def go_on(self):
        if not all(visit.result for visit in self.visits.values()):
            return
        before = copy.deepcopy(vars(self))
        try:
            self.barrier()
        except Fails:
            self.__dict__ = before
            raise
        self.end_waits()
        self.settle(self.left)
        self.drop_unkept()
        self.conclude()

    def barrier(self):
        results = {node: self.visits[node].result for node in sorted(self.visits)}
        errors = {
            n: "fail" if r["final"] else "node_failed"
            for n, r in results.items()
            if r["kind"] == "raise"
        }
        good = {node: result for node, result in results.items() if node not in errors}
        for node, code in errors.items():
            if not self.exits([node], "error"):
                raise Fails(code)
        if len({r["writes"]["plain"] for r in good.values() if "plain" in r["writes"]}) > 1:
            raise Fails("write_conflict")
        for field in ("first", "total"):
            writes = [r["writes"].get(field) for r in good.values()]
            if len({w["replace"] for w in writes if isinstance(w, dict)}) > 1:
                raise Fails("write_conflict")
        old, visits = self.state, dict(self.visits)
        for node in results:
            self.leave(node)
        for node, result in good.items():
            self.state = written(self.state, result["writes"])
            self.owe(visits[node], node, self.state)
            if "timeout" in result:
                self.park(node, visits[node], result)
        for node, code in errors.items():
            self.follow([node], "error", old, code)
        for node, result in good.items():
            if "timeout" not in result:
                self.follow([node], "side" if result["kind"] == "route" else "ok", old)

    def owe(self, visit, node, state):
        self.pending_undos = [undo for undo in self.pending_undos if undo.visit != visit.number]
        if self.nodes[node]["undo"] and state:
            self.pending_undos.append(Thing(visit=visit.number, node=node, state=state))

    def park(self, node, visit, result):
        if result.get("id") and any(wait.id == result["id"] for wait in self.waits):
            raise Fails("duplicate_question")
        ends = [(result.get("seconds"), "ok"), (result["timeout"], "timeout")]
        seconds, outcome = min([end for end in ends if end[0] is not None], default=(None, None))
        wait = Thing(**{"id": None, "signal": None, "inputs": None} | result)
        wait.node, wait.number, wait.since, wait.at_deadline = node, visit.number, self.now, outcome
        wait.deadline = None if seconds is None else self.now + seconds * SECOND
        wait.answer, wait.started, wait.ended, wait.last = None, 0, {}, self.now
        self.waits.append(wait)

    def exits(self, sources, outcome):
        found = [
            (to, when) for froms, on, to, when in self.edges if (froms, on) == (sources, outcome)
        ]
        return sorted(found, key=lambda edge: edge[0].replace("END", "_"))

    def follow(self, sources, outcome, old, code="unhandled_outcome"):
        exits = self.exits(sources, outcome)
        targets = [to for to, when in exits if when in GUARDS and GUARDS[when](self.state, old)]
        targets = targets or [to for to, when in exits if when == "otherwise"]
        for target in targets:
            self.reached_end |= target == "END"
            if target != "END" and target not in self.visits:
                self.visits[target] = self.new_visit()
        if outcome != "ok":
            if not targets:
                raise Fails(code)
            return
        joins = {
            tuple(froms)
            for froms, *_ in self.edges
            if len(froms) > 1 and len(sources) == 1 and sources[0] in froms
        }
        for join in sorted(joins):
            self.joins[join] = self.joins.get(join, set()) | set(sources)
            if self.joins[join] == set(join):
                del self.joins[join]
                self.follow(list(join), "ok", old)
        self.dead_end |= bool(exits and not targets and not joins)

    def new_visit(self, undo=None):
        self.visited += 1
        flags = dict.fromkeys(["result", "permit", "cut", "stuck"])
        return Thing(number=self.visited, attempt=1, at=0, undo=undo, **flags)

    def takes(self, wait, signal):
        in_time = wait.deadline is None or signal.at <= wait.deadline
        not_early = signal.name == "kept" or signal.at >= wait.since
        return (
            signal.name in (wait.signal, wait.unless) and not wait.answer and in_time and not_early
        )

    def drop_unkept(self):
        self.mail = [
            s for s in self.mail if s.name == "kept" or any(self.takes(w, s) for w in self.waits)
        ]

    def to_start(self, wait):
        has_stopped = 0 in wait.ended.values() and not wait.errors
        return 0 if has_stopped else len(wait.inputs) - wait.started

    def endings(self, mail):
        """Each wait that can end, with why and when, in order of arrival."""
        waits, mail = list(self.waits), list(mail)
        while True:
            found = []
            for wait in waits:
                if wait.answer:
                    found.append((wait.answer.at, 0, 0, wait.number, wait, "answer"))
                    continue
                for place, signal in enumerate(mail, start=1):
                    if self.takes(wait, signal):
                        found.append(
                            (max(signal.at, wait.since), 0, place, wait.number, wait, signal)
                        )
                if (
                    wait.kind == "map"
                    and not self.to_start(wait)
                    and len(wait.ended) == wait.started
                ):
                    found.append((wait.last, 0, 0, wait.number, wait, "children"))
                if wait.deadline is not None and wait.deadline <= self.now:
                    found.append((wait.deadline, 1, 0, wait.number, wait, "deadline"))
            if not found:
                return
            at, *_, wait, why = min(found, key=lambda ending: ending[:4])
            waits, mail = [w for w in waits if w is not wait], [s for s in mail if s is not why]
            yield wait, why, at

    def results(self, wait):
        ended = sorted(wait.ended.items())
        writes = {"recent": [value for _, value in ended if value]}
        return writes | (
            {"failures": [i for i, value in ended if not value]} if wait.errors else {}
        )

    def end_waits(self):
        fields, successors = set(), set()
        for wait, why, at in list(self.endings(self.mail)):
            if why == "answer":
                outcome, writes = "ok", {"last": wait.answer.value}
            elif why == "deadline":
                outcome, writes = wait.at_deadline, {}
            elif why == "children":
                has_failed = 0 in wait.ended.values() and not wait.errors
                outcome, writes = ("error", {}) if has_failed else ("ok", self.results(wait))
            else:
                is_plain = why.name == wait.signal and not self.exits([wait.node], why.name)
                outcome, writes = "ok" if is_plain else why.name, {FIELD_OF[why.name]: why.value}
            if fields & writes.keys() or successors & {
                to for to, _ in self.exits([wait.node], outcome)
            }:
                return
            self.waits = [w for w in self.waits if w is not wait]
            self.mail = [signal for signal in self.mail if signal is not why]
            self.left += [wait] if wait.kind == "map" and why != "children" else []
            if why not in ("deadline", "children") or at > wait.since or wait.ended:
                self.steps = 0
            old, scheduled, self.state = self.state, set(self.visits), written(self.state, writes)
            self.owe(wait, wait.node, None if outcome == "error" else self.state)
            if outcome == "error":
                self.owe_results(wait)
            self.follow(
                [wait.node], outcome, old, "child" if outcome == "error" else "unhandled_outcome"
            )
            if fresh := self.visits.keys() - scheduled:
                fields, successors = fields | writes.keys(), successors | fresh

    def owe_results(self, wait):
        if any(wait.ended.values()):
            self.owe(wait, wait.node, written(self.state, self.results(wait)))

    def settle(self, waits):
        for wait in list(waits):
            if any(wait is left for left in self.left) and len(wait.ended) == wait.started:
                self.left = [left for left in self.left if left is not wait]
                self.owe_results(wait)

    def start_children(self):
        for wait in self.waits:
            while wait.kind == "map" and self.to_start(wait):
                if wait.started - len(wait.ended) >= (wait.limit or 99):
                    break
                self.children.append((wait.number, wait.started))
                wait.started += 1

    def conclude(self):
        if self.visits and self.steps >= self.max_steps:
            raise Fails("max_steps")
        if self.visits or self.waits:
            return
        if not self.reached_end and (self.joins or self.dead_end):
            raise Fails("incomplete_join" if self.joins else "dead_end")
        self.end("completed")

    def close(self, how, code):
        self.closing, self.failure = how, code
        self.left += [wait for wait in self.waits if wait.kind == "map"]
        self.waits = []

    def continue_ending(self, running):
        if not self.closing:
            return
        for node, visit in self.visits.items():
            if not visit.result and (visit.permit or visit.cut or visit.undo or node in running):
                return
        for node, visit in sorted(self.visits.items()):
            if visit.result and visit.result["kind"] != "raise":
                self.owe(visit, node, written(self.state, visit.result["writes"]))
            self.leave(node)
        self.settle(self.left)
        if self.left:
            return
        if self.pending_undos:
            undo = self.pending_undos.pop()
            self.visits[undo.node] = self.new_visit(undo)
        else:
            self.end(self.closing)

    def end(self, how):
        self.ending, self.closing, self.holds = how, None, set()
        self.visits, self.waits, self.left = {}, [], []
