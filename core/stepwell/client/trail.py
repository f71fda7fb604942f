"""How a receiver finds out that a failover has lost some of what it was given."""

from collections.abc import Callable, Hashable

from stepwell.client.ops import Op

_MOST_POINTS = 64


class Trail:
    """Some positions that a reader has passed, each with a digest of what it found there.

    Recent ones are kept closer together than old ones. It costs nothing until the timeline changes.
    """

    def __init__(self, start: int | None) -> None:
        self.start = start
        self._points: list[tuple[int, Hashable]] = []
        self._timeline: int | None = None

    def add(self, position: int, digest: Hashable) -> None:
        self._points.append((position, digest))
        if len(self._points) > _MOST_POINTS:
            del self._points[1 : _MOST_POINTS // 2 : 2]

    @property
    def end(self) -> int | None:
        return self._points[-1][0] if self._points else self.start

    def was_cut(
        self, timeline: int | None, is_intact: Callable[[int, Hashable], Op[bool]]
    ) -> Op[bool]:
        """Whether a failover has lost the last point. If so, `end` is now one that it has kept."""
        count = len(self._points)
        while (
            count
            and timeline != self._timeline
            and not (yield from is_intact(*self._points[count - 1]))
        ):
            count -= 1
        was_cut, self._timeline = count < len(self._points), timeline
        del self._points[count:]
        return was_cut
