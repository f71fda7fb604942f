"""How often a node is attempted, and how long it parks in between."""

import hashlib
import math
from collections.abc import Sequence

import attrs

from stepwell.errors import InvalidArgument
from stepwell.limits import check_count
from stepwell.times import SECOND, Duration, seconds


def _seconds(duration: Duration) -> float:
    return seconds("a retry's delay", duration, zero=True)


def exception_classes(option: str, given: object) -> tuple[type[BaseException], ...]:
    """The value of an option that takes one exception class or several."""
    classes = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise InvalidArgument(f"{option} takes exception classes, not {given!r}")
    return classes


def _retried(
    given: Sequence[type[BaseException]] | type[BaseException],
) -> tuple[type[BaseException], ...]:
    return exception_classes("a retry's on=", given)


@attrs.frozen
class Retry:
    """Up to `attempts` attempts in all.

    The first pause is `delay`; each later one is `factor` times the last, up to `max_delay`
    (an hour, or `delay` if that is longer). `jitter` is the largest share of a pause that is cut
    off, so that runs that failed together do not return together. `on` names the exceptions that
    are worth another attempt; any other is final.
    """

    attempts: int = 3
    delay: float = attrs.field(default=1.0, converter=_seconds, kw_only=True)
    factor: float = attrs.field(default=2.0, kw_only=True)
    max_delay: float = attrs.field(
        default=attrs.Factory(lambda self: max(self.delay, 3600.0), takes_self=True),
        converter=_seconds,
        kw_only=True,
    )
    jitter: float = attrs.field(default=0.2, kw_only=True)
    on: tuple[type[BaseException], ...] = attrs.field(
        default=(BaseException,), converter=_retried, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        check_count("attempts", self.attempts)
        if not 1 <= self.factor < math.inf:
            raise InvalidArgument(f"a retry's factor must be at least 1, not {self.factor!r}")
        if not 0 <= self.jitter <= 1:
            raise InvalidArgument(f"a retry's jitter must be from 0 to 1, not {self.jitter!r}")


def pause(retry: Retry, attempt: int, key: str) -> int:
    """Microseconds from the failure of `attempt` to the next. The same for the same key."""
    try:
        full = min(retry.delay * float(retry.factor) ** (attempt - 1), retry.max_delay)
    except OverflowError:
        full = retry.max_delay if retry.delay else 0
    share = int.from_bytes(hashlib.sha256(f"{key}:{attempt}".encode()).digest()[:4]) / 2**32
    return round(full * (1 - retry.jitter * share) * SECOND)
