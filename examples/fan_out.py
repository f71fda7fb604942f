"""A data job: count the words of many files, twenty at a time, and report those that fail."""

from collections import Counter
from pathlib import Path

import attrs

from stepwell import START, ChildFailure, Fail, Flow, Map, Retry, activity, refs


@attrs.frozen
class Job:
    folder: str
    files: tuple[str, ...] = ()
    counts: tuple[dict[str, int], ...] = ()
    failures: tuple[ChildFailure, ...] = ()
    commonest: tuple[tuple[str, int], ...] = ()
    unreadable: tuple[str, ...] = ()


@activity(retry=Retry(attempts=3))
def count_words(file: str) -> dict[str, int]:
    try:
        return dict(Counter(Path(file).read_text("utf-8-sig").lower().split()))
    except UnicodeDecodeError as error:
        raise Fail("it is not UTF-8") from error  # Another attempt would not help.


F = refs(Job)
job = Flow("word-count", Job)


@job.node
def spread(state: Job):
    files = tuple(sorted(map(str, Path(state.folder).glob("*.txt"))))
    return Map(
        count_words, files, into=F.counts, errors=F.failures, limit=20, writes={"files": files}
    )


@job.node
def add_up(state: Job):
    total = Counter[str]()
    for counts in state.counts:
        total.update(counts)
    return {
        "commonest": tuple(total.most_common(3)),
        "unreadable": tuple(state.files[failed.index] for failed in state.failures),
    }


job.chain(START, spread, add_up)
