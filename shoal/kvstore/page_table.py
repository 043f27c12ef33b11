"""One sequence's pages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class PageRun(NamedTuple):
    """A change to a sequence's page table: one group's pages from the index `first` on."""

    group: int
    first: int
    pages: list[int]


@dataclass(eq=False, slots=True)
class StateTable:
    """Where a sequence's recurrent state is. Positions count the tokens that a state has taken in.

    It has two halves. Steps write the live one, and the other holds the latest snapshot.
    """

    live: list[int] = field(default_factory=list)
    other: list[int] = field(default_factory=list)
    live_half: int = 0  # its place in the workers' table
    position: int = 0  # of the live half, or 0 if nothing has been written there
    snapshot: int = 0  # the position of the other
    is_published: bool = False  # the other half, which may then never be written
    is_private: bool = False
    stops: list[int] = field(default_factory=list)  # to take snapshots at, the nearest last
    header: tuple[int, int] | None = None  # as last sent: the halves to read and to write


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's pages, and the hashes by which others can find them."""

    root: bytes  # of its hashes
    pages: list[list[int]]  # by group, then by position
    first: list[int]  # by group; earlier pages have been freed, or were never taken
    images: Mapping[int, bytes] | None = None  # as `extend_hashes` takes them
    hashes: list[bytes] = field(default_factory=list)
    capacity: int = 0  # the tokens for which every group has pages
    published: int = 0  # in pages
    changes: tuple[PageRun, ...] = ()  # that workers have yet to be told of
    state: StateTable = field(default_factory=StateTable)
    snapshots: list[int] = field(default_factory=list)  # the positions of all that it has published
