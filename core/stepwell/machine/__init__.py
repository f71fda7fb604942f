"""The pure core. It reads no clock, draws no random number, logs nothing and does no I/O.

A run is the fold of its events, and three functions are all that a driver needs:

    evolve(run, event)                -> run      the only way that a run changes; needs no flow
    plan(graph, run, now)             -> tasks    which nodes to attempt now
    decide(graph, run, command, now)  -> Moment   or raises a typed refusal

A driver attempts the tasks, hands their results and the run's messages to `decide`, and stores
the moment. Only once it is stored may the driver act on `moment.run`.

A run has at most one superstep at a time: its `visits`. While they last, the state stands still.
When the last of them has a final result, one moment crosses the barrier (`step/barrier`): it folds
the writes, follows the edges, ends the waits that can end (`step/waits`), and either schedules the
next superstep, parks the run or completes it. A run that fails or is cancelled is `closing` until
its nodes and children have stopped and its `pending_undos` have run (`lifecycle/ending`).

All values here are in their stored JSON form. The one thing read from outside is a time zone's
rules, for a cron schedule.
"""

from stepwell.machine.decide import decide
from stepwell.machine.evolve import evolve, fold
from stepwell.machine.model.moment import Disposition, Moment
from stepwell.machine.model.run import Run
from stepwell.machine.plan import Task, plan

__all__ = ["Disposition", "Moment", "Run", "Task", "decide", "evolve", "fold", "plan"]
