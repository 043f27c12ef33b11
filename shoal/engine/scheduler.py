"""Decides what each step computes, which requests are admitted, and which are preempted.

A sequence has tokens, and a count of those whose keys and values are in its pages. A step moves
that count towards the end, and samples if it gets there. That one rule is prefill, chunked
prefill, decode, and recovery from preemption.

A step counts as computed once it is scheduled. So the next can be scheduled while it runs, with a
placeholder for each token that is still being sampled. In a pipeline, a sequence instead sits out
the steps that are scheduled until its token is known.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from shoal.engine.encoder_cache import EncoderCache
from shoal.engine.lora_slots import LoraSlots
from shoal.engine.messages import FinishReason, Request, Stats
from shoal.engine.request_queue import RequestQueue, by_urgency
from shoal.engine.sequence import Sequence
from shoal.engine.step_plan import Chunk
from shoal.kvstore.kv_cache_manager import KVCacheManager

_NO_POSITIONS = range(0)
_MOST_COST = 8  # of a token, in the step's budget
_MOST_PASSED_OVER = 64  # of the waiting prompts, in a step, for snapshots that are on their way
_FAIR_SHARE = 0.25  # of the running sequences, that one group may keep while others wait
_LEAST_CACHED_SHARE = 0.25  # of a prompt, that draws it to the rank which has that much
_LEAST_CROWD = 4  # unless the rank runs this many sequences more than twice the fewest


class Scheduler:
    """Fills each step: decodes first, and then prompts in the order of the `RequestQueue`.

    Of the most urgent, the sequence that has run longest is never preempted, so all finish. That
    takes a pool in which any one sequence fits, at its full length.
    """

    def __init__(
        self,
        cache: KVCacheManager | list[KVCacheManager],
        max_sequences: int,
        step_tokens: int,
        even_context: float = math.inf,
        encoder: EncoderCache | None = None,
        loras: LoraSlots | None = None,
        stages: int = 1,
    ) -> None:
        """At `even_context`, a token's attention takes as long as all the rest of it.

        With data-parallel attention each rank has a cache, and the rows go to the ranks in turn.
        """
        self.sequences: dict[str, Sequence] = {}
        self._caches = caches = cache if isinstance(cache, list) else [cache]
        self._cache, self._page_size = caches[0], caches[0].page_size  # all are of one shape
        self._rows = [range(rank, max_sequences, len(caches)) for rank in range(len(caches))]
        self._free_rows = [list(reversed(rows)) for rows in self._rows]
        self._step_tokens, self._stages = step_tokens, stages
        self._even_context, self._encoder = even_context, encoder
        self._loras = loras or LoraSlots(0)
        self._running: list[Sequence] = []  # in order of admission
        self._waiting = RequestQueue()
        self._served = self._preemptions = 0
        self._is_short_of_pages = False

    def add(self, request: Request, *, shares: bool = True) -> Sequence:
        """`shares` is as for `schedule`."""
        origin = request.origin or request.id
        tokens = request.prompt + request.answered
        table = self._cache.new_table(
            request.salt, origin, request.image_digests, request.lora_digest
        )
        sequence = Sequence(request, tokens, table, request.group or origin, request.priority)
        self.sequences[request.id] = sequence
        if request.lora:
            self._loras.wanted[request.lora.digest] += 1
        self._waiting.enter(sequence, sequence.length - self._expected_hits(sequence, shares))
        return sequence

    def remove(self, request_id: str, *, keep_cached: bool = True, first_bad: int = 0) -> None:
        """End a sequence, if it hasn't ended already, and free its pages.

        Unless they `keep_cached`, those from position `first_bad` on also leave the cache.
        """
        sequence = self.sequences.pop(request_id, None)
        if sequence is None:
            return
        self._served += 1
        if lora := sequence.request.lora:
            self._loras.wanted -= Counter([lora.digest])  # which drops a count of 0
        if sequence.row is not None:
            self._stop_running(sequence)
        self._waiting.leave(sequence)
        for cache in () if keep_cached else self._caches:
            cache.withdraw(sequence.table, first_bad)

    def schedule(self, *, shares: bool = True, slowness: float = 1) -> list[Chunk]:
        """The next step. Each chunk must then be passed to `commit`, or its sequence removed.

        An earlier step may still be uncommitted, or in a pipeline one for each other stage, and
        this one may then be empty.

        Without `shares`, the step's sequences neither take pages from the cache nor give it any.
        Beside streams, each of a long prompt's tokens counts for at least `slowness`.
        """
        self._allocate_or_preempt()
        # A static pool's sequences have reserved their pages, and are never preempted.
        if self._cache.pool.shares_between_requests:
            self._preempt_for_priority(shares)
            self._preempt_for_fairness(shares)
        if self._encoder:
            self._encoder.begin_step()
        chunks, prefills, budget = list[Chunk](), list[Sequence](), self._step_tokens
        decodes = self._most_decodes()
        for sequence in self._running:
            sequence.is_private |= not shares
            if sequence.awaited and self._stages > 1:
                continue
            if len(sequence.tokens) + sequence.awaited - sequence.computed > 1:
                prefills.append(sequence)
            elif len(chunks) < decodes:
                chunks.append(self._next_chunk(sequence, 1))
                budget -= 1
        prefills.sort(key=by_urgency, reverse=True)
        while budget and (prefill := self._next_prefill(prefills, shares)):
            if prefill.request.images and not self._has_room(prefill, chunks):
                break
            cost = self._cost(prefill, slowness) if chunks and chunks[0].samples else 1
            # With no cache, as in an encoder, a prompt can't be continued in a later step.
            most = math.ceil(budget / cost) if self._cache.groups else prefill.length
            chunks.append(chunk := self._next_chunk(prefill, most))
            encoding = chunk.images.cost if chunk.images else 0
            budget = max(budget - math.ceil(len(chunk.token_ids) * cost + encoding), 0)
        self._advance(chunks)
        return chunks

    def commit(self, chunk: Chunk, token: int | None) -> FinishReason | None:
        """Record that a chunk ran, and the token sampled after it. A finished sequence ends."""
        sequence = self.sequences[chunk.request_id]
        if token is not None:
            sequence.tokens.append(token)
            sequence.awaited -= 1
        stopped = token in sequence.request.stop_token_ids or chunk.pools
        if not stopped and not chunk.is_last:
            return None
        self.remove(chunk.request_id)
        return "stop" if stopped else "length"

    def with_draft_tokens(self, chunk: Chunk, drafts: list[int]) -> Chunk:
        """The chunk to run, so that tokens which may follow it are computed too, if there is room.

        They count for nothing until `skip_ahead` says so.
        """
        table, end = self.sequences[chunk.request_id].table, chunk.end + len(drafts)
        cache = self._caches[chunk.row % len(self._caches)]
        if not drafts or (self._cache.has_state and len(chunk.token_ids) > 1):
            return chunk  # recurrent layers would have to keep a whole chunk's inputs
        if end > table.capacity and not cache.allocate(table, chunk.start, end):
            return chunk
        new_pages, table.changes = chunk.new_pages + table.changes, ()
        return replace(chunk, end=end, token_ids=chunk.token_ids + drafts, new_pages=new_pages)

    def skip_ahead(self, sequences: list[Sequence]) -> list[Chunk]:
        """A step that needn't be run, for sequences whose latest tokens were accepted drafts."""
        chunks = [self._next_chunk(sequence, 1) for sequence in sequences]
        self._advance(chunks)
        return chunks

    def rewrite(self, sequence: Sequence, first: int, tokens: list[int], agreed: int) -> None:
        """Replace its tokens from `first` on. What was computed before `agreed` still holds.

        It must never have shared or freed a page.
        """
        sequence.tokens[first:] = tokens
        sequence.computed = min(sequence.computed, agreed, len(sequence.tokens) - 1)

    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            served=self._served,
            preemptions=self._preemptions,
            kv_pages_used=sum(cache.pool.held for cache in self._caches),
            kv_pages_total=sum(cache.pool.size for cache in self._caches),
            is_short_of_pages=self._is_short_of_pages and bool(self._waiting),
        )

    def _cache_of(self, sequence: Sequence) -> KVCacheManager:
        """It must be running."""
        assert sequence.row is not None
        return self._caches[sequence.row % len(self._caches)]

    def _most_decodes(self) -> int:
        """In a step. A pipeline's are shared evenly among the steps in flight."""
        if self._stages == 1:
            return self._step_tokens
        decoding = sum(each.length - each.computed <= 1 for each in self._running)
        return math.ceil(decoding / self._stages)

    def _expected_hits(self, sequence: Sequence, shares: bool) -> int:
        """The tokens that it should find in the cache, where its group's last may leave some."""
        most, group = self._reusable(sequence, shares), self._waiting.groups.get(sequence.group)
        if group and group.latest.request.prompt == sequence.request.prompt:
            return min(most - most % self._page_size, len(sequence.request.prompt))
        return max(c.longest_prefix(sequence.table, sequence.tokens, most) for c in self._caches)

    def _reusable(self, sequence: Sequence, shares: bool) -> int:
        # A cached position yields no logits. The last one's are always needed, and for prompt
        # logprobs so are those of every position not yet scored.
        most = sequence.length - 1 if shares else 0
        return most if sequence.request.prompt_logprobs is None else min(most, sequence.furthest)

    def _next_prefill(self, begun: list[Sequence], shares: bool) -> Sequence | None:
        """The most urgent that can run. Of those that have `begun`, that is the last."""
        first = self._first_waiting(shares) if any(self._free_rows) else None
        is_first = first and (not begun or by_urgency(first) < by_urgency(begun[-1]))
        if first and is_first and self._admit(first, shares):
            return first
        while begun:
            if (sequence := begun.pop()).is_private or self._catch_up(sequence):
                return sequence
        return None

    def _first_waiting(self, shares: bool) -> Sequence | None:
        """One whose prefix another is computing lets that finish, instead of repeating it."""
        for sequence in islice(self._with_lora_slots(), _MOST_PASSED_OVER):
            most = self._reusable(sequence, shares)
            if not any(
                c.is_worth_waiting(sequence.table, sequence.tokens, most) for c in self._caches
            ):
                return sequence
        return None

    def _with_lora_slots(self) -> Iterator[Sequence]:
        """The waiting ones whose adapters can be on the device.

        Behind one whose adapter can't, the least busy adapter takes no more, so that it gives way.
        """
        leaving = None
        for sequence in self._waiting:
            if sequence.awaited and self._stages > 1:
                continue  # it was preempted with a step in flight
            if not (lora := sequence.request.lora):
                yield sequence
            elif not self._loras.has_room(lora.digest):
                leaving = leaving or self._loras.least_busy()
            elif lora.digest != leaving:
                yield sequence

    def _catch_up(self, sequence: Sequence) -> bool:
        """Take what a prompt that overtook it has computed. Returns whether it has room to run."""
        table, cache = sequence.table, self._cache_of(sequence)
        if not (end := cache.reuse(table, sequence.tokens, self._reusable(sequence, True))):
            return True
        sequence.computed, table.capacity = end, 0
        sequence.cached_tokens += max(end - sequence.furthest, 0)
        sequence.furthest = max(end, sequence.furthest)
        return cache.allocate(table, end, sequence.length)

    def _preempt_for_priority(self, shares: bool) -> None:
        """Less urgent sequences make room for the first that waits."""
        while self._waiting and self._waiting.has_priorities and self._running:
            first, victim = self._first_waiting(shares), self._victim(self._running)
            if not first or first.priority >= victim.priority:
                return
            if not self._admit(first, shares):
                self._preempt(victim)

    def _preempt_for_fairness(self, shares: bool) -> None:
        """While there is no room, a group that has over its share gives some to the others."""
        waiting = self._waiting
        while waiting and len(waiting.groups) > 1:
            is_full = self._is_short_of_pages or not any(self._free_rows)
            if not is_full or not (surplus := self._surplus(self._running)):
                return
            most = waiting.running_beside(surplus) - 2  # so that the two don't just change places
            others = (s for s in self._with_lora_slots() if waiting.running_beside(s) <= most)
            if not (other := next(others, None)) or other.priority > surplus.priority:
                return
            if not self._admit(other, shares):
                self._preempt(surplus, behind=other)

    def _victim(self, running: list[Sequence]) -> Sequence:
        """The one of these to preempt next."""
        return self._surplus(running) or self._least_urgent(running)[-1]

    def _least_urgent(self, running: list[Sequence]) -> list[Sequence]:
        if not self._waiting.has_priorities:
            return running
        last = max(each.priority for each in running)
        return [each for each in running if each.priority == last]

    def _surplus(self, running: list[Sequence]) -> Sequence | None:
        """The youngest in the largest of the least urgent groups, if that is over its share."""
        if not running:
            return None
        sequence = max(reversed(self._least_urgent(running)), key=self._waiting.running_beside)
        share = max(_FAIR_SHARE * len(self._running), 1)
        return sequence if self._waiting.running_beside(sequence) > share else None

    def _admit(self, sequence: Sequence, shares: bool) -> bool:
        """Start a waiting sequence, if there is a row for it, and there are pages."""
        return any(
            self._admit_to(rank, sequence, shares) for rank in self._ranks_for(sequence, shares)
        )

    def _ranks_for(self, sequence: Sequence, shares: bool) -> list[int]:
        """Those with a free row: first any that has much of its prefix, then the least loaded."""
        ranks = [rank for rank, rows in enumerate(self._free_rows) if rows]
        if len(ranks) < 2:
            return ranks
        running = {rank: len(self._rows[rank]) - len(self._free_rows[rank]) for rank in ranks}
        most, crowded = self._reusable(sequence, shares), 2 * min(running.values()) + _LEAST_CROWD

        def order(rank: int) -> tuple[int, int]:
            cache = self._caches[rank]
            cached = cache.longest_prefix(sequence.table, sequence.tokens, most)
            counts = cached >= _LEAST_CACHED_SHARE * sequence.length and running[rank] < crowded
            return -cached * counts, cache.pool.held

        return sorted(ranks, key=order)

    def _admit_to(self, rank: int, sequence: Sequence, shares: bool) -> bool:
        table, request, cache = sequence.table, sequence.request, self._caches[rank]
        cached = cache.reuse(table, sequence.tokens, self._reusable(sequence, shares))
        longest = len(request.prompt) + request.max_tokens - 1
        self._is_short_of_pages = not cache.allocate(table, cached, sequence.length, longest)
        if self._is_short_of_pages:
            cache.free(table)
            return False
        sequence.row, sequence.computed = self._free_rows[rank].pop(), cached
        if request.lora:
            self._loras.acquire(request.lora.digest)
        if not sequence.furthest:
            sequence.cached_tokens, sequence.admitted = sequence.computed, time.monotonic()
        sequence.is_private |= not shares
        if not sequence.is_private:
            after_images = request.images[-1].end if request.images else 0  # the next question
            cache.plan_snapshots(table, cached, sequence.length, after_images)
        self._waiting.start(sequence)
        if self._waiting.has_priorities:
            self._waiting.age(sequence, self.sequences.values())
        self._running.append(sequence)
        return True

    def _has_room(self, sequence: Sequence, chunks: list[Chunk]) -> bool:
        """For the least that it can compute, in a step that has these chunks."""
        assert self._encoder
        taken = sum(len(chunk.token_ids) for chunk in chunks)
        return taken + self._encoder.least_tokens(sequence) <= self._step_tokens

    def _cost(self, sequence: Sequence, slowness: float) -> float:
        """Of a prompt's next token. One that fits in a step holds streams up only briefly."""
        is_long = sequence.length - sequence.cached_tokens > self._step_tokens
        cost = 1 + sequence.computed / self._even_context
        return min(cost * slowness if is_long else cost, _MOST_COST)

    def _allocate_or_preempt(self) -> None:
        """Find a page for each new token that needs one, by preempting if need be."""
        for each in [s for s in self._running if len(s.tokens) + s.awaited > s.table.capacity]:
            while each.row is not None:
                if (cache := self._cache_of(each)).allocate(each.table, each.computed, each.length):
                    break
                self._preempt(
                    self._victim([s for s in self._running if self._cache_of(s) is cache])
                )

    def _preempt(self, sequence: Sequence, behind: Sequence | None = None) -> None:
        self._stop_running(sequence)
        self._waiting.put_back(sequence, behind)
        self._preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        self._running.remove(sequence)
        self._waiting.stop(sequence)
        self._cache_of(sequence).free(sequence.table)
        if lora := sequence.request.lora:
            self._loras.release(lora.digest)
        self._free_rows[sequence.row % len(self._caches)].append(sequence.row)
        sequence.row, sequence.computed = None, 0

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        """This runs for every sequence in every step, so the usual case does little."""
        request, start, known = sequence.request, sequence.computed, len(sequence.tokens)
        length, prompt = known + sequence.awaited, len(request.prompt)
        end = length if length - start <= budget else start + budget
        table, row = sequence.table, sequence.row
        if encoder := self._encoder if request.images else None:
            end = encoder.chunk_end(sequence, end)
        if self._cache.has_state:
            end = self._cache_of(sequence).advance_state(table, start, end, sequence.is_private)
        token_ids = sequence.tokens[start:end]
        if end > known:
            token_ids.append(sequence.placeholder)
        # Pages are published before they are computed. A layer stores all of a step's keys and
        # values before it attends, so requests that arrive together share their prefix at once.
        if end // self._page_size > table.published and not sequence.is_private:
            self._cache_of(sequence).publish(table, sequence.tokens, end)
        new_pages, table.changes = table.changes, ()

        scored = _NO_POSITIONS
        if request.prompt_logprobs is not None:
            scored = range(max(start, sequence.furthest), min(end, prompt - 1))
        samples = end == length and request.max_tokens > 0
        is_last = end + samples == prompt + request.max_tokens
        assert row is not None
        chunk = Chunk(request.id, row, start, end, token_ids, new_pages, scored, samples, is_last)
        if request.pools:
            chunk.pools, chunk.token_types = is_last, request.token_types
        if encoder:
            chunk.images = encoder.schedule(sequence, start, end)
        if request.lora:
            chunk.lora_slot = self._loras.slot_of[request.lora.digest]
        return chunk

    def _advance(self, chunks: list[Chunk]) -> None:
        sampled = tokens = 0
        for chunk in chunks:
            sequence = self.sequences[chunk.request_id]
            sequence.computed = end = chunk.end
            tokens += end - chunk.start
            if end > sequence.furthest:
                sequence.furthest = end
            if chunk.samples:
                sequence.awaited, sequence.placeholder = sequence.awaited + 1, ~sampled
                sampled += 1
            if chunk.is_last:  # steps run in order, so the next one may have its pages
                self._stop_running(sequence)
        self._waiting.clock += tokens
