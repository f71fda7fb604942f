"""What the dashboard's forms do. Each leads back to a page."""

import contextlib
from typing import Any

from starlette.responses import Response

from stepwell import Handle
from stepwell.errors import InvalidArgument, QuestionClosed, RevisionConflict, SignalConflict
from stepwell_console.dashboard.viewer import Viewer
from stepwell_console.forms import form_of
from stepwell_console.typed import read_json
from stepwell_console.words import answer_label


def answer(viewer: Viewer) -> Response:
    run, asked = viewer.run(), (viewer.given("question"), viewer.number("visit"))
    # With the visit, so that a page left open cannot answer a later asking under the same id.
    question = next((q for q in run.questions() if (q.id, q.visit) == asked), None)
    if question is None:
        raise QuestionClosed("this question is no longer open; the run's timeline says why")
    value = form_of(question.schema, answer_label(question)).read(viewer.form)
    run.answer(question, value, actor=viewer.access.actor)
    return viewer.redirect("run", id=run.id)


def signal(viewer: Viewer) -> Response:
    run, name = viewer.run(), viewer.given("name") or ""
    found = run.describe()
    # It would be kept for a later wait, which is not what the person was looking at.
    if not any(wait.visit == (viewer.number("visit") or 0) for wait in found.waits):
        raise RevisionConflict(
            "this wait has ended since the form was drawn; look at the run again"
        )
    schema = found.outline.signals.get(name)
    value = None if schema is None else form_of(schema, name).read(viewer.form)
    # One id for the wait, which stays open for a while after its signal has come. Only a signal
    # that was dropped leaves room for another.
    id = f"dashboard-{viewer.number('visit')}-{viewer.paths.of(run, found).dropped}"
    with contextlib.suppress(SignalConflict):
        if run.signal(name, value, id=id):
            return viewer.redirect("run", id=run.id)
    raise SignalConflict("a signal has been sent to this wait already; the timeline will show it")


def intervene(viewer: Viewer) -> Response:
    run, reason, actor = viewer.run(), viewer.given("reason"), viewer.access.actor
    match viewer.given("action"):
        case "cancel":
            run.cancel(reason, actor=actor)
        case "terminate":
            run.terminate(reason, actor=actor)
        case "suspend":
            run.suspend(reason or "", actor=actor)
        case "release":
            _check_same_suspension(viewer, run)
            run.release(reason, actor=actor)
        case "retry":
            run.retry(reason, actor=actor)
        case other:
            raise InvalidArgument(f"there is no action {other!r}")
    return viewer.redirect("run", id=run.id)


def resolve(viewer: Viewer) -> Response:
    run, reason = viewer.run(), viewer.given("reason")
    how: dict[str, Any]
    match viewer.given("how"):
        case "result":
            how = {"result": read_json(viewer.given("result") or "null", "the result")}
        case "retry":
            how = {"retry": True}
        case "fail":
            how = {"fail": reason or "resolved as failed"}
        case _:
            raise InvalidArgument("say whether the effect happened")
    if viewer.given("result") and "result" not in how:
        raise InvalidArgument("there is a result, though it did not happen; which is meant?")
    _check_same_suspension(viewer, run)
    run.resolve(**how, node=viewer.given("node"), reason=reason, actor=viewer.access.actor)
    return viewer.redirect("run", id=run.id)


def _check_same_suspension(viewer: Viewer, run: Handle[Any, Any]) -> None:
    """Not the revision, which moves with each child that ends."""
    held = run.describe().suspension
    if held is None or held.at.isoformat() != viewer.given("since"):
        raise RevisionConflict("its suspension has changed since the form was drawn; look again")


def fork(viewer: Viewer) -> Response:
    writes = read_json(viewer.given("writes") or "{}", "the writes")
    accept = [name.strip() for name in (viewer.given("accept") or "").splitlines() if name.strip()]
    forked = viewer.run().fork(viewer.number("revision") or 0, writes=writes, accept=accept)
    return viewer.redirect("run", id=forked.id)


def schedule(viewer: Viewer) -> Response:
    handle = viewer.client.schedule(viewer.given("name") or "")
    match viewer.given("action"):
        case "pause":
            handle.pause()
        case "resume":
            handle.resume()
        case "trigger":
            return viewer.redirect("run", id=handle.trigger().id)
        case other:
            raise InvalidArgument(f"there is no action {other!r}")
    return viewer.redirect("schedules")


ACTIONS = {
    action.__name__: action for action in (answer, signal, intervene, resolve, fork, schedule)
}
