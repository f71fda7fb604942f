"""The current text of the schema's functions, by topic. `common.sql` has the rules for them all.

In the database each name ends in `version()`, a digest of all these files. So the functions of two
releases stand side by side, and every process calls those that its own code was written for.
"""

import functools
import hashlib
import importlib.resources
import re


@functools.cache
def _text() -> str:
    files = sorted(importlib.resources.files(__name__).iterdir(), key=lambda file: file.name)
    texts = [file.read_text("utf-8") for file in files if file.name.endswith(".sql")]
    if not texts:
        raise FileNotFoundError("this installation of Stepwell lacks its SQL; install it again")
    return "\n".join(texts)


@functools.cache
def version() -> str:
    return hashlib.sha256(_text().encode()).hexdigest()[:10]


def versioned(sql: str) -> str:
    """`sql`, with each of our functions under the name that it has in the database."""
    return _calls().sub(rf"\1_{version()}(", sql)


@functools.cache
def _calls() -> re.Pattern[str]:
    names = re.findall(r"^create function (\w+)\(", _text(), re.MULTILINE)
    return re.compile(rf"\b({'|'.join(names)})\(")


def script() -> str:
    """The statements that create the functions."""
    return versioned(_text())
