"""`explore`: a search for the shortest story that breaks a flow's invariant."""

import contextlib
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from stepwell.client.handles import Handle
from stepwell.errors import InvalidArgument, printable
from stepwell.graph.flow import Definition, programs
from stepwell.graph.parts import Signal
from stepwell.graph.refs import field_name
from stepwell.limits import check_count
from stepwell.testing.runner import Runner

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

S = TypeVar("S")
O = TypeVar("O")  # noqa: E741
R = TypeVar("R")


class Counterexample(AssertionError):
    """`story` has the steps in words, and `snippet` has them as code. The cause is the failure."""

    def __init__(self, problem: str, story: Sequence[str], snippet: str) -> None:
        steps = [f"  {number}. {printable(step)}" for number, step in enumerate(story, start=1)]
        lines = [printable(problem), "", *steps, "", "To reproduce it:", "", snippet]
        super().__init__("\n".join(lines))
        self.story, self.snippet = tuple(story), snippet


def explore(
    flow: Definition[S, O],
    *,
    invariant: Callable[[Handle[S, O], R], object],
    inputs: "SearchStrategy[S] | None" = None,
    flows: Sequence[Definition[Any, Any]] = (),
    resources: Callable[[], R] | None = None,
    stubs: Mapping[Any, Callable[..., Any]] | None = None,
    values: "Mapping[Any, SearchStrategy[Any]] | None" = None,
    faults: Collection[str] | None = None,
    stories: int = 300,
    max_events: int = 12,
    seed: int | None = 0,
) -> None:
    """Put `flow` through many stories, and raise `Counterexample` if one breaks `invariant`.

    Each story has a new `Runner` and new `resources()`. After up to `max_events` things have
    happened, the run gets all that it waits for. Then `invariant(run, resources)` must neither
    raise nor return False. `flows` are those that it calls.

    Inputs, signals and answers are drawn from their declared types, unless there is a strategy in
    `inputs`, or in `values` under the signal or the answer's field. `faults` picks from "crash",
    "repeat", "fail", "signal", "timeout" and "cancel". With `seed=None` the stories are new.
    """
    __tracebackhide__ = True
    try:
        import hypothesis
        from hypothesis import strategies as st
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("explore needs Stepwell's extra [testing]") from error
    from stepwell.testing.story import FAULTS, RUN_ID, Story

    programs(flows)
    listed = [*(other for other in flows if other is not flow), flow]
    chosen = frozenset(FAULTS if faults is None else faults)
    if not chosen <= set(FAULTS):
        raise InvalidArgument(f"faults= takes a list of some of {FAULTS}, not {faults!r}")
    if not callable(invariant) or not (resources is None or callable(resources)):
        raise InvalidArgument("invariant= takes a function, and resources= one that makes new ones")
    strategies = {
        key.name if isinstance(key, Signal) else field_name(key): strategy
        for key, strategy in (values or {}).items()
    }
    known = {n for p in programs(listed).values() for n in [*p.graph.signals, *p.graph.fields]}
    if unknown := strategies.keys() - known:
        raise InvalidArgument(f"values= has {min(unknown)!r}, which is no signal and no field")
    name = _names(sys._getframe(1))
    made = f"{name(resources, 'make_resources')}()" if resources else "None"
    arguments = [f"[{', '.join(name(one, one.name) for one in listed)}]", "resources=resources"]
    arguments += [f"stubs={name(stubs, 'stubs')}"] if stubs else []
    opening = f"resources = {made}\nrunner = Runner({', '.join(arguments)}, auto=False)"
    handle = f"runner.run({name(flow, flow.name)}, {RUN_ID!r})"
    closing = f"{name(invariant, 'invariant')}({handle}, resources)"

    def tell(data: st.DataObject) -> None:
        world: Any = resources() if resources else None
        runner = Runner(listed, stubs=stubs, resources=world, auto=False)
        story = Story(runner, data.draw, chosen, strategies)
        story.begin(flow.compile(), inputs)
        # Not a count drawn first, so that shrinking can drop any one step.
        for _ in range(max_events):
            if not data.draw(st.integers(0, 5)):
                break
            story.happen()
        story.finish()
        status = runner.run(flow, RUN_ID).describe().status
        check = closing
        try:
            if invariant(runner.run(flow, RUN_ID), world) is False:
                check = f"assert {closing}"
                raise AssertionError("it returned False")
        except hypothesis.errors.UnsatisfiedAssumption:
            raise
        except _failures() as error:
            problem = (
                f"the invariant fails on a run that is {status}: {type(error).__name__}: {error}"
            )
            code = "\n".join([opening, *(line.code for line in story.lines), check])
            raise Counterexample(problem, [line.words for line in story.lines], code) from error

    check_count("max_events", max_events)
    settings = hypothesis.settings(
        max_examples=check_count("stories", stories),
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        print_blob=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    search = settings(hypothesis.given(st.data())(tell))
    with _quiet():
        try:
            (search if seed is None else hypothesis.seed(seed)(search))()
        except Counterexample as found:
            found.__notes__ = []
            raise found.with_traceback(None) from found.__cause__


def _failures() -> tuple[type[BaseException], ...]:
    """`pytest.raises` and `pytest.fail` raise one that is no `Exception`."""
    pytest = sys.modules.get("pytest")
    return (Exception, pytest.fail.Exception) if pytest else (Exception,)


def _names(frame: Any) -> Callable[[object, str], str]:
    """What the caller calls things, so that the snippet runs where it is pasted."""
    variables = {**frame.f_globals, **frame.f_locals}
    return lambda thing, otherwise: next(
        (name for name, value in variables.items() if value is thing and name.isidentifier()),
        otherwise,
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Thousands of failed attempts are the point here, and not news."""
    log = logging.getLogger("stepwell")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
