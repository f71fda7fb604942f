"""Keeps a workflow's locals as objects from one step to the next, so that none is decoded twice."""

from collections.abc import Iterable

from stepwell.execution.view import View
from stepwell.graph.awaits import LOCAL
from stepwell.graph.compiler import Program
from stepwell.machine.model.events import Event, Patched
from stepwell.machine.model.patches import Change
from stepwell.values.shape import Json
from stepwell.workflows.frames.frame import CELL, Frame
from stepwell.workflows.frames.loading import load_frame


class FrameView(View):
    __slots__ = ("_frame", "_offer", "arguments")

    def __init__(self, program: Program, stored: Json) -> None:
        self._program, self._stored = program, stored
        self._frame: Frame | None = None
        self._offer: tuple[Change, Frame, Json] | None = None
        """The last of the changes that lead to a frame, that frame, and its step's arguments."""
        self.arguments: Json = None
        """Those of the awaited step in their stored form, if that is at hand."""

    def frame(self) -> Frame:
        """Only to be read."""
        if self._frame is None:
            self._frame = load_frame(self._program.code.catalog, self._stored)
        return self._frame

    def take_frame(self) -> Frame:
        """For the function to change. Unless its changes commit, the next attempt decodes anew."""
        frame, self._frame = self._frame or self.frame(), None
        return frame

    def offer(self, changes: tuple[Change, ...], frame: Frame, arguments: Json) -> None:
        if changes:
            self._offer = changes[-1], frame, arguments
        else:
            self._frame = frame

    def after(self, events: Iterable[Event], stored: Json) -> "FrameView":
        if stored is self._stored:
            return self
        view, offer = FrameView(self._program, stored), self._offer
        view._frame = self._frame
        for event in events:
            if type(event) is not Patched:
                continue
            if offer and event.changes[-1] is offer[0]:
                _, view._frame, view.arguments = offer
            elif view._frame and any(c.field.startswith((LOCAL, CELL)) for c in event.changes):
                view._frame = None
        return view
