"""Hands hints straight to the listeners of this process, ahead of the NOTIFY for the others."""

import os
import secrets
from collections.abc import Callable, Sequence

import attrs

from stepwell_postgres.io.requests import Query

_SALT = secrets.token_hex(8)
LISTENERS: dict[Callable[[Sequence[str]], None], tuple[str, str]] = {}
"""Each with the address and the channel that it hears. Any thread may call one."""
os.register_at_fork(after_in_child=LISTENERS.clear)


def signature(conninfo: str) -> str:
    """It leads a notification whose hints this process's listeners at that address have had."""
    return f"f{hash((_SALT, os.getpid(), conninfo)):x}"


@attrs.define
class Announcement(Query):
    """In a caller's transaction it is only a query, since nobody may hear it before the commit."""

    hints: Sequence[str] = ()
    sender: object = None
    """A listener that is not to hear it."""

    def told_nearby(self, conninfo: str) -> Query:
        channel, payload = self.params
        for hear, place in LISTENERS.copy().items():
            if place == (conninfo, channel) and hear != self.sender:
                hear(self.hints)
        return Query(self.sql, (channel, f"{signature(conninfo)} {payload}"), best_effort=True)
