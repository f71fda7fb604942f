"""One story: things that happen to a run on a `Runner`, each told in words and as code."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
from hypothesis import strategies as st

from stepwell.client.handles import Handle
from stepwell.graph.compiler import Program
from stepwell.machine import Run
from stepwell.machine.model.run import SUSPEND_AFTER
from stepwell.machine.step.waits import is_over
from stepwell.testing.runner import Runner
from stepwell.testing.strategies import stored_values
from stepwell.times import to_datetime
from stepwell.values.shape import Json

RUN_ID = "run"
FAULTS = ("crash", "repeat", "fail", "signal", "timeout", "cancel")
_MOST_CRASHES = SUSPEND_AFTER - 1
"""One more in one superstep would suspend the run."""
_MOST_ROUNDS = 50

Draw = Callable[[st.SearchStrategy[Any]], Any]


@attrs.frozen
class Line:
    words: str
    code: str


class Story:
    """All that it does is a call of the public API, so that its code does just the same."""

    def __init__(
        self,
        runner: Runner,
        draw: Draw,
        faults: frozenset[str],
        values: Mapping[str, st.SearchStrategy[Any]],
    ) -> None:
        self.lines: list[Line] = []
        self._runner, self._worker, self._draw = runner, runner._worker, draw
        self._faults, self._values = faults, values
        self._crashes = 0
        self._sent: list[tuple[Run, str, tuple[Json, ...], str]] = []

    def begin(self, program: Program, inputs: st.SearchStrategy[Any] | None) -> None:
        graph = program.graph
        shape = graph.kind.input_shape(program.state)
        input = self._draw(stored_values(shape, inputs))
        self._do(f"{graph.name!r} starts with {input!r}", "start", graph.name, input, id=RUN_ID)

    def happen(self) -> None:
        """One thing of those that could happen now. The plainest come first, to shrink towards."""
        if choices := list(self._choices()):
            self._draw(st.sampled_from(self._draw(st.sampled_from(choices))))()

    def finish(self) -> None:
        """Give the run all that it waits for, until it ends or plainly never will."""
        for _ in range(_MOST_ROUNDS):
            self._settle()
            awaited = [*self._answers(), *self._signals(awaited=True)]
            if awaited:
                awaited[0]()
            elif (time := self._worker.next_timer()) is not None:
                self._pass_time(time)
            else:
                return
        self._settle()

    def _choices(self) -> Iterator[list[Callable[[], object]]]:
        programs, faults = self._worker.programs.values(), self._faults
        nodes = sorted({node for program in programs for node in program.nodes})
        repeatable = sorted({n for p in programs for n in [*p.graph.retries, *p.graph.once]})

        def each(names: list[str], action: Callable[..., object], *more: str) -> list[Any]:
            return [functools.partial(action, name, *more) for name in names]

        if not self._unfinished():
            return
        groups: list[list[Any]] = [each(nodes, self._run_until), [self._settle], [self._step]]
        groups += [self._answers(), self._signals(awaited=True)]
        if "fail" in faults:
            groups.append(each(nodes, self._fail))
        if "cancel" in faults and not self._root().ending:
            groups.append([functools.partial(self._tell, self._root(), "is cancelled", "cancel")])
        if "crash" in faults and self._crashes < _MOST_CRASHES:
            groups.append(each(nodes, self._crash, "before") + each(nodes, self._crash, "after"))
        if "repeat" in faults:
            groups.append(each(repeatable, self._lose))
        if "signal" in faults:
            repeats = [functools.partial(self._send, *sent, " again") for sent in self._sent]
            groups += [self._signals(awaited=False), repeats]
        if "timeout" in faults and (time := self._worker.next_timer()) is not None:
            groups.append([functools.partial(self._pass_time, time)])
        yield from filter(None, groups)

    def _root(self) -> Run:
        return self._worker.runs[self._runner.scope, RUN_ID].run

    def _unfinished(self) -> list[Run]:
        return [record.run for record in self._worker.runs.values() if not record.run.ending]

    def _do(self, words: str, method: str, *args: Any, **kwargs: Any) -> Any:
        self.lines.append(Line(words, f"runner.{_call(method, args, kwargs)}"))
        return getattr(self._runner, method)(*args, **kwargs)

    def _tell(self, run: Run, words: str, method: str, *args: Any, **kwargs: Any) -> None:
        who = "the run" if run.id == RUN_ID else f"its child {run.flow!r}"
        code = f"runner.run({run.flow!r}, {run.id!r}).{_call(method, args, kwargs)}"
        self.lines.append(Line(f"{who} {words}", code))
        handle: Handle[Any, Any] = self._runner.run(run.flow, run.id)
        getattr(handle, method)(*args, **kwargs)

    def _step(self) -> None:
        self._do("one moment commits", "step")

    def _run_until(self, node: str) -> None:
        self._do(f"it goes on until {node!r} has committed", "step", until=node)

    def _settle(self) -> None:
        while True:
            if self._worker.has_due:
                self._do("it goes on as far as it can", "advance")
            if not any(run.suspension("effect_unknown") for run in self._unfinished()):
                return
            self._do("an operator finds out what became of the effect", "resolve_effects")

    def _fail(self, node: str) -> None:
        self._do(f"{node!r} is going to fail", "fail", node)

    def _lose(self, node: str) -> None:
        self._do(f"{node!r} is going to do its work and then raise", "fail", node, after=True)

    def _crash(self, node: str, when: str) -> None:
        self._crashes += 1
        words = f"the worker is going to crash just {when} {node!r} commits"
        self._do(words, "crash", **{when: node})

    def _pass_time(self, time: int) -> None:
        pause = to_datetime(time) - self._runner.now
        self._do(f"{pause} passes", "advance", pause.total_seconds())

    def _value(self, run: Run, name: str, field: str) -> Json:
        shape = self._worker.programs[run.fingerprint].fields[field].write
        return self._draw(stored_values(shape, self._values.get(name)))

    def _answers(self) -> list[Callable[[], None]]:
        def answer(run: Run, id: str, field: str) -> None:
            value = self._value(run, field, field)
            self._tell(run, f"has {id!r} answered with {value!r}", "answer", id, value)

        return [
            functools.partial(answer, run, wait.question.id or "", wait.question.field)
            for run in self._unfinished()
            # A run with messages, or with a timer that has run out, may have closed it already.
            if not self._worker.runs[run.scope, run.id].inbox
            for wait in run.waits.values()
            if wait.question
            and not wait.answer
            and not is_over(self._worker.graphs[run.fingerprint], run, wait, self._worker.clock)
        ]

    def _signals(self, *, awaited: bool) -> list[Callable[[], None]]:
        def send(run: Run, name: str, field: str | None) -> None:
            value = () if field is None else (self._value(run, name, field),)
            self._sent.append((run, name, value, f"signal-{len(self._sent) + 1}"))
            self._send(*self._sent[-1])

        return [
            functools.partial(send, run, name, field)
            for run in self._unfinished()
            for name, field in self._worker.graphs[run.fingerprint].signals.items()
            if not awaited or any(name in wait.signals for wait in run.waits.values())
        ]

    def _send(self, run: Run, name: str, value: tuple[Json, ...], id: str, again: str = "") -> None:
        words = f"is sent {name!r}{''.join(f' with {v!r}' for v in value)}{again}"
        self._tell(run, words, "signal", name, *value, id=id)


def _call(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return f"{method}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
