"""A run's status, as users see it."""

from typing import Literal, TypeAlias

from stepwell.machine.model.run import Run

Status: TypeAlias = Literal[
    "ready", "running", "waiting", "suspended", "completed", "failed", "cancelled"
]


def status_of(run: Run, now: int, *, claimed: bool, limited: bool, has_messages: bool) -> Status:
    """The keywords are what only the store knows. A `limited` run waits at a gate.

    For lists, PostgreSQL keeps the answer in a column, by the function `run_status`.
    """
    if run.ending or run.suspensions:
        return run.ending or "suspended"
    time = run.deadline if limited else run.wake_time()
    if not has_messages and (time is None or time > now):
        return "waiting"
    return "running" if claimed else "ready"
