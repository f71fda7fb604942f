"""The events that a handle's `history()` gives."""

from stepwell.machine.events import *  # noqa: F403
