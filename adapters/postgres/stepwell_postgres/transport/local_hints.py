"""Hands hints straight to the listeners of this process, ahead of the NOTIFY for the others."""

import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

import attrs

from stepwell_postgres.transport.address import Address
from stepwell_postgres.transport.forks import this_process
from stepwell_postgres.transport.requests import Query

Finding: TypeAlias = tuple[Hashable, object]
"""The subject of a `Watch`, and what its probe would now reply."""
Findings: TypeAlias = Mapping[str, Finding]
"""By hint. They never leave the process, since every role can hear a NOTIFY."""
NO_FINDINGS: Findings = MappingProxyType({})

_SALT = secrets.token_hex(8)
LISTENERS: dict[Callable[[Sequence[str], Findings], None], tuple[str, str]] = {}
"""Each with its signature, which no forked child shares, and channel. Any thread may call one."""


def signature(address: Address) -> str:
    """Marks this process's notifications, which its own listeners have had already and skip."""
    return f"f{hash((_SALT, this_process(), address.place)):x}"


@attrs.define
class Announcement(Query):
    """A NOTIFY that also goes straight to local listeners, except in a caller's transaction."""

    hints: Sequence[str] = ()
    sender: object = None
    """A listener that is not to hear it."""
    found: Findings = NO_FINDINGS

    def told_locally(self, address: Address) -> Query:
        (channel, payload), signed = self.params, signature(address)
        for hear, place in LISTENERS.copy().items():
            if place == (signed, channel) and hear != self.sender:
                hear(self.hints, self.found)
        return Query(self.sql, (channel, f"{signed} {payload}"), best_effort=True)
