"""Steps that the tests of workflows share, and a way to run one with a restart at every moment."""

from stepwell import Signal, step
from stepwell.format import dump_events
from stepwell.testing import Runner

go = Signal("go")


@step
def echo(n: int = 0) -> int:
    return n


def restarting(call, **options):
    """The handle of the call's run, once that has ended or parked."""
    runner = Runner([call.target], auto=False, **options)
    run = runner.start(call)
    while runner.step():
        runner.restart()
    return run


def stored(run):
    """The text of each moment."""
    return [dump_events(entry.events)[1] for entry in run.history()]
