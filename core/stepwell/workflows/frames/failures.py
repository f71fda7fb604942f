"""From a step's exception to its stored `Failure`, and back to the exception at its await."""

import contextlib

import attrs

from stepwell.errors import DecodeError, Failure, RunCancelled, RunFailed
from stepwell.graph.awaits import LOCAL
from stepwell.machine.lifecycle.ending import STOP_CODES
from stepwell.machine.model.patches import patched
from stepwell.values.shape import Json
from stepwell.values.text import dumps
from stepwell.workflows.frames import exceptions
from stepwell.workflows.frames.catalog import Catalog
from stepwell.workflows.frames.frame import Frame, UnstorableLocal
from stepwell.workflows.frames.loading import load_frame

_MOST_BYTES = 2**20
_ORIGIN = "_stepwell_failure"
"""By this attribute, an exception that leaves the workflow still names the step that raised it."""


def dump_exception(catalog: Catalog, error: BaseException) -> Json:
    stored = {"classes": exceptions.lineage(type(error))}
    with contextlib.suppress(UnstorableLocal, RecursionError):
        whole = patched({}, Frame(catalog).save({LOCAL: error}))
        if len(dumps(whole)) <= _MOST_BYTES:
            return stored | {"whole": whole}
    return stored


def exception_of(catalog: Catalog, failure: Failure, scope: str) -> BaseException:
    """Raises `Unstorable` if its class is known but cannot be made."""
    error = _rebuilt(catalog, failure, scope)
    vars(error)[_ORIGIN] = (
        failure.code,
        failure.node,
        failure.type,
        failure.traceback,
        failure.run_id,
    )
    return error


def _rebuilt(catalog: Catalog, failure: Failure, scope: str) -> BaseException:
    if stored := failure.exception:
        # A child may have stored an attribute of a class that only it knows.
        with contextlib.suppress(DecodeError, KeyError):
            error: BaseException = load_frame(catalog, stored["whole"]).roots[LOCAL]
            return error
        return exceptions.rebuild(catalog.exceptions, stored["classes"], failure.message)
    # The engine, an operator or a graph has made this failure, and only a name is known.
    known = [cls for cls in catalog.exceptions.values() if cls.__name__ == failure.type]
    if known and failure.code not in STOP_CODES:
        return exceptions.rebuild(
            catalog.exceptions, exceptions.lineage(known[-1]), failure.message
        )
    kind = RunCancelled if failure.code in STOP_CODES else RunFailed
    return kind(scope, failure.run_id or "", failure)


def with_origin(failure: Failure, error: BaseException) -> Failure:
    """The workflow's failure, as that of the step or the child if the exception came from one."""
    origin = vars(error).get(_ORIGIN)
    if origin is None:
        return failure
    code, node, type, traceback, run_id = origin
    message = error.failure.message if isinstance(error, RunFailed) else failure.message
    changes = {"code": code, "node": node, "type": type, "traceback": traceback, "run_id": run_id}
    return attrs.evolve(failure, message=message, **changes)
