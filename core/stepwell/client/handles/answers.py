"""A handle's operations on questions, its run's and those of the run's descendants."""

from typing import Any

from stepwell.client import descriptions
from stepwell.client.descriptions import Question
from stepwell.client.handles import reads
from stepwell.client.handles.base import BaseHandle, O, S
from stepwell.client.handles.versions import (
    NeedsAdoption,
    adopt,
    adopter_for,
    as_adopted,
    check_meaning,
)
from stepwell.client.ops import Op
from stepwell.client.store import LoadedRun
from stepwell.errors import (
    AlreadyTerminal,
    AnswerConflict,
    InvalidValue,
    QuestionClosed,
    UnknownQuestion,
)
from stepwell.execution.results import stored_write
from stepwell.graph.graph import Graph
from stepwell.limits import check_actor, check_id, check_position
from stepwell.machine.model.commands import Answer
from stepwell.machine.model.run import CHILD_MARK
from stepwell.machine.step.waits import last_asking, open_question
from stepwell.values import by_own_type
from stepwell.values.text import same


def questions(self: BaseHandle[S, O], *, descendants: int | None = None) -> Op[list[Question]]:
    """The open questions of the run, and then those of its descendants, oldest first.

    With `descendants`, those of at most so many.
    """
    limit = None if descendants is None else check_position("descendants", descendants)
    loaded, found = (yield from self._load()), []
    for asking in [loaded, *(yield from reads.descendants(self, loaded, "asking", limit))]:
        graph = yield from self._graph(asking.run.fingerprint)
        prefix = "" if asking is loaded else f"{asking.run.id}/"
        adopter = None if prefix else (yield from adopter_for(self, graph))
        found += descriptions.questions(*as_adopted(adopter, graph, asking.run), prefix)
    return found


def answer(
    self: BaseHandle[S, O], question: Question | str, value: Any, *, actor: str | None = None
) -> Op[bool]:
    """Answer a question. The answer is checked and committed when this returns.

    Returns False if the question has this answer already, and raises `AnswerConflict` if it has
    another. A descendant's own id for a question will do while it is open, and no other has it.
    `actor` goes into the history.
    """
    check_actor(actor)
    if isinstance(question, Question):
        run_id, id, visit = question.run_id, question.id, question.visit
        id = id.partition("/")[2] if id.startswith(CHILD_MARK) else id
    elif isinstance(question, str) and question.startswith(CHILD_MARK):
        (run_id, _, id), visit = question.partition("/"), None
    else:
        run_id, id, visit = self.id, check_id("a question's id", question), None
    if run_id != self.id:
        check_id("a run's id", run_id)
        return (yield from _answer_below(self, run_id, id, visit, value, actor))
    try:
        return (yield from _answer(self, id, visit, value, actor))
    except UnknownQuestion:
        below = [q for q in (yield from questions(self)) if q.id == f"{q.run_id}/{id}"]
        if len(below) > 1:
            raise UnknownQuestion(
                f"{len(below)} descendants ask {id!r}; answer one of those that questions() gives"
            ) from None
        if not below:
            raise
    return (yield from answer(self, below[0], value, actor=actor))


def _answer_below(
    self: BaseHandle[S, O],
    run_id: str,
    id: str,
    visit: int | None,
    value: object,
    actor: str | None,
) -> Op[bool]:
    [loaded] = yield from self._store.load(self.scope, [run_id])
    if not loaded or not loaded.run.parent or self.id not in loaded.run.parent.ancestors:
        raise UnknownQuestion(f"question {id!r} is not of run {self.id!r} or its descendants")
    # We lack the descendant's classes, but a Python value brings its own.
    value = by_own_type(value, "answer") if self._program else value
    return (yield from _answer(self._relative(run_id, loaded.run.flow), id, visit, value, actor))


def _answer(
    self: BaseHandle[S, O], id: str, visit: int | None, value: object, actor: str | None
) -> Op[bool]:
    def make(graph: Graph, loaded: LoadedRun) -> Answer:
        nonlocal visit
        wait = open_question(loaded.run, id, visit)
        assert wait.question
        visit = wait.visit
        stored, _ = stored_write(graph, self._program, wait.question.field, value, "answer")
        return Answer(id, visit, stored, loaded.inbox, actor)

    try:
        try:
            yield from _check_expressible(self, id, visit, value)
        except NeedsAdoption:
            yield from adopt(self)
        return (yield from self._command(make))
    except (QuestionClosed, AlreadyTerminal) as error:
        refusal = error

    # A run forgets its closed questions, so only its history says why this one takes no answer.
    events = [event for entry in (yield from reads.history(self)) for event in entry.events]
    asking = last_asking(events, id, visit)
    if asking is None and isinstance(refusal, QuestionClosed):
        raise UnknownQuestion(
            f"run {self.id!r} has itself asked no question {id!r}, and none is open below it; "
            "to repeat an answer to a descendant, use the full id that questions() gave"
        )
    if asking is None or (given := asking[1]) is None:
        raise refusal
    field, graph = asking[0], (yield from self._graph((yield from self._header()).fingerprint))
    if field in graph.fields and same(
        given.value, stored_write(graph, self._program, field, value, "answer")[0]
    ):
        return False
    raise AnswerConflict(f"question {id!r} has another answer already")


def _check_expressible(
    self: BaseHandle[S, O], id: str, visit: int | None, value: object
) -> Op[None]:
    """Raise `NeedsAdoption` if the run's version has no form of the answer that means the same."""
    if (program := self._program) is None:
        return
    graph = yield from self._graph((yield from self._header()).fingerprint)
    if (adopter := (yield from adopter_for(self, graph))) is None:
        return
    run = (yield from self._load()).run
    question = open_question(run, id, visit).question
    if question and question.field in program.fields and run.fingerprint == graph.fingerprint:
        own, _ = stored_write(program.graph, program, question.field, value, "answer")
        try:
            stored, _ = stored_write(graph, program, question.field, value, "answer")
        except InvalidValue:
            raise NeedsAdoption from None
        check_meaning(adopter, run, {question.field: stored}, {question.field: own})
