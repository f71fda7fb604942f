"""The files in `migrations/`."""

import functools
import hashlib
import re
from pathlib import Path

import attrs

_BREAKING = "-- stepwell: breaks earlier releases\n"
_INDEX = re.compile(r"^create (?:unique )?index concurrently (\w+)\s+on\s+", re.MULTILINE)


@attrs.frozen
class Migration:
    name: str
    sql: str

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.sql.encode()).hexdigest()

    @property
    def is_breaking(self) -> bool:
        """Whether its first line says that earlier releases cannot work with it."""
        return self.sql.startswith(_BREAKING)

    @property
    def index(self) -> str | None:
        """The index that it builds concurrently, if it does. It then has no other statement."""
        found = _INDEX.search(self.sql)
        return found[1] if found else None

    def for_a_transaction(self) -> str:
        return _INDEX.sub(lambda found: found[0].replace(" concurrently", "", 1), self.sql)

    def for_no_transaction(self, quoted_schema: str) -> str:
        """Behind a pooler, only a transaction can set `search_path`, so the table is qualified."""
        return _INDEX.sub(lambda found: f"{found[0]}{quoted_schema}.", self.sql)


@functools.cache
def migrations() -> list[Migration]:
    # A wheel has the folder inside the package. In a checkout it is at the top.
    package = Path(__file__).parents[1]
    folder = package / "migrations"
    folder = folder if folder.is_dir() else package.parents[2] / "migrations"
    found = [Migration(path.name, path.read_text("utf-8")) for path in sorted(folder.glob("*.sql"))]
    if not found:
        raise FileNotFoundError("this installation of Stepwell lacks its SQL; install it again")
    return found
