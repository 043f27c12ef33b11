"""Decides what each step computes. A plan goes out, and sampled tokens come back.

A sequence has tokens, and a count of those whose keys and values are in its pages. A step moves
that count towards the end, and samples if it gets there. That one rule is prefill, chunked
prefill, decode, and recovery from preemption.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from shoal.engine.messages import FinishReason, Request, Stats
from shoal.kvstore.hashing import extend_hashes
from shoal.kvstore.pool import PagePool


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the answer so far
    computed: int = 0
    furthest: int = 0  # the most that `computed` has been; it survives preemption
    cached_tokens: int = 0  # of the prompt, at first admission
    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """One sequence's part in a step: `token_ids`, at the positions from `start`."""

    request_id: str
    start: int
    token_ids: list[int]
    pages: list[int]
    scored: range  # the positions whose logits give the next prompt token's logprob
    samples: bool  # whether the last position's logits give a new token


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so all finish.

    That takes a pool in which any one sequence fits, at its full length.
    """

    def __init__(self, pages: int, page_size: int, max_sequences: int, step_tokens: int) -> None:
        self.sequences: dict[str, Sequence] = {}
        self._pool = PagePool(pages)
        self._page_size = page_size
        self._max_sequences = max_sequences
        self._step_tokens = step_tokens
        # Both oldest first, and every running sequence is older than every waiting one.
        self._running: list[Sequence] = []
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._served = self._preemptions = 0

    def add(self, request: Request) -> None:
        sequence = self.sequences[request.id] = Sequence(request, list(request.prompt))
        self._waiting[sequence] = None

    def remove(self, request_id: str, *, keep_cached: bool = True) -> None:
        """End a sequence, if it hasn't ended already, and free its pages."""
        sequence = self.sequences.pop(request_id, None)
        if sequence is None:
            return
        self._served += 1
        if sequence in self._waiting:
            del self._waiting[sequence]
            return
        self._running.remove(sequence)
        if not keep_cached:
            for page in sequence.pages:
                self._pool.withdraw(page)
        self._pool.release(sequence.pages)

    def plan(self) -> list[Chunk]:
        """The next step. Each chunk must then be passed to `commit`, or its sequence removed.

        A sequence is admitted only on tokens that the older ones left over. So at most one is
        part-way through its prompt, it is the youngest, and it never crowds out a decode.
        """
        chunks: list[Chunk] = []
        budget = self._step_tokens
        while budget:
            if len(chunks) < len(self._running):
                if not self._grow(self._running[len(chunks)]):
                    break
            elif not self._admit():
                break
            chunks.append(self._next_chunk(self._running[len(chunks)], budget))
            budget -= len(chunks[-1].token_ids)
        return chunks

    def commit(self, chunk: Chunk, token: int | None) -> FinishReason | None:
        """Record that a chunk ran, and the token sampled after it. A finished sequence ends."""
        sequence = self.sequences[chunk.request_id]
        request = sequence.request
        sequence.computed = chunk.start + len(chunk.token_ids)
        sequence.furthest = max(sequence.furthest, sequence.computed)
        if sequence.computed < len(sequence.tokens):
            return None
        if token is not None:
            sequence.tokens.append(token)
        stopped = token in request.stop_token_ids
        if not stopped and len(sequence.tokens) < len(request.prompt) + request.max_tokens:
            return None
        self.remove(request.id)
        return "stop" if stopped else "length"

    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            served=self._served,
            preemptions=self._preemptions,
            kv_pages_used=self._pool.held,
            kv_pages_total=self._pool.size,
        )

    def _admit(self) -> bool:
        """Start the oldest waiting sequence, if there are pages for all its tokens."""
        if not self._waiting or len(self._running) == self._max_sequences:
            return False
        sequence = next(iter(self._waiting))
        # A cached position yields no logits. The last one's are always needed, and for prompt
        # logprobs so are those of every position not yet scored.
        reusable = len(sequence.tokens) - 1
        if sequence.request.prompt_logprobs is not None:
            reusable = min(reusable, sequence.furthest)
        extend_hashes(sequence.hashes, sequence.tokens, self._page_size)
        shared = self._pool.match(sequence.hashes[: reusable // self._page_size])
        pages = self._pool.acquire(shared, self._pages_needed(sequence) - len(shared))
        if pages is None:
            return False
        sequence.pages, sequence.computed = pages, len(shared) * self._page_size
        if not sequence.furthest:
            sequence.cached_tokens = sequence.computed
        del self._waiting[sequence]
        self._running.append(sequence)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for a new token by preempting the youngest. False if that was `sequence`."""
        while missing := self._pages_needed(sequence) - len(sequence.pages):
            if pages := self._pool.acquire([], missing):
                sequence.pages += pages
            elif self._preempt_youngest() is sequence:
                return False
        return True

    def _preempt_youngest(self) -> Sequence:
        sequence = self._running.pop()
        self._pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self._preemptions += 1
        return sequence

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        request, start = sequence.request, sequence.computed
        end = min(len(sequence.tokens), start + budget)

        # Pages are published before they are computed. A layer stores all of a step's keys and
        # values before it attends, so requests that arrive together share their prefix at once.
        extend_hashes(sequence.hashes, sequence.tokens, self._page_size)
        for index in range(start // self._page_size, end // self._page_size):
            self._pool.publish(sequence.pages[index], sequence.hashes[index])

        scored = range(0)
        if request.prompt_logprobs is not None:
            scored = range(max(start, sequence.furthest), min(end, len(request.prompt) - 1))
        samples = end == len(sequence.tokens) and request.max_tokens > 0
        return Chunk(request.id, start, sequence.tokens[start:end], sequence.pages, scored, samples)

    def _pages_needed(self, sequence: Sequence) -> int:
        return math.ceil(len(sequence.tokens) / self._page_size)
