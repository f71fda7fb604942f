"""What of an unfinished run's past may go."""

from stepwell.machine.model.events import Baseline
from stepwell.machine.model.run import Run


def baseline(run: Run) -> Baseline | None:
    """What stands for the history of `run`. One that is closing needs its own, to be retried."""
    return None if run.closing or run.ending else Baseline(run)


def needs_children_from(run: Run) -> int | None:
    """The descendants of waits that are still open have all ended after this time, if at all."""
    return min(
        (wait.opened_at - wait.moved for wait in run.all_waits() if wait.calls), default=None
    )
