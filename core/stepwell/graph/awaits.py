"""A workflow's awaits as its document has them, and which is which in two versions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final

import attrs

from stepwell.values.shape import Json

BEGIN: Final = "(start)"
"""The node that runs the function from its top."""
RESUME: Final = "(resume)"
"""The node that enters the function at an await that has ended, with its value or its error."""

# The fields of the state, besides the input, the output and the locals.
AT: Final = "at"
OUTCOME: Final = "outcome"
"""How the await ended: "ok", "error", "timeout", "cancel", or the field of a signal."""
AWAITED: Final = "awaited"
"""The field that will have the value of a wait, if it has one."""
CHILD: Final = "child"
CHILDREN: Final = "children"
CANCEL: Final = "cancel"
LOCAL: Final = "$"
"""What a local's key starts with."""


def result_field(step: str) -> str:
    return f"result of {step}"


def signal_field(name: str) -> str:
    return f"signal {name}"


@attrs.frozen
class Await:
    name: str
    """Its node."""
    what: str
    """What it awaits, such as a step's name."""
    step: str | None
    """The step that runs in the workflow's own run, if it awaits one."""
    is_labelled: bool
    digest: str
    """Of its expression, if others await the same."""
    keeps: Sequence[str]
    """The locals that are stored there. Those that start with a dot are the compiler's."""
    needs: Sequence[str]
    """Those of them that the code after it may read."""
    is_in_try: bool

    def describe(self) -> Json:
        return {
            "name": self.name,
            "what": self.what,
            "step": self.step,
            "labelled": self.is_labelled,
            "digest": self.digest,
            "keeps": list(self.keeps),
            "needs": list(self.needs),
            "in_try": self.is_in_try,
        }

    @classmethod
    def read(cls, stored: Json) -> "Await":
        keys = "name", "what", "step", "labelled", "digest", "keeps", "needs", "in_try"
        return cls(*(stored[key] for key in keys))


def match(old: Sequence[Await], new: Sequence[Await]) -> dict[str, str]:
    """The new name of each old await that is beyond doubt. Both are in the order of the source."""
    labelled = {(found.name, found.what) for found in new if found.is_labelled}
    matched = {found.name: found.name for found in old if (found.name, found.what) in labelled}
    groups = defaultdict[str, tuple[list[Await], list[Await]]](lambda: ([], []))
    for side, awaits in enumerate([old, new]):
        for found in awaits:
            if not (found.name in matched and (found.name, found.what) in labelled):
                groups[found.what][side].append(found)
    pairs = []
    for olds, news in groups.values():
        # A label that is new marks an await that is new, unless the count says otherwise.
        unlabelled = [found for found in news if not found.is_labelled]
        news = news if len(news) == len(olds) else unlabelled
        if len(olds) == len(news) == 1:
            matched[olds[0].name] = news[0].name
        elif len(olds) == len(news):
            pairs.append((olds, news))
    landmarks = dict(matched)
    for olds, news in pairs:
        if _are_in_place(olds, news, old, new, landmarks):
            matched |= {one.name: other.name for one, other in zip(olds, news, strict=True)}
    return matched


def _are_in_place(
    olds: list[Await],
    news: list[Await],
    old: Sequence[Await],
    new: Sequence[Await],
    landmarks: dict[str, str],
) -> bool:
    """Whether nothing says that awaits of the same thing have changed places."""
    for one, other in zip(olds, news, strict=True):
        has_moved = one.digest != other.digest and (
            any(one.digest == found.digest for found in news)
            or any(other.digest == found.digest for found in olds)
        )
        before = {landmarks.get(found.name) for found in old[: old.index(one)]} - {None}
        now_before = {found.name for found in new[: new.index(other)]} & {*landmarks.values()}
        if has_moved or before != now_before:
            return False
    return True
