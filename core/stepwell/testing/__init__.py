"""Run flows in a test: in process, in virtual time, on the production core."""

from stepwell.testing.context import in_context, make_context
from stepwell.testing.exploration import Counterexample, explore
from stepwell.testing.releases import assert_compatible, record_release
from stepwell.testing.runner import Runner

__all__ = [
    "Counterexample",
    "Runner",
    "assert_compatible",
    "explore",
    "in_context",
    "make_context",
    "record_release",
]
