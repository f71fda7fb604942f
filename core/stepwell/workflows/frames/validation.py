"""Pydantic's `ValidationError`, which has no attributes and which only Pydantic can make."""

import contextlib
import json
import sys
from typing import Any

DETAILS = "_stepwell_details"
"""The attribute that has its title and its errors, as JSON."""


def is_validation_error(cls: type) -> bool:
    core = sys.modules.get("pydantic_core")
    return core is not None and issubclass(cls, core.ValidationError)


def details_of(error: Any) -> str:
    _, (title, _, input_type, hides_input) = error.__reduce__()
    try:
        lines = error.json(include_url=False, include_input=not hides_input)
    except Exception:  # An input has no form in JSON.
        lines = error.json(include_url=False, include_input=False, include_context=False)
    return json.dumps([title, json.loads(lines), input_type, hides_input])


def from_details(cls: Any, details: str | None) -> BaseException:
    """There are no details if only the name of the class was stored."""
    title, lines, input_type, hides_input = json.loads(details or '["", [], "python", false]')

    def restored(line: dict[str, Any]) -> dict[str, Any]:
        line = {"input": None, **line, "loc": tuple(line["loc"])}
        with contextlib.suppress(KeyError, TypeError, ValueError):
            [made] = cls.from_exception_data(title, [line], input_type).errors()
            if made["msg"] == line["msg"]:
                return line
        custom = sys.modules["pydantic_core"].PydanticCustomError
        return line | {"type": custom(line["type"], line["msg"], line.get("ctx"))}

    error: BaseException = cls.from_exception_data(
        title, list(map(restored, lines)), input_type, hides_input
    )
    return error
