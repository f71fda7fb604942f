"""Run flows in a test: in process, in virtual time, on the production core."""

from stepwell.testing.context import make_context
from stepwell.testing.runner import Runner

__all__ = ["Runner", "make_context"]
