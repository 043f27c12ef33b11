"""What passes between the reader, the driver and the replicas."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

Json = dict[str, Any]
Code = Literal[
    "malformed_row",
    "duplicate_id",
    "invalid_request",
    "context_length_exceeded",
    "server_error",
    "retries_exhausted",
]


class RowError(msgspec.Struct, frozen=True, array_like=True):
    """Why a row has no answer."""

    code: Code
    message: str


class RowInfo(msgspec.Struct, frozen=True, array_like=True):
    """Which row a task or a result is for."""

    index: int  # among the rows that aren't blank
    line: int
    stamp: str  # see `shoal.batch.fingerprints`
    name: Any  # its custom_id or id, if it has one


class Task(msgspec.Struct, frozen=True, array_like=True):
    """A request, as it would come over HTTP, or why the row makes none."""

    row: RowInfo
    route: str = ""
    body: bytes = b""
    error: RowError | None = None


@dataclass
class Work:
    """What this run has computed."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those
    completion_tokens: int = 0
    cut_short: int = 0  # answers that ran out of tokens

    def add(self, more: "Work") -> None:
        for name, amount in vars(more).items():
            setattr(self, name, getattr(self, name) + amount)


@dataclass
class FinishedRows:
    """What a replica has finished since it was last asked."""

    outcomes: dict[int, Json | RowError] = field(default_factory=dict)  # by index
    work: Work = field(default_factory=Work)


@dataclass(frozen=True)
class JobModel:
    """What a job's rows are answered with."""

    name: str  # as the user gave it
    loras: dict[str, str]  # each adapter's digest, by its name
