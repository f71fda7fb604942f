"""The stack of visits to undo.

Only the newest one's state is kept whole. Each entry has the changes back to the state before it.
"""

from collections.abc import Iterator

import attrs

from stepwell.machine.model.patches import difference, patched
from stepwell.machine.model.run import PendingUndo, Run
from stepwell.values.shape import Json


def push(run: Run, node: str, visit: int, state: dict[str, Json]) -> None:
    back = difference(state, run.undo_state) if run.pending_undos else ()
    run.pending_undos, run.undo_state = (*run.pending_undos, PendingUndo(node, visit, back)), state


def pop(run: Run) -> None:
    run.pending_undos, run.undo_state = (
        run.pending_undos[:-1],
        patched(run.undo_state, run.pending_undos[-1].back),
    )


def entries(run: Run) -> Iterator[tuple[PendingUndo, dict[str, Json]]]:
    """Each with the state that it would be called with, newest first."""
    state = run.undo_state
    for undo in reversed(run.pending_undos):
        yield undo, state
        state = patched(state, undo.back)


def excuse(run: Run, visit: int) -> None:
    """Mark a visit as needing no undo. Its entry stays, since older states are rebuilt by it."""
    for position in reversed(range(len(run.pending_undos))):
        if (undo := run.pending_undos[position]).visit == visit:
            excused = attrs.evolve(undo, owed=False)
            run.pending_undos = (
                *run.pending_undos[:position],
                excused,
                *run.pending_undos[position + 1 :],
            )
            return
