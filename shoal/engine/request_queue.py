"""The order in which prompts are prefilled: by priority, and then earliest deadline first.

Time is counted in the tokens that the engine has computed. A prompt's deadline is its arrival plus
a multiple of its own uncached tokens. So a short prompt overtakes a long one, and a long one is
overtaken by only so much work.

Ageing does the same between priorities. It promotes one sequence at a time, because a backlog that
aged all at once would leave nothing of the priorities.
"""

import time
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from shoal.engine.sequence import Sequence

_SLOWDOWN = 8  # others' tokens that may overtake a prompt, for each of its own
AGEING_SECONDS = 10  # no sequence is promoted sooner after it arrives
AGEING_STARTS = 8  # of more urgent sequences, for each promotion
by_urgency = attrgetter("priority", "deadline")


@dataclass(eq=False, slots=True)
class Group:
    """The unfinished sequences of one client's request."""

    latest: Sequence  # to arrive
    size: int = 0
    running: int = 0


class RequestQueue:
    """The waiting sequences, and the groups of those and of the running ones."""

    def __init__(self) -> None:
        self.clock = 0
        self.groups: dict[str, Group] = {}
        self._waiting: list[Sequence] = []
        self._numbers = count()  # they break ties
        self._priorities = Counter[int]()  # of the unfinished sequences
        self._overtaken = 0  # times since the last promotion

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    @property
    def has_priorities(self) -> bool:
        """Whether the unfinished sequences differ in priority."""
        return len(self._priorities) > 1

    def enter(self, sequence: Sequence, uncached_tokens: int) -> None:
        """A group's sequences queue behind each other, so that many count as one long prompt."""
        group = self.groups.setdefault(sequence.group, Group(sequence))
        start = max(self.clock, group.latest.deadline[0])
        sequence.deadline = (start + _SLOWDOWN * uncached_tokens, next(self._numbers))
        group.latest, group.size = sequence, group.size + 1
        self._priorities[sequence.priority] += 1
        insort(self._waiting, sequence, key=by_urgency)

    def leave(self, sequence: Sequence) -> None:
        """For good. It must have stopped running."""
        self._take_out(sequence)
        self._uncount(sequence)
        group = self.groups[sequence.group]
        group.size -= 1
        if not group.size:
            del self.groups[sequence.group]

    def start(self, sequence: Sequence) -> None:
        self._take_out(sequence)
        self.groups[sequence.group].running += 1

    def age(self, started: Sequence, oldest_first: Iterable[Sequence]) -> None:
        """Now and then, the oldest sequence that `started` overtook is given its priority."""
        oldest = next((each for each in oldest_first if each.priority > started.priority), None)
        if not oldest or time.monotonic() < oldest.arrived + AGEING_SECONDS:
            return
        self._overtaken = (self._overtaken + 1) % AGEING_STARTS
        if not self._overtaken:
            was_waiting = self._take_out(oldest)
            self._uncount(oldest)
            oldest.priority = started.priority
            self._priorities[oldest.priority] += 1
            if was_waiting:
                self.put_back(oldest)

    def stop(self, sequence: Sequence) -> None:
        self.groups[sequence.group].running -= 1

    def put_back(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        if behind and behind.deadline > sequence.deadline:
            sequence.deadline = (behind.deadline[0], next(self._numbers))
        insort(self._waiting, sequence, key=by_urgency)

    def running_beside(self, sequence: Sequence) -> int:
        """How many of its group's sequences run."""
        return self.groups[sequence.group].running

    def _uncount(self, sequence: Sequence) -> None:
        self._priorities[sequence.priority] -= 1
        if not self._priorities[sequence.priority]:
            del self._priorities[sequence.priority]

    def _take_out(self, sequence: Sequence) -> bool:
        """Returns whether it was waiting."""
        index = bisect_left(self._waiting, by_urgency(sequence), key=by_urgency)
        if is_waiting := self._waiting[index : index + 1] == [sequence]:
            del self._waiting[index]
        return is_waiting
