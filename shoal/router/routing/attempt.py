"""One answer's time on one replica."""

import time
from dataclasses import dataclass, field

from shoal.engine.messages import Timing, Update
from shoal.router.routing.replica_client import ReplicaClient


@dataclass(slots=True)
class Attempt:
    """Where an answer was sent, and what came of it. Times are monotonic, and 0 until they come."""

    index: int  # of the answer
    began: float = field(default_factory=time.monotonic)
    replica: ReplicaClient | None = None
    sent: float = 0
    first_token: float = 0
    last_token: float = 0
    ended: float = 0
    tokens: int = 0
    timing: Timing | None = None
    cause: str | None = None  # if its replica was lost

    def send_to(self, replica: ReplicaClient) -> None:
        self.replica, self.sent = replica, time.monotonic()

    def note(self, update: Update) -> None:
        self.timing = self.timing or update.timing
        if update.token_ids:
            self.tokens, self.last_token = self.tokens + len(update.token_ids), time.monotonic()
            self.first_token = self.first_token or self.last_token

    def end(self, cause: str | None = None) -> None:
        self.ended, self.cause = time.monotonic(), cause
