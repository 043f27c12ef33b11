"""Which LoRA adapters are on the device. Adapters go by their digests here."""

from collections import Counter

NO_LORA = -1  # the slot of a token that has no adapter


class LoraSlots:
    """Gives running sequences' adapters the device's slots. The least recently used gives way."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.slot_of: dict[str, int] = {}  # least recently used first
        self.unwritten: dict[int, str] = {}  # by slot: those that the workers have yet to copy in
        self.wanted = Counter[str]()  # by open requests, running or not
        self._users = Counter[str]()

    def has_room(self, digest: str) -> bool:
        return digest in self.slot_of or len(self._users) < self.count

    def least_busy(self) -> str:
        """Of those in use. It stays the same, or has fewer users, as long as it gets no more."""
        return min(self._users, key=lambda digest: (self._users[digest], digest))

    def acquire(self, digest: str) -> None:
        """It must have room."""
        if digest not in self.slot_of:
            slot = len(self.slot_of)
            if slot == self.count:
                slot = self.slot_of.pop(
                    next(each for each in self.slot_of if each not in self._users)
                )
            self.slot_of[digest], self.unwritten[slot] = slot, digest
        self._users[digest] += 1

    def release(self, digest: str) -> None:
        self._users[digest] -= 1
        if not self._users[digest]:
            del self._users[digest]
            self.slot_of[digest] = self.slot_of.pop(digest)
