"""Which replica a prompt goes to. Plain code: it sees only numbers."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from shoal.kvstore.index import PrefixLocations

# What a sequence that is there first costs a newcomer, in tokens of prefill.
_RUNNING_TOKENS = 64  # it shares every step
_QUEUED_TOKENS = 512  # one must end before the newcomer can run
_WORK_WEIGHT = 4  # its own prefill also delays those who come after, and evicts their pages
_LORA_TOKENS = 256  # for an adapter that must take a slot, and may wait for one


class Candidate(Protocol):
    """What a policy sees of a replica."""

    @property
    def id(self) -> str: ...
    @property
    def open(self) -> int: ...  # requests, running or waiting
    @property
    def max_num_seqs(self) -> int: ...  # how many can run at once
    @property
    def backlog(self) -> int: ...  # the tokens that they have yet to prefill
    @property
    def fetch_share(self) -> float: ...  # what fetching a token costs, over computing it
    @property
    def loras(self) -> Container[str]: ...  # the digests of the adapters on its device
    def less_urgent(self, priority: int) -> tuple[int, int]: ...  # of `open`, and of `backlog`


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True)
class Prompt:
    """What a policy sees of a request: its length, where its prefix is cached, its adapter."""

    tokens: int
    page_size: int
    pages: PrefixLocations
    lora: str = ""  # its digest
    priority: int = 0

    def work_on(self, replica: Candidate) -> float:
        """What that replica would have to do for it, in tokens of prefill."""
        resident = self.pages.resident.get(replica.id, 0)
        saved = resident + (self.pages.reach - resident) * (1 - replica.fetch_share)
        return self.tokens - saved * self.page_size


def _time_to_first_token(prompt: Prompt, replica: Candidate) -> float:
    """As expected, and in tokens, since replicas are alike."""
    overtaken, their_backlog = replica.less_urgent(prompt.priority)
    ahead, rows = replica.open - overtaken, replica.max_num_seqs
    running = max(ahead, min(replica.open, rows)) if overtaken else ahead
    crowding = running * _RUNNING_TOKENS + max(0, ahead + 1 - rows) * _QUEUED_TOKENS
    backlog = replica.backlog - their_backlog
    loading = _LORA_TOKENS if prompt.lora and prompt.lora not in replica.loras else 0
    return backlog + crowding + loading + _WORK_WEIGHT * prompt.work_on(replica)


# For each policy, what it takes a prompt to cost on a replica.
POLICIES: dict[str, Callable[[Prompt, Candidate], float]] = {
    "first_token": _time_to_first_token,
    "least_loaded": lambda prompt, replica: replica.open,
    "round_robin": lambda prompt, replica: 0,
}


class Policy:
    """Chooses the replica that costs least and, among equals, the one neglected longest."""

    def __init__(self, name: str) -> None:
        self._cost, self._turn = POLICIES[name], 0
        self._last_turn: dict[str, int] = {}

    def choose(self, prompt: Prompt, replicas: Sequence[C]) -> C:
        last = self._last_turn
        chosen = min(replicas, key=lambda each: (self._cost(prompt, each), last.get(each.id, 0)))
        self._turn += 1
        last[chosen.id] = self._turn
        return chosen

    def forget(self, replica: str) -> None:
        self._last_turn.pop(replica, None)
