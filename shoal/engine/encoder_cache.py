"""Schedules the vision encoder's work, and decides which of its results the workers keep."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol

from shoal.engine.messages import Image
from shoal.engine.sequence import Sequence
from shoal.engine.step_plan import ChunkImages, EncoderPlan, ImageRun

_LEAST_CACHED_TOKENS = 8192


class Vision(Protocol):
    """What the scheduler needs of a `VisionConfig`."""

    @property
    def most_tokens(self) -> int: ...
    @property
    def is_bidirectional(self) -> bool: ...
    @property
    def has_mrope(self) -> bool: ...
    def cost(self, height: int, width: int) -> float: ...


def cached_tokens(vision: Vision) -> int:
    """The image tokens whose embeddings are kept between steps."""
    return max(2 * vision.most_tokens, _LEAST_CACHED_TOKENS)


class EncoderCache:
    """The scheduler's view of the images' embeddings. The least recently used are dropped.

    An image is encoded in the first step that reaches its tokens, so never if their pages are
    cached. Requests keep their pixels, so one that is dropped too soon is just encoded again.
    """

    def __init__(self, vision: Vision) -> None:
        self._vision, self._capacity = vision, cached_tokens(vision)
        self._sizes = OrderedDict[bytes, int]()  # in tokens, by key
        self._new: dict[bytes, Image] = {}  # that the workers have yet to be given
        self._in_step: set[bytes] = set()
        self.encoded = 0

    def begin_step(self) -> None:
        self._in_step.clear()

    def clear(self) -> None:
        self._sizes.clear()
        self._new.clear()

    def least_tokens(self, sequence: Sequence) -> int:
        """Of its next chunk. An image whose tokens attend to each other can't be cut short."""
        start = sequence.computed
        image = next(_within(sequence, start, start + 1), None)
        return image.end - start if image and self._vision.is_bidirectional else 1

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where its next chunk should end, if it may cost as much as its tokens up to `end`."""
        start, budget = sequence.computed, float(end - sequence.computed)
        for image in _within(sequence, start, end):
            is_new = _key(sequence, image) not in self._sizes
            is_cut = image.end > end and self._vision.is_bidirectional
            if image.start > start and (is_cut or (is_new and budget <= 0)):
                return image.start
            budget -= is_new * self._cost(image)
            end = image.end if is_cut else end
        return end

    def schedule(self, sequence: Sequence, start: int, end: int) -> ChunkImages:
        """What a chunk needs of its sequence's images. Those that aren't cached will be encoded."""
        runs, cost = [], 0.0
        for image in _within(sequence, start, end):
            if (key := _key(sequence, image)) not in self._sizes:
                self._sizes[key], self._new[key] = image.end - image.start, image
                cost += self._cost(image)
            self._sizes.move_to_end(key)
            self._in_step.add(key)
            first, last = max(image.start, start), min(image.end, end)
            runs.append(ImageRun(key, first - start, first - image.start, last - first))
        placed = sequence.request.images if self._vision.has_mrope else ()
        return ChunkImages(runs, cost, tuple((i.start, i.height, i.width) for i in placed))

    def take_plan(self) -> EncoderPlan | None:
        """What the workers must do before the step that has just been scheduled, if anything."""
        if not self._new:
            return None
        surplus = sum(self._sizes.values()) - self._capacity
        while surplus > 0 and (oldest := next(iter(self._sizes))) not in self._in_step:
            surplus -= self._sizes.pop(oldest)
        new, self._new = self._new, {}
        self.encoded += len(new)
        return EncoderPlan(new, set(self._sizes), sum(map(self._cost, new.values())))

    def _cost(self, image: Image) -> float:
        return self._vision.cost(image.height, image.width)


def _within(sequence: Sequence, start: int, end: int) -> Iterator[Image]:
    return (each for each in sequence.request.images if each.start < end and each.end > start)


def _key(sequence: Sequence, image: Image) -> bytes:
    """Requests share an image's embeddings only if they may share pages."""
    return sequence.table.root + image.digest
