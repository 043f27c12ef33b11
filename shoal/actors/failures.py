"""The record of a lost replica, and what a run of them means for the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

MOST_LISTED_REQUESTS = 256
_LOOP_SECONDS = 600  # a failure older than this is no part of a crash loop
_FIRST_DELAY, _LONGEST_DELAY = 5, 120


@dataclass(frozen=True)
class Failure:
    """Records a lost replica, as `/status` lists it."""

    time: float  # as time.time() gives it
    replica: str
    actor: str
    pid: int
    node: str
    log: str | None
    cause: str
    requests: list[str]  # that were open on it, by the ids that their clients see
    finished: int  # the answers that the replica had finished
    role: str = "decode"


def merged(reports: Iterable[Failure]) -> list[Failure]:
    """One for each replica, oldest first, from what each gateway saw."""
    by_replica: dict[str, Failure] = {}
    for report in sorted(reports, key=lambda each: each.time):
        first = by_replica.get(report.replica, report)
        requests = sorted({*first.requests, *report.requests})[:MOST_LISTED_REQUESTS]
        by_replica[report.replica] = replace(first, requests=requests)
    return list(by_replica.values())


def backoff_seconds(failures: Sequence[Failure], now: float) -> float:
    """How long a new replica should wait, if the last few died without finishing an answer."""
    loop = takewhile(lambda f: not f.finished and now - f.time < _LOOP_SECONDS, failures[::-1])
    length = len(list(loop))
    return min(_FIRST_DELAY * 2.0 ** (length - 2), _LONGEST_DELAY) if length > 1 else 0
