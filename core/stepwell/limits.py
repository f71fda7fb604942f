"""The stated limits, and the checks on ids and names."""

import reprlib

from stepwell.errors import InvalidArgument, TooLarge

MAX_BYTES = 16 * 2**20
"""The default for one value, and for all that one superstep writes, as stored JSON."""
MAX_BYTES_CEILING = 128 * 2**20
"""A moment holds a value up to three times, and PostgreSQL takes 1 GB in one message."""
MAX_DEPTH = 100
MAX_ID_LENGTH = 255
MAX_ID_BYTES = 800
"""Three ids must fit into one entry of a PostgreSQL index."""
MAX_GENERATIONS = 100
MAX_REASON_LENGTH = 4_000
MAX_LABELS = 20
MAX_PRIORITY = 1_000
MAX_CAPACITY = 1_000_000_000
MAX_PAGE = 10_000
MAX_SCHEDULE_NAME = 200
"""It leaves room for the tick in the ids of its runs."""
MAX_UNREAD = 10_000
MAX_STEPS = 10_000
MAX_INT_BITS = 13_000
"""Python refuses to parse an integer of more than 4,300 digits."""


def check_id(what: str, text: object) -> str:
    """Return `text` if it can be an id or a name: short, printable and not empty."""
    if not isinstance(text, str) or not text:
        raise InvalidArgument(f"{what} must be a non-empty string, not {reprlib.repr(text)}")
    if len(text) > MAX_ID_LENGTH:
        raise TooLarge(f"{what} has {len(text)} characters; the limit is {MAX_ID_LENGTH}")
    if not text.isprintable():
        raise InvalidArgument(f"{what} {text!r} has a character that is not printable")
    if not text.isascii() and len(text.encode()) > MAX_ID_BYTES:
        raise TooLarge(f"{what} takes more than the limit of {MAX_ID_BYTES} bytes in UTF-8")
    # Not `str(text)`, which gives a string enum's qualified name.
    return str.__str__(text)


def check_reason(reason: object) -> str | None:
    """Return an operator's `reason` as text that is stored exactly."""
    if reason is None:
        return None
    if not isinstance(reason, str):
        raise InvalidArgument(f"a reason must be a string, not {reprlib.repr(reason)}")
    if len(reason) > MAX_REASON_LENGTH:
        raise TooLarge(f"the reason has {len(reason)} characters; the limit is {MAX_REASON_LENGTH}")
    return without_surrogates(reason)


def check_actor(actor: object) -> str | None:
    return None if actor is None else check_id("an actor", actor)


def without_surrogates(text: str) -> str:
    """Escapes them, since two side by side would not come back from JSON."""
    return text.encode(errors="backslashreplace").decode()


def check_position(what: str, number: object) -> int:
    """Return `number` if it can be an offset or a revision to read after."""
    if type(number) is not int or not 0 <= number < 2**63:
        raise InvalidArgument(f"{what} must be a whole number from 0, not {reprlib.repr(number)}")
    return number


def check_count(what: str, number: object) -> int:
    """Return `number` if it is a whole number of at least 1."""
    if type(number) is not int or number < 1:
        raise InvalidArgument(f"{what} must be a whole number of at least 1, not {number!r}")
    return number
