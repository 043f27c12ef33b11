"""Decides what each step computes. A plan goes out, and sampled tokens come back.

A sequence has tokens, and a count of those whose keys and values are in its pages. A step moves
that count towards the end, and samples if it gets there. That one rule is prefill, chunked
prefill, decode, and recovery from preemption.

A plan counts as computed once it is made. So the next can be made while it runs, with a stand-in
for each token that is still being sampled.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field, replace

from shoal.engine.messages import FinishReason, Request, Stats
from shoal.kvstore.hashing import extend_hashes, root_hash
from shoal.kvstore.pool import PagePool

_NO_POSITIONS = range(0)
_MOST_COST = 8  # of a token, in the step's budget


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, then the answer so far
    root: bytes = b""  # of its hashes
    awaited: int = 0  # tokens that follow those, planned but not yet committed
    stand_in: int = -1  # for the last of them
    computed: int = 0
    furthest: int = 0  # the most that `computed` has been; it survives preemption
    cached_tokens: int = 0  # of the prompt, at first admission
    pages: list[int] = field(default_factory=list)  # never changed in place: chunks share it
    is_private: bool = False
    published: int = 0  # of `pages`
    hashes: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited


@dataclass(slots=True)  # not frozen, which would double the time to make one
class Chunk:
    """One sequence's part in a step: `token_ids`, at the positions from `start`.

    A negative id is a stand-in: ~i means the i-th token that the previous step samples.
    """

    request_id: str
    start: int
    token_ids: list[int]
    pages: list[int]
    scored: range  # the positions whose logits give the next prompt token's logprob
    samples: bool  # whether the last position's logits give a new token
    is_last: bool  # whether the answer then has its full length

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Scheduler:
    """First come, first served. The oldest sequence is never preempted, so all finish.

    That takes a pool in which any one sequence fits, at its full length.
    """

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        max_sequences: int,
        step_tokens: int,
        fingerprint: bytes = b"",
        even_context: float = math.inf,
    ) -> None:
        """At `even_context`, a token's attention takes as long as all the rest of it."""
        self.sequences: dict[str, Sequence] = {}
        self._pool = pool
        self._fingerprint = fingerprint
        self._page_size = page_size
        self._max_sequences = max_sequences
        self._step_tokens = step_tokens
        self._even_context = even_context
        # Both oldest first, and every running sequence is older than every waiting one.
        self._running: list[Sequence] = []
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._served = self._preemptions = 0
        self._is_short_of_pages = False

    def add(self, request: Request) -> Sequence:
        salt = request.salt if self._pool.shares_between_requests else request.origin or request.id
        root = root_hash(self._fingerprint, salt)
        sequence = Sequence(request, request.prompt + request.answered, root)
        self.sequences[request.id] = sequence
        self._waiting[sequence] = None
        return sequence

    def remove(self, request_id: str, *, keep_cached: bool = True) -> None:
        """End a sequence, if it hasn't ended already, and free its pages."""
        sequence = self.sequences.pop(request_id, None)
        if sequence is None:
            return
        self._served += 1
        self._waiting.pop(sequence, None)
        if sequence.pages:
            self._stop_running(sequence)
        if not keep_cached:
            for page_hash in sequence.hashes:
                self._pool.withdraw(page_hash)

    def plan(self, *, shares: bool = True, slowness: float = 1) -> list[Chunk]:
        """The next step. Each chunk must then be passed to `commit`, or its sequence removed.

        One earlier plan may still be uncommitted, and this one may then be empty. Without
        `shares`, the step's sequences neither take pages from the cache nor ever give it any.
        A sequence is admitted only on tokens that the older ones left over. So at most one is
        part-way through its prompt, it is the youngest, and it never crowds out a decode.
        Beside decodes, each of a long prompt's tokens counts for at least `slowness`.
        """
        chunks: list[Chunk] = []
        budget = self._step_tokens
        while budget and (len(chunks) < len(self._running) or self._admit(shares)):
            sequence = self._running[len(chunks)]
            length = sequence.length
            if length > len(sequence.pages) * self._page_size and not self._grow(sequence):
                break
            sequence.is_private |= not shares
            if (wanted := length - sequence.computed) == 1:
                chunks.append(self._next_chunk(sequence, 1))
                budget -= 1
                continue
            holds_up_streams = chunks and len(chunks[0].token_ids) == 1
            cost = self._cost(sequence, slowness) if holds_up_streams else 1
            chunks.append(self._next_chunk(sequence, math.ceil(budget / cost)))
            budget = max(budget - math.ceil(wanted * cost), 0)
        self._advance(chunks)
        return chunks

    def commit(self, chunk: Chunk, token: int | None) -> FinishReason | None:
        """Record that a chunk ran, and the token sampled after it. A finished sequence ends."""
        sequence = self.sequences[chunk.request_id]
        if token is not None:
            sequence.tokens.append(token)
            sequence.awaited -= 1
        stopped = token in sequence.request.stop_token_ids
        if not stopped and not chunk.is_last:
            return None
        self.remove(chunk.request_id)
        return "stop" if stopped else "length"

    def with_guesses(self, chunk: Chunk, guesses: list[int]) -> Chunk:
        """The chunk to run, so that tokens which may follow it are computed too, if there is room.

        They count for nothing until `skip_ahead` says so.
        """
        sequence = self.sequences[chunk.request_id]
        if not guesses or not self._cover(sequence, chunk.end + len(guesses)):
            return chunk
        return replace(chunk, token_ids=chunk.token_ids + guesses, pages=sequence.pages)

    def skip_ahead(self, sequences: list[Sequence]) -> list[Chunk]:
        """A plan that needn't be run, for sequences whose latest tokens were guessed."""
        plan = [self._next_chunk(sequence, 1) for sequence in sequences]
        self._advance(plan)
        return plan

    def rewrite(self, sequence: Sequence, first: int, tokens: list[int]) -> None:
        """Replace its tokens from `first` on. It must never have shared its pages."""
        sequence.tokens[first:] = tokens
        sequence.computed = min(sequence.computed, first, len(sequence.tokens) - 1)

    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            served=self._served,
            preemptions=self._preemptions,
            kv_pages_used=self._pool.held,
            kv_pages_total=self._pool.size,
            is_short_of_pages=self._is_short_of_pages and bool(self._waiting),
        )

    def _admit(self, shares: bool) -> bool:
        """Start the oldest waiting sequence, if there are pages for all its tokens."""
        if not self._waiting or len(self._running) == self._max_sequences:
            return False
        sequence = next(iter(self._waiting))
        # A cached position yields no logits. The last one's are always needed, and for prompt
        # logprobs so are those of every position not yet scored.
        reusable = sequence.length - 1 if shares else 0
        if sequence.request.prompt_logprobs is not None:
            reusable = min(reusable, sequence.furthest)
        self._extend_hashes(sequence)
        shared = self._pool.match(sequence.hashes[: reusable // self._page_size])
        longest = len(sequence.request.prompt) + max(sequence.request.max_tokens - 1, 0)
        wanted = self._pool.pages_to_hold(
            self._pages_for(sequence.length), self._pages_for(longest)
        )
        pages = self._pool.fork(shared, wanted - len(shared))
        self._is_short_of_pages = pages is None
        if pages is None:
            return False
        sequence.pages, sequence.published = pages, len(shared)
        sequence.computed = len(shared) * self._page_size
        if not sequence.furthest:
            sequence.cached_tokens = sequence.computed
        del self._waiting[sequence]
        self._running.append(sequence)
        return True

    def _cost(self, sequence: Sequence, slowness: float) -> float:
        """Of a prompt's next token. One that fits in a step holds streams up only briefly."""
        is_long = sequence.length - sequence.cached_tokens > self._step_tokens
        cost = 1 + sequence.computed / self._even_context
        return min(cost * slowness if is_long else cost, _MOST_COST)

    def _grow(self, sequence: Sequence) -> bool:
        """Find a page for a new token by preempting the youngest. False if that was `sequence`."""
        while not self._cover(sequence, sequence.length):
            if self._preempt_youngest() is sequence:
                return False
        return True

    def _cover(self, sequence: Sequence, tokens: int) -> bool:
        """Give it pages for so many, if they are free."""
        if tokens > len(sequence.pages) * self._page_size:
            if not (pages := self._pool.fork([], self._pages_for(tokens) - len(sequence.pages))):
                return False
            sequence.pages = sequence.pages + pages
        return True

    def _preempt_youngest(self) -> Sequence:
        sequence = self._running[-1]
        self._stop_running(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self._preemptions += 1
        return sequence

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pool.drop(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        """This runs for every sequence in every step, so the usual case does little."""
        request, start, known = sequence.request, sequence.computed, len(sequence.tokens)
        length, prompt = known + sequence.awaited, len(request.prompt)
        end = length if length - start <= budget else start + budget
        token_ids = sequence.tokens[start:end]
        if end > known:
            token_ids.append(sequence.stand_in)
        if end // self._page_size > sequence.published and not sequence.is_private:
            self._publish(sequence, end)

        scored = _NO_POSITIONS
        if request.prompt_logprobs is not None:
            scored = range(max(start, sequence.furthest), min(end, prompt - 1))
        samples = end == length and request.max_tokens > 0
        is_last = end + samples == prompt + request.max_tokens
        return Chunk(request.id, start, token_ids, sequence.pages, scored, samples, is_last)

    def _publish(self, sequence: Sequence, end: int) -> None:
        # Pages are published before they are computed. A layer stores all of a step's keys and
        # values before it attends, so requests that arrive together share their prefix at once.
        # A page that ends in a stand-in has no hash yet, and waits for the next step.
        self._extend_hashes(sequence)
        for index in range(sequence.published, min(end // self._page_size, len(sequence.hashes))):
            self._pool.publish(sequence.pages[index], sequence.hashes[index])
            sequence.published += 1

    def _advance(self, plan: list[Chunk]) -> None:
        sampled = 0
        for chunk in plan:
            sequence = self.sequences[chunk.request_id]
            sequence.computed = end = chunk.end
            if end > sequence.furthest:
                sequence.furthest = end
            if chunk.samples:
                sequence.awaited, sequence.stand_in = sequence.awaited + 1, ~sampled
                sampled += 1
            if chunk.is_last:  # steps run in order, so the next one may have its pages
                self._stop_running(sequence)

    def _extend_hashes(self, sequence: Sequence) -> None:
        extend_hashes(sequence.hashes, sequence.tokens, self._page_size, sequence.root)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
