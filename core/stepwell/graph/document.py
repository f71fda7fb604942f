"""The stored form of the options in a flow's document and settings.

The keys are written out, so that renaming an attribute changes no fingerprint.
"""

from stepwell.graph.retry import Retry
from stepwell.reducers import Reducer
from stepwell.values.shape import Json

DOCUMENT_FORMAT = 1
"""It is in the fingerprint, so only a document that uses something new may have a later one."""
WORKFLOW_FORMAT = 2


def describe_reducer(reducer: Reducer) -> Json:
    return {"kind": reducer.kind, "keep": reducer.keep, "by": reducer.by}


def read_reducer(stored: Json) -> Reducer:
    return Reducer(kind=stored["kind"], keep=stored["keep"], by=stored["by"])


def describe_retry(retry: Retry) -> Json:
    return {
        "attempts": retry.attempts,
        "delay": retry.delay,
        "factor": retry.factor,
        "max_delay": retry.max_delay,
        "jitter": retry.jitter,
    }


def read_retry(stored: Json) -> Retry:
    return Retry(
        attempts=stored["attempts"],
        delay=stored["delay"],
        factor=stored["factor"],
        max_delay=stored["max_delay"],
        jitter=stored["jitter"],
    )
