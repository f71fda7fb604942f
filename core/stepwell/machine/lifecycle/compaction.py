"""Which parts of an unfinished run's history can be deleted."""

from stepwell.machine.model.events import Baseline
from stepwell.machine.model.run import Run


def baseline(run: Run) -> Baseline | None:
    """The event that replaces the run's history. A closing run keeps that, since retry reads it."""
    return None if run.closing or run.ending else Baseline(run)


def needs_children_from(run: Run) -> int | None:
    """Descendants that ended before this time belong to no open wait, and can be deleted."""
    return min(
        (wait.opened_at - wait.moved for wait in run.all_waits() if wait.calls), default=None
    )
