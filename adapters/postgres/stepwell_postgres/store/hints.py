"""Wake-up hints, over NOTIFY. Any of them may be lost: polling alone is correct.

A hint is a letter and an opaque key, since every role can hear every channel. They are sent
after a commit, since inside one they serialise the commits of the whole server; only a caller's
transaction has to carry its own.
"""

import functools
import hashlib
from collections.abc import Iterable

from stepwell.client.ops import Op
from stepwell.client.store import Mark, run_of_stream
from stepwell_postgres.transport.local_hints import NO_FINDINGS, Announcement, Findings

DUE, MESSAGE, ENDED, CHANGED = "d", "m", "e", "c"
ANY_DUE, SCHEDULE = DUE, "s"
_PER_NOTIFICATION = 500
"""A payload holds 8,000 bytes."""


def run_key(scope: str, id: str) -> str:
    return hashlib.blake2s(f"{scope}\n{id}".encode(), digest_size=6).hexdigest()


def due(fingerprint: str) -> str:
    return DUE + fingerprint[:12]


def stream(scope: str, name: str) -> str:
    return CHANGED + run_key(scope, f"\n{name}")


@functools.lru_cache(maxsize=4096)
def feed(scope: str) -> str:
    return CHANGED + run_key(scope, "")


def of_mark(mark: Mark) -> str:
    """A run's history and its own stream share one hint."""
    if mark.kind == "feed":
        return feed(mark.scope)
    if mark.kind == "moments":
        return CHANGED + run_key(mark.scope, mark.name)
    if id := run_of_stream(mark.name):
        return CHANGED + run_key(mark.scope, id)
    return stream(mark.scope, mark.name)


def announce(
    channel: str, hints: Iterable[str], sender: object = None, found: Findings = NO_FINDINGS
) -> Op[None]:
    hints = list(hints)
    for start in range(0, len(hints), _PER_NOTIFICATION):
        some = hints[start : start + _PER_NOTIFICATION]
        yield Announcement(
            "select pg_notify(%s, %s)", (channel, " ".join(some)), True, some, sender, found
        )
