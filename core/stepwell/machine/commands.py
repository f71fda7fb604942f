"""All that can be asked of a run."""

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from stepwell.machine.run import Result, Sent, Visit
from stepwell.values.shape import Json


@attrs.define
class Report:
    """The result of the attempt that `visit` stood at. With `final`, a failure is not retried."""

    visit: Visit
    result: Result
    final: bool = False


@attrs.frozen
class Message:
    """A row of the run's inbox."""

    number: int
    signal: Sent


@attrs.define
class Start:
    state: Json


@attrs.define
class Advance:
    """Take these results and messages, and whatever the time allows.

    A report for an attempt that the run has left behind is ignored, so after a lost race or a
    lost reply a driver can hand in the same reports again.
    """

    reports: Sequence[Report] = ()
    messages: Sequence[Message] = ()
    left_behind: int | None = None
    """The earliest stamp among the messages that did not fit into `messages`."""


@attrs.define
class Answer:
    question: str
    visit: int
    """A loop may ask under one id again. The answer is for the wait that its sender saw."""
    value: Json
    inbox: Sequence[Message] = ()
    """Looked at, not taken: one of these may have closed the question already."""


Command: TypeAlias = Start | Advance | Answer
