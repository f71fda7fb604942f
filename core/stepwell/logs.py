"""The engine's logger, which never raises.

Logging runs the application's record factory, filters and handlers, mostly while the engine is
dealing with some other failure. An error in them must not change a run or stop a worker.
"""

import contextlib
import logging
import sys
import traceback
from collections.abc import Mapping
from typing import Any

_OWN_ATTRIBUTES = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}


class SafeLogger(logging.LoggerAdapter[logging.Logger]):
    """Its records have the adapter's `extra` and the call's, whatever a record factory has set."""

    def log(
        self,
        level: int,
        msg: object,
        *args: object,
        exc_info: Any = None,
        stack_info: bool = False,
        stacklevel: int = 1,
        extra: Mapping[str, object] | None = None,
        **_: object,
    ) -> None:
        logger = self.logger
        try:
            if not logger.isEnabledFor(level):
                return
            if isinstance(exc_info, BaseException):
                exc_info = type(exc_info), exc_info, exc_info.__traceback__
            elif not isinstance(exc_info, tuple):
                exc_info = sys.exc_info() if exc_info else None
            file, line, function, stack = logger.findCaller(stack_info, stacklevel + 1)
            # `makeRecord` would refuse an extra that the record factory has given a default.
            record = logger.makeRecord(
                logger.name, level, file, line, msg, args, exc_info, function, None, stack
            )
            for name, value in {**(self.extra or {}), **(extra or {})}.items():
                if name not in _OWN_ATTRIBUTES:
                    setattr(record, name, value)
            logger.handle(record)
        except (Exception, SystemExit):
            _report_failure(msg)


def _report_failure(message: object) -> None:
    """Tell standard error, as `logging` does when one of its own handlers fails."""
    if logging.raiseExceptions:
        with contextlib.suppress(Exception):
            sys.stderr.write(f"Stepwell could not log {message!r}:\n{traceback.format_exc()}")


log = SafeLogger(logging.getLogger("stepwell"))
