"""The stack of visits to undo. Only the top one's state is kept whole, so it stays linear."""

import attrs

from stepwell.machine.patches import difference, patched
from stepwell.machine.run import Debt, Run
from stepwell.values.shape import Json


def push(run: Run, node: str, visit: int, state: dict[str, Json]) -> None:
    back = difference(state, run.debt_state) if run.debts else ()
    run.debts, run.debt_state = (*run.debts, Debt(node, visit, back)), state


def pop(run: Run) -> None:
    run.debts, run.debt_state = run.debts[:-1], patched(run.debt_state, run.debts[-1].back)


def excuse(run: Run, visit: int) -> None:
    """The debt stays in place, since those below it need its way back."""
    for position in reversed(range(len(run.debts))):
        if (debt := run.debts[position]).visit == visit:
            excused = attrs.evolve(debt, owed=False)
            run.debts = (*run.debts[:position], excused, *run.debts[position + 1 :])
            return
