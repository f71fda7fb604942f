"""Times, values and waits as people read them. Each front end does its own escaping."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from stepwell import Emitted, Failure, Question, ScheduleDescription, Suspension, Waiting

_LONGEST_ITEM = 20_000
_UNITS = [("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)]
OWN_CODE = ("(start)", "(resume)")
"""The nodes that run a workflow's code between its awaits. Its outline leaves them out."""


class Remedy(NamedTuple):
    advice: str
    action: Literal["release", "resolve"] | None = "release"


REMEDIES = {
    "operator": Remedy("Someone has suspended it. Release it when it may go on."),
    "effect_unknown": Remedy("Find out whether the effect happened, and resolve it.", "resolve"),
    "undo_failed": Remedy("Mend the cause and try again, or undo it by hand.", "resolve"),
    "definition_mismatch": Remedy(
        "Deploy the old version beside the new, or give the new one what it lacks, as with was= or "
        "upgrade=. It then goes on by itself.",
        None,
    ),
    "worker_crashes": Remedy(
        "Mend the node that kills its worker and release it, or terminate it."
    ),
    "epoch_rotated": Remedy("The store was restored. Release it if it can repeat no effect."),
    "history_lost": Remedy(
        "A failover may have lost the record of its effect. Find out whether the effect happened, "
        "and resolve it.",
        "resolve",
    ),
    "damaged": Remedy("Mend its rows and release it, or terminate it."),
    "scope_disabled": Remedy("Enable its scope, and then release it."),
}
"""For each cause of a suspension."""


def advice(held: Suspension) -> str:
    earlier = [
        f"It is also suspended as {code}: {REMEDIES[code].advice}" for code in held.earlier_codes
    ]
    return " ".join([REMEDIES[held.code].advice, *earlier])


def unserved(flows: Sequence[str]) -> str:
    return f"No live worker can serve {', '.join(flows)}: none has it in a version that fits."


def counted(count: int, thing: str, plural: str = "") -> str:
    return f"{count:,} {thing if count == 1 else plural or thing + 's'}"


def length(duration: timedelta, units: int = 2) -> str:
    """In so many units, from its largest."""
    seconds = abs(duration.total_seconds())
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    counts: list[tuple[int, str]] = []
    rest = round(seconds)
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or counts:
            counts.append((count, unit))
    return " ".join(f"{count:,} {unit}" for count, unit in counts[:units] if count)


def relative(time: datetime) -> str:
    distance = time - datetime.now(UTC)
    if abs(distance) < timedelta(seconds=1):
        return "just now"
    return f"in {length(distance)}" if distance > timedelta() else f"{length(distance)} ago"


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text):,} characters)"


def brief(value: Any, most: int = 160) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), most)


def indented(value: Any, most: int) -> str:
    # Indenting is slow, and most of a huge value would be cut off anyway.
    flat = json.dumps(value, ensure_ascii=False)
    text = flat if len(flat) > 10 * most else json.dumps(value, ensure_ascii=False, indent=2)
    return shorten(text, most)


def cause(failure: Failure) -> str:
    return f"{failure.type}: {failure.message}" if failure.type else failure.message


def node(name: str) -> str:
    return "the workflow's code" if name in OWN_CODE else name


def answer_label(question: Question) -> str:
    """A workflow's answer goes to its await, by way of a field that is named after its type."""
    return "answer" if question.field.startswith("answer ") else question.field


def standing(nodes: tuple[str, ...]) -> str:
    return f"{' and '.join(nodes)} may have had an effect that is not undone"


def waiting(wait: Waiting) -> str:
    if wait.is_answered:
        return f"{wait.node} has its answer to {wait.question}, which a worker has yet to take"
    match wait.kind:
        case "signal":
            text = f"waits for the signal {' or '.join(wait.signals)}"
        case "question":
            text = f"waits for an answer to {wait.question}"
        case "children":
            assert wait.children
            counts = wait.children
            text = f"waits for {counted(counts.total, 'child', 'children')}: "
            text += f"{counts.completed:,} completed, {counts.running:,} running"
            text += f", {counts.failed:,} failed" if counts.failed else ""
        case "limit":
            text = "is held back by a limit"
        case "sleep":
            text = "wakes"
        case "retry":
            text = "is tried again"
        case "start":
            text = "starts"
    if wait.until:
        text += " " if wait.kind in ("sleep", "retry", "start") else "; times out "
        text += relative(wait.until)
    if wait.unless:
        text += f"; the signal {' or '.join(wait.unless)} ends it early"
    return f"{node(wait.node or 'the run')} {text}"


def timing(schedule: ScheduleDescription) -> str:
    if schedule.every:
        return f"every {length(schedule.every, 4)}"
    return f"{schedule.cron} ({schedule.timezone})"


def emitted(item: Emitted) -> str:
    """Text as it is, so that tokens join up. Anything else as JSON, on a line of its own."""
    if isinstance(item.value, str):
        return shorten(item.value, _LONGEST_ITEM)
    return brief(item.value, _LONGEST_ITEM) + "\n"
