import pytest

from stepwell.errors import ReceiveTimeout
from tests.support.waiting import DEADLINE


def receive(receiver, count=1, deadline=DEADLINE):
    """The next `count` items. It parks for each, and on a timeout says which side is at fault."""
    items = []
    while len(items) < count:
        try:
            items.append(receiver.recv(timeout=deadline))
        except ReceiveTimeout:
            # This reads the rows, whatever has or has not been hinted.
            exists = receiver.try_recv() is not None
            cause = "it exists: a lost wake-up" if exists else "it was never published"
            pytest.fail(f"item {len(items) + 1} of {count} did not reach {receiver}; {cause}")
    return items


def values(items):
    return [item.value for item in items]
