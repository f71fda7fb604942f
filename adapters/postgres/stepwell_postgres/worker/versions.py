"""What a worker knows of the order of its flows' versions, and so whose runs it may adopt."""

from collections.abc import Mapping

from stepwell.client.ops import Op
from stepwell.graph.compiler import Program
from stepwell.graph.lineage import Lineage
from stepwell.values.text import dumps
from stepwell_postgres.store.runs import lineage_of
from stepwell_postgres.transport.requests import array, call


class Versions:
    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = programs
        self.lineages: dict[str, Lineage] = {}
        self.for_claims: tuple[str, str, str] = ("", "{}", "{}")
        """The stamp of what it has read, and the arguments of `orphaned_versions`."""

    def read(self) -> Op[None]:
        graphs = [program.graph for program in self._programs.values()]
        names = dumps(sorted({graph.name for graph in graphs}))
        [(stamp, stored)] = yield call("read_lineages", array(self._programs), names)
        self.lineages = {name: lineage_of(rows) for name, rows in (stored or {}).items()}
        newest, newer = [], []
        for name, lineage in self.lineages.items():
            own = lineage.newest_first(graph for graph in graphs if graph.name == name)[0]
            newest.append(own.fingerprint)
            newer += [other.fingerprint for other in lineage.stored if lineage.is_older(own, other)]
        self.for_claims = stamp, array(newest), array(newer)
