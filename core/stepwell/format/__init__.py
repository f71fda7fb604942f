"""What is stored, and how it is read back. No stored byte comes from a Python name.

`events` and `records` write out every tag, key and default. `codec` turns those tables into a
reader and a writer for each format, and `texts` is what the rest of the engine calls.

Formats only grow. A new one may add events, kinds of messages, choices, and keys with defaults,
each marked with the format that added it, but nothing that an older one stored changes its meaning.
Everything is written in the oldest format that can hold it, so the previous release can still read
whatever uses nothing new. What it cannot read raises `NewerFormat`, which is no sign of damage.
"""

from stepwell.format.codec import NEWEST
from stepwell.format.snapshots import LARGEST_RUN, LoadCost
from stepwell.format.texts import (
    Stored,
    StoredMoment,
    check_document,
    dump_content,
    dump_emitted,
    dump_events,
    dump_outcome,
    dump_result,
    dump_schedule,
    dump_snapshot,
    load_content,
    load_emitted,
    load_events,
    load_graph,
    load_outcome,
    load_result,
    load_run,
    load_schedule,
    load_snapshot,
)

__all__ = [
    "LARGEST_RUN",
    "NEWEST",
    "LoadCost",
    "Stored",
    "StoredMoment",
    "check_document",
    "dump_content",
    "dump_emitted",
    "dump_events",
    "dump_outcome",
    "dump_result",
    "dump_schedule",
    "dump_snapshot",
    "load_content",
    "load_emitted",
    "load_events",
    "load_graph",
    "load_outcome",
    "load_result",
    "load_run",
    "load_schedule",
    "load_snapshot",
]
