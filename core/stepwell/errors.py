"""Every error that Stepwell raises. A `code` never changes; a message says what to do."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

NOT_A_VALUE = "stepwell_not_a_value"
"""Marks a field of ours that a flow's state leaves out, so that it changes no fingerprint."""


@attrs.frozen
class Failure:
    """Why an attempt or a run failed, as text, so that it can always be stored.

    If an exception caused it, `type` names the exception, and `code` is `node_failed` or the
    code of a `StepwellError`. If it came up from a child, `run_id` says which.
    """

    code: str
    message: str
    node: str | None = None
    type: str = ""
    traceback: str = ""
    run_id: str | None = None
    exception: Any = attrs.field(default=None, eq=False, repr=False, metadata={NOT_A_VALUE: True})
    """For the engine: what a calling workflow rebuilds the exception from."""
    standing: tuple[str, ...] = attrs.field(
        default=(), eq=False, repr=False, metadata={NOT_A_VALUE: True}
    )
    """In a run's failure: the failed nodes that may have had an effect and were not undone."""

    def __str__(self) -> str:
        text = self.message
        if self.type:
            text = f"node {self.node!r} raised {self.type}: {text}"
        if self.standing:
            nodes = " and ".join(f"node {node!r}" for node in self.standing)
            text += f"; {nodes} may have had an effect that was not undone (see undo_on_failure=)"
        return printable(text)


@attrs.frozen
class ChildFailure:
    """A failed child of `All` or `Map`, by the position of its input."""

    index: int
    failure: Failure


def printable(text: str) -> str:
    """Escape what a terminal or a log would act on. Line breaks stay, indented."""
    return "\n    ".join(
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        for line in text.split("\n")
    )


class StepwellError(Exception):
    """The base of Stepwell's errors."""

    code: ClassVar[str] = "stepwell_error"


class InvalidArgument(StepwellError, ValueError):
    """An option, a name or an id is not acceptable."""

    code = "invalid_argument"


class InvalidFlow(StepwellError):
    """A flow does not compile. `faults` lists everything that is wrong with it."""

    code = "invalid_flow"

    def __init__(self, flow: str, faults: Sequence[str]) -> None:
        super().__init__(flow, faults)
        self.flow = flow
        self.faults = tuple(faults)

    def __str__(self) -> str:
        return "\n  - ".join([f"flow {self.flow!r} does not compile:", *self.faults])


class InvalidValue(StepwellError, ValueError):
    """A value does not fit its declared type, or would not come back exactly."""

    code = "invalid_value"


class TooLarge(StepwellError):
    """Something is past a stated limit."""

    code = "too_large"


class DecodeError(StepwellError):
    """Stored data is damaged, or no longer fits the type that reads it."""

    code = "decode_error"


class NewerFormat(DecodeError):
    """A later version of Stepwell stored this, in `format`. It is not damaged."""

    code = "newer_format"

    def __init__(self, what: str, format: int) -> None:
        super().__init__(what, format)
        self.format = format

    def __str__(self) -> str:
        return f"{self.args[0]} is in the newer format {self.format}; upgrade Stepwell to read it"


class UnknownFlow(StepwellError):
    """No flow of that name is known."""

    code = "unknown_flow"


class UnknownSignal(StepwellError):
    """The run's flow declares no signal of that name."""

    code = "unknown_signal"


class UnknownQuestion(StepwellError):
    """The run never asked a question with that id."""

    code = "unknown_question"


class QuestionClosed(StepwellError):
    """The question's wait has ended without an answer."""

    code = "question_closed"


class AnswerConflict(StepwellError):
    """The question already has another answer."""

    code = "answer_conflict"


class RunNotFound(StepwellError):
    """The scope has no run of that flow with that id."""

    code = "run_not_found"


class StartConflict(StepwellError):
    """The id belongs to a run with another flow or input."""

    code = "start_conflict"


class SignalConflict(StepwellError):
    """The signal id was used before with another name or value."""

    code = "signal_conflict"


class AlreadyTerminal(StepwellError):
    """The run has ended and takes no more commands."""

    code = "already_terminal"


class RevisionConflict(StepwellError):
    """The run is no longer at the revision that the command expected."""

    code = "revision_conflict"


class DefinitionMismatch(StepwellError):
    """No deployed version of the flow fits the run."""

    code = "definition_mismatch"


class UnresolvedEffect(StepwellError):
    """The run is suspended over an effect with an unknown outcome, which needs `resolve`."""

    code = "unresolved_effect"


class NothingToResolve(StepwellError):
    """The run has no one node with an unknown effect or a failed undo."""

    code = "nothing_to_resolve"


class CannotRetry(StepwellError):
    """The run has not failed, or cannot go on from where it did."""

    code = "cannot_retry"


class CannotFork(StepwellError):
    """No run can start from that revision."""

    code = "cannot_fork"


class Compacted(StepwellError):
    """That revision is part of a history that has been replaced by a baseline."""

    code = "compacted"


class ScheduleNotFound(StepwellError):
    """The scope has no schedule of that name."""

    code = "schedule_not_found"


class ResultTimeout(StepwellError, TimeoutError):
    """The run did not end in the time given. It goes on."""

    code = "result_timeout"


class ReceiveTimeout(StepwellError, TimeoutError):
    """Nothing came in the time given. The receiver can be used again."""

    code = "receive_timeout"


class StreamClosed(StepwellError):
    """The stream takes no more items, or has no more to give."""

    code = "stream_closed"


class OffsetExpired(StepwellError):
    """What a reader needs next has been pruned."""

    code = "offset_expired"


class HistoryLost(StepwellError):
    """A failover has lost some of what a receiver was given. It goes on after `after`."""

    code = "history_lost"

    def __init__(self, message: str, after: int | None = None) -> None:
        super().__init__(message)
        self.after = after


class AckLost(StepwellError):
    """An earlier ack of this receiver has not committed, so this one would pass over items."""

    code = "ack_lost"


class RunFailed(StepwellError):
    """The run ended in `failure`."""

    code = "run_failed"

    def __init__(self, scope: str, run_id: str, failure: Failure) -> None:
        super().__init__(scope, run_id, failure)
        self.scope, self.run_id, self.failure = scope, run_id, failure

    def __str__(self) -> str:
        return f"run {self.run_id!r} failed: {self.failure}"


class RunCancelled(RunFailed):
    """The run was cancelled or terminated, or its deadline passed."""

    code = "run_cancelled"

    def __str__(self) -> str:
        return f"run {self.run_id!r} has no result: {self.failure}"


class Fail(StepwellError):
    """Raise this in a node to fail it for good, whatever attempts remain."""

    code = "fail"


class NodeTimeout(StepwellError, TimeoutError):
    """An attempt ran past its node's `timeout`."""

    code = "node_timeout"


class WaitTimeout(StepwellError, TimeoutError):
    """What a workflow awaited has not come by its `timeout`."""

    code = "wait_timeout"


class InvalidWorkflow(StepwellError):
    """A workflow has done something that cannot be made durable. The message has the remedy."""

    code = "invalid_workflow"
