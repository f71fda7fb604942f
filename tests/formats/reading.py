"""Reads a fixture's store, and finishes its runs. Its maker and its test do both alike."""

import contextlib
import hashlib
import json

import attrs

from stepwell import StepwellError
from stepwell.errors import AlreadyTerminal, Compacted, QuestionClosed
from stepwell.format import dump_snapshot
from stepwell.machine import Run, fold
from tests.formats.flows import GATES
from tests.support.waiting import until

SCOPES = ("default", "acme", "closed")
STREAMS = ("news", "unread", "closed")
ENDINGS = ("completed", "failed", "cancelled")


def plain(value):
    """As it comes back from a JSON file."""
    return json.loads(json.dumps(value, default=str))


def handles(client):
    for scoped in map(client.scoped, SCOPES):
        for found in scoped.runs(limit=1000):
            yield f"{scoped.scope}/{found.id}", scoped.run(found.flow, found.id)


def folds(run):
    """The whole run after each of its moments."""
    folded = Run(run.scope, run.id)
    for entry in run.history():
        yield (folded := fold(folded, [entry.events]))


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _state_at(run, revision):
    with contextlib.suppress(Compacted):
        return _digest(json.dumps(run.state_at(revision)))


def _read_run(run):
    found, history = run.describe(), run.history()
    suspension = found.suspension
    return {
        "head": [found.flow, found.fingerprint, found.revision, found.parent, found.started_at],
        "options": [found.labels, found.priority, found.deadline, repr(found.origin)],
        "ending": [found.closing, found.status in ENDINGS and found.status, repr(found.failure)],
        "state": found.state,
        "pending": [found.pending, found.unread],
        # The others come and go with the time.
        "waits": [[w.node, w.kind, w.until, w.signals, w.unless] for w in found.waits if w.visit],
        "questions": [[q.id, q.prompt, q.data, q.schema, q.objection] for q in run.questions()],
        "suspension": suspension
        and [suspension.code, suspension.reason, suspension.actor, suspension.node, suspension.at],
        "before": suspension and [suspension.earlier_status, suspension.earlier_codes],
        "evidence": [[late.node, late.attempt, late.at, late.result] for late in found.evidence],
        "emitted": [[item.value, item.node, item.execution] for item in _drain(run.stream())],
        "children": [child.id for child in run.children()],
        "times": _digest(json.dumps(plain([[entry.revision, entry.at] for entry in history]))),
        "states": [_state_at(run, entry.revision) for entry in history],
        "folds": [_digest(dump_snapshot(folded)[1]) for folded in folds(run)],
    }


def _drain(receiver):
    with contextlib.suppress(StepwellError):
        yield from iter(receiver.try_recv, None)


def read_store(client):
    """All that a client can see, by key. Each old state and each fold is there as a digest."""
    seen = {key: _read_run(run) for key, run in handles(client)}
    for name in STREAMS:
        items = client.stream(name).read()
        seen[f"stream {name}"] = [[item.offset, item.at, item.value] for item in items]
    seen["consumer"] = client.stream("news").subscribe(consumer="mailer").try_recv().offset
    for found in client.schedules():
        timing = [found.cron, found.timezone, found.every, found.overlap, found.missed]
        place = [found.paused, found.next_tick, found.last_tick, found.last_run]
        options = [found.flow, found.input, found.labels, found.priority, found.deadline]
        seen[f"schedule {found.name}"] = [timing, place, options]
    seen["labelled"] = [found.id for found in client.runs(labels={"team": "a"})]
    return plain(seen)


def prepare_to_finish(client, admin, ledger):
    """Call it before a worker opens, so that no schedule adds to the runs."""
    for gate in GATES:
        ledger.open(gate)
    for found in client.schedules():
        client.schedule(found.name).pause()
    admin.enable_scope("closed")
    admin.release("scope_disabled")


def _nudge(run):
    """Give the run what it waits for. Returns how it has ended, if it has."""
    found = run.describe()
    if found.status in ENDINGS:
        return [found.status, found.state, found.failure and found.failure.code]
    code = found.suspension and found.suspension.code
    with contextlib.suppress(AlreadyTerminal, QuestionClosed):
        if code == "effect_unknown":
            run.resolve(retry=True)
        elif code and code != "definition_mismatch":
            run.release()
        for wait in found.waits:
            if wait.kind == "start":
                run.cancel()
            elif wait.kind == "question" and not wait.is_answered:
                run.answer(wait.question, 3)
            elif "go" in wait.signals + wait.unless and found.status == "waiting":
                run.signal("go", id=f"finish {wait.visit}")
    return None


def is_at_rest(client):
    return not any(client.scoped(scope).runs(status=["ready", "running"]) for scope in SCOPES)


def finish(client):
    """Drive every run to its end, with a worker open, and return the endings."""
    endings = {}

    def all_have_ended():
        if not is_at_rest(client):  # A signal would race the cancels that are on their way.
            return False
        runs = dict(handles(client))
        endings.update({key: _nudge(run) for key, run in runs.items() if not endings.get(key)})
        return all(endings.values()) and len(dict(handles(client))) == len(endings)

    until(all_have_ended, endings, deadline=90)
    return plain(endings)


def unused_fields(values):
    """The fields, of the classes within `values`, that are never other than their defaults."""
    unused, used = set(), set()
    while values:
        value = values.pop()
        if attrs.has(type(value)):
            for field in attrs.fields(type(value)):
                default, found = field.default, getattr(value, field.name)
                default = default.factory() if isinstance(default, attrs.Factory) else default
                (unused if found == default else used).add(f"{type(value).__name__}.{field.name}")
                values.append(found)
        elif isinstance(value, list | tuple | dict):
            values.extend(value.values() if isinstance(value, dict) else value)
    return unused - used
