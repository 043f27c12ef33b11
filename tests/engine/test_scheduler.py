"""The scheduler and the page pool, driven with invented tokens."""

import pickle
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.engine.messages import Request
from shoal.engine.scheduler import Scheduler
from shoal.engine.step_plan import StepPlan, rows_to_sample
from shoal.kvstore.cache_spec import CacheSpec, SlidingWindowSpec
from shoal.kvstore.kv_cache_manager import KVCacheManager
from shoal.kvstore.pool import PagedPool, StaticPool
from shoal.kvstore.prefix_hashing import extend_hashes

MAX_PROMPT, MAX_NEW = 14, 10
FULL = CacheSpec(())


def sliding(window):
    return SlidingWindowSpec((), window)


def held_pages(sequence):
    table = sequence.table
    runs = [own[first:] for own, first in zip(table.pages, table.first, strict=True)]
    return [page for run in [*runs, table.state.live, table.state.other] for page in run]


def next_token(tokens):
    return hash(tuple(tokens)) % 2  # so few tokens that prefixes coincide all the time


def expected_tokens(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens


class Simulation:
    """A model whose 'KV' for a position is the whole prefix up to it, so a wrong page shows."""

    def __init__(
        self,
        pages,
        page_size,
        max_sequences=8,
        step_tokens=64,
        overlaps=False,
        pool=PagedPool,
        groups=(FULL,),
        state_pages=0,
        **parts,
    ):
        cache = KVCacheManager(pool(pages), groups, page_size, step_tokens, b"", state_pages)
        self.state_pages = state_pages
        self.scheduler, self.groups = Scheduler(cache, max_sequences, step_tokens, **parts), groups
        self.tables = {}  # as a worker keeps them, from the changes alone
        self.page_size, self.max_sequences, self.step_tokens = page_size, max_sequences, step_tokens
        self.memory, self.sequences, self.scored, self.finished = {}, {}, {}, set()
        self.overlaps, self.in_flight, self.truths = overlaps, [], {}

    def add(self, prompt, max_tokens=1, **options):
        request = Request(str(len(self.sequences)), prompt, max_tokens, **options)
        self.scheduler.add(request)
        self.sequences[request.id] = self.scheduler.sequences[request.id]
        self.scored[request.id], self.truths[request.id] = [], prompt + request.answered
        return self.sequences[request.id]

    def slot(self, chunk, group, position):
        return self.tables[chunk.row, group, position // self.page_size], position % self.page_size

    def state_slots(self, chunk, which):
        """Of the pages that the chunk reads its state from, or else writes it to."""
        table = len(self.groups)
        first = self.tables[chunk.row, table, which] if self.state_pages else 0
        pages = [self.tables[chunk.row, table, first + index] for index in range(self.state_pages)]
        return [(page, place) for page in pages for place in range(self.page_size)]

    def step(self):
        """With `overlaps`, as on a GPU: the scheduler hears of a step's tokens one step late."""
        ending = {chunk.request_id for chunk, _ in self.in_flight if chunk.is_last}
        plan = self.scheduler.schedule()
        live = [key for key in self.scheduler.sequences if key not in ending]
        assert len({chunk.request_id for chunk in plan} & set(live)) == len(plan)
        assert bool(plan) == bool(live)
        assert len(plan) <= self.max_sequences
        assert sum(len(chunk.token_ids) for chunk in plan) <= self.step_tokens
        held = [held_pages(s) for s in self.scheduler.sequences.values() if s.row is not None]
        assert (stats := self.scheduler.stats()).running == len(held) <= self.max_sequences
        assert stats.kv_pages_used == len({page for pages in held for page in pages})

        results = self.compute(plan)
        due, self.in_flight = (self.in_flight, results) if self.overlaps else (results, [])
        for chunk, token in due:
            if chunk.request_id in self.scheduler.sequences and self.scheduler.commit(chunk, token):
                self.finished.add(chunk.request_id)
        return plan

    def compute(self, plan):
        sampled = [token for chunk, token in self.in_flight if chunk.samples]
        written, read = Counter(), defaultdict(set)
        for row, group, first, *pages in StepPlan.of(plan, []).new_pages:
            self.tables |= {(row, group, index): page for index, page in enumerate(pages, first)}
        for chunk in plan:
            assert chunk.token_ids
            prefix = self.truths[chunk.request_id][: chunk.start]
            for index, slot in enumerate(self.state_slots(chunk, 0) if chunk.start else ()):
                assert (self.memory[slot], written[slot]) == (("state", index, prefix), 0)
                read[slot].add(chunk.row)
            for position, token in enumerate(chunk.token_ids, chunk.start):
                prefix = [*prefix, sampled[~token] if token < 0 else token]
                for group in range(len(self.groups)):
                    self.memory[self.slot(chunk, group, position)] = group, prefix
                    written[self.slot(chunk, group, position)] += 1
            for index, slot in enumerate(self.state_slots(chunk, 1)):
                assert read[slot] <= {chunk.row}
                self.memory[slot] = "state", index, prefix
                written[slot] += 1
        assert set(written.values()) <= {1}

        results = []
        for chunk in plan:
            tokens = self.truths[chunk.request_id]
            for group, kind in enumerate(self.groups):
                for position in range(kind.first_needed(chunk.start), chunk.end):
                    found = self.memory[self.slot(chunk, group, position)]
                    assert found == (group, tokens[: position + 1])
            assert set(chunk.scored) <= set(range(chunk.start, chunk.end))
            self.scored[chunk.request_id] += chunk.scored
            if chunk.samples:
                assert chunk.end == len(tokens)
                tokens.append(next_token(tokens))
            results.append((chunk, tokens[-1] if chunk.samples else None))
        return results

    def drain(self):
        # Preemption wastes work, but never so much that a step averages under one useful token.
        live = self.scheduler.sequences.values()
        for _ in range(sum(len(s.request.prompt) + s.request.max_tokens for s in live) + 1):
            self.step()
        assert not self.scheduler.sequences


arrivals = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, 1), min_size=1, max_size=MAX_PROMPT),
        "max_tokens": st.integers(0, MAX_NEW),
        "stop_token_ids": st.sampled_from([frozenset(), frozenset(), frozenset({1})]),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
        "origin": st.sampled_from(["", "a", "a"]),
        "group": st.sampled_from(["", "many"]),
        "priority": st.sampled_from([0, 0, 0, -1, 5]),
    }
)
events = st.one_of(arrivals, arrivals, st.just("step"), st.just("step"), st.integers(0, 12))


@pytest.mark.parametrize("pool", [PagedPool, StaticPool])
@pytest.mark.parametrize("overlaps", [False, True])
@settings(max_examples=500)
@given(
    st.lists(events, min_size=8, max_size=60),
    st.integers(1, 5),
    st.integers(0, 6),
    st.integers(1, 8),
    st.integers(1, 30),
    st.lists(st.just(FULL) | st.integers(1, 9).map(sliding), min_size=1, max_size=3),
    st.sampled_from([0, 0, 1, 2]),
)
def test_every_request_is_answered_from_its_own_prefix(
    pool, overlaps, script, page_size, spare_pages, max_sequences, step_tokens, groups, state_pages
):
    groups = groups if pool is PagedPool else [FULL] * len(groups)
    sizes = (MAX_PROMPT + MAX_NEW, page_size, step_tokens)
    pages = sum(kind.most_pages(*sizes) for kind in groups) + spare_pages
    pages += state_pages * (2 + spare_pages)
    simulation, aborted = (
        Simulation(
            pages, page_size, max_sequences, step_tokens, overlaps, pool, groups, state_pages
        ),
        set(),
    )
    for event in script:
        if event == "step":
            simulation.step()
        elif isinstance(event, dict):
            simulation.add(**event)
        elif str(event) in simulation.scheduler.sequences:
            simulation.scheduler.remove(str(event), keep_cached=event % 2 == 0)
            aborted.add(str(event))
    simulation.drain()

    assert simulation.finished == simulation.sequences.keys() - aborted
    for request_id in simulation.finished:
        sequence = simulation.sequences[request_id]
        request = sequence.request
        assert sequence.tokens == expected_tokens(request)
        wanted = 0 if request.prompt_logprobs is None else len(request.prompt) - 1
        assert simulation.scored[request_id] == list(range(wanted))
    assert simulation.scheduler.stats().kv_pages_used == 0
    assert pool is PagedPool or simulation.scheduler.stats().preemptions == 0


@settings(max_examples=300)
@given(st.data())
def test_the_pool_neither_leaks_nor_hands_out_a_held_page(data):
    pool, holdings, content = PagedPool(8), [], {}
    for _ in range(30):
        if holdings and data.draw(st.booleans()):
            pool.drop(holdings.pop(data.draw(st.integers(0, len(holdings) - 1))))
        else:
            hashes = []
            extend_hashes(hashes, data.draw(st.lists(st.integers(0, 1), max_size=5)), 1)
            shared, held = pool.match(hashes), {page for pages in holdings for page in pages}
            assert [content[page] for page in shared] == hashes[: len(shared)]
            new = len(hashes) - len(shared)
            pages = pool.fork(shared, new)
            assert (pages is None) == (len(held | set(shared)) + new > 8)
            if pages:
                assert len(set(pages)) == len(hashes)
                assert not held & set(pages[len(shared) :])
                for page, page_hash in zip(pages, hashes, strict=True):
                    content[page] = page_hash
                    pool.publish(page, page_hash)
                holdings.append(pages)
        assert pool.held == len({page for pages in holdings for page in pages})
    for pages in holdings:
        pool.drop(pages)
    assert sorted(pool.fork([], 8)) == list(range(8))


@pytest.mark.parametrize("overlaps", [False, True])
@given(arrivals, st.integers(0, MAX_NEW))
def test_an_answer_goes_on_from_any_of_its_tokens(overlaps, arrival, cut):
    simulation = Simulation(pages=12, page_size=2, step_tokens=5, overlaps=overlaps)
    expected = expected_tokens(Request("", **arrival))
    answered = expected[len(arrival["prompt"]) : -1][:cut]
    sequence = simulation.add(**arrival | {"prompt_logprobs": None}, answered=answered)
    simulation.drain()
    assert sequence.tokens == expected


def test_only_requests_with_the_same_salt_share_pages():
    simulation = Simulation(pages=20, page_size=4)
    sequences = [simulation.add([7] * 9, salt=salt) for salt in ("a", "b", "", "a")]
    simulation.step()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 8]


def test_requests_that_arrive_together_share_their_prefix():
    simulation = Simulation(pages=20, page_size=4)
    sequences = [simulation.add([7] * 12 + [own]) for own in range(3)]
    assert [len(chunk.token_ids) for chunk in simulation.step()] == [13, 1, 1]
    assert [sequence.cached_tokens for sequence in sequences] == [0, 12, 12]


def test_a_wholly_cached_prompt_still_computes_its_last_token():
    simulation = Simulation(pages=20, page_size=4)
    for start in (0, 4):
        simulation.add([7] * 8)
        [chunk] = simulation.step()
        assert (chunk.start, chunk.samples) == (start, True)


def test_a_long_prompt_runs_in_chunks_beside_a_decode():
    simulation = Simulation(pages=20, page_size=4, step_tokens=8)
    simulation.add([1], max_tokens=9)
    simulation.step()
    simulation.add([2] * 20)
    sizes = [[len(chunk.token_ids) for chunk in simulation.step()] for _ in range(4)]
    assert sizes == [[1, 7], [1, 7], [1, 6], [1]]


def steps_to_finish(simulation, sequence):
    for steps in range(1, 9999):
        simulation.step()
        if sequence.request.id in simulation.finished:
            return steps
    return None


def test_a_short_prompt_overtakes_a_long_one_that_has_begun():
    simulation = Simulation(pages=99, page_size=4, step_tokens=8)
    simulation.add([2] * 200)
    simulation.step()
    assert steps_to_finish(simulation, simulation.add([3] * 6)) == 1


def test_endless_short_prompts_delay_a_long_one_by_a_multiple_of_its_length():
    simulation = Simulation(pages=99, page_size=4, step_tokens=8)
    long = simulation.add([2] * 80)
    for number in range(9 * 80 // 8):
        simulation.add([100 + number] * 8)
        simulation.step()
    assert long.request.id in simulation.finished


def test_two_long_prompts_dont_slow_each_other_by_taking_turns():
    simulation = Simulation(pages=99, page_size=4, step_tokens=8)
    first, _ = simulation.add([2] * 80), simulation.add([3] * 80)
    assert steps_to_finish(simulation, first) == 10


@pytest.mark.parametrize("groups", [[FULL], [FULL, sliding(6)]])
def test_a_prefix_that_an_overtaking_prompt_computed_isnt_computed_again(groups):
    simulation = Simulation(pages=999, page_size=4, step_tokens=8, groups=groups)
    simulation.add([2] * 40 + [3] * 200)
    computed = sum(len(chunk.token_ids) for chunk in simulation.step())
    simulation.add([2] * 40 + [4])
    while simulation.scheduler.sequences:
        computed += sum(len(chunk.token_ids) for chunk in simulation.step())
    assert computed == 241


@pytest.mark.parametrize(("pages", "max_sequences"), [(999, 8), (40, 99)])
def test_a_request_with_many_answers_makes_room_for_another(pages, max_sequences):
    simulation = Simulation(pages, page_size=4, max_sequences=max_sequences)
    many = [simulation.add([2] * 9, 40, origin="many") for _ in range(64)]
    for _ in range(5):
        simulation.step()
    assert steps_to_finish(simulation, simulation.add([3] * 6, 3)) <= 4
    simulation.drain()
    assert all(each.tokens == expected_tokens(each.request) for each in many)


def test_the_youngest_is_preempted():
    simulation = Simulation(pages=4, page_size=2)
    older, younger = simulation.add([5] * 4, 3), simulation.add([6] * 4, 3)
    simulation.step()
    assert [chunk.request_id for chunk in simulation.step()] == [older.request.id]
    assert simulation.scheduler.stats().preemptions == 1
    simulation.drain()
    assert younger.tokens == expected_tokens(younger.request)


def test_a_sequence_is_preempted_while_its_token_is_still_being_sampled():
    simulation = Simulation(pages=4, page_size=2, overlaps=True)
    older, younger = simulation.add([5] * 4, 2), simulation.add([6] * 4, 4)
    simulation.step()
    [chunk] = simulation.step()
    assert (chunk.request_id, chunk.token_ids) == (older.request.id, [~0])
    simulation.drain()
    assert simulation.scheduler.stats().preemptions == 1
    assert younger.tokens == expected_tokens(younger.request)


def test_a_static_sequence_reserves_one_run_and_forks_only_from_its_own_request():
    simulation = Simulation(pages=20, page_size=4, pool=StaticPool)
    first, fork, stranger = (simulation.add([7] * 9, 8, origin=name) for name in "aab")
    simulation.step()
    assert list(map(held_pages, (first, fork, stranger))) == [
        [0, 1, 2, 3],
        [0, 1, 8, 9],
        [4, 5, 6, 7],
    ]
    simulation.scheduler.remove(first.request.id)
    assert simulation.scheduler.stats().kv_pages_used == 8  # the fork keeps the prompt
    simulation.drain()
    late = simulation.add([7] * 9, origin="a")
    simulation.step()
    assert late.cached_tokens == 0


def test_eviction_takes_the_tail_of_the_stalest_prefix():
    pool = PagedPool(4)
    for names in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages = pool.fork([], 2)
        for page, name in zip(pages, names, strict=True):
            pool.publish(page, name)
        pool.drop(pages)
    pool.fork([], 1)
    assert (len(pool.match([b"a1", b"a2"])), len(pool.match([b"b1", b"b2"]))) == (1, 2)


def test_beside_a_stream_a_prompts_chunks_shrink_as_its_context_grows():
    def chunk_sizes(streams, slowness=1, length=400):
        cache = KVCacheManager(PagedPool(99), [FULL], 16, 101)
        scheduler, sizes = Scheduler(cache, 8, 101, even_context=200), []
        for index in range(streams):
            scheduler.add(Request(str(index), [1], 99))
        scheduler.add(Request("long", [2] * length, 1))
        while "long" in scheduler.sequences:
            for chunk in scheduler.schedule(slowness=slowness):
                scheduler.commit(chunk, 0 if chunk.samples else None)
            sizes.append(len(chunk.token_ids))
        return sizes

    assert chunk_sizes(streams=0) == chunk_sizes(streams=0, slowness=2) == [101, 101, 101, 97]
    assert chunk_sizes(streams=1) == [100, 67, 55, 48, 43, 39, 37, 11]
    assert chunk_sizes(streams=1, slowness=2)[:3] == [50, 40, 35]
    assert chunk_sizes(streams=1, slowness=99)[0] == 13
    assert chunk_sizes(streams=1, slowness=2, length=100) == [100]


def test_a_prefix_is_reused_if_only_its_last_window_is_cached():
    simulation = Simulation(pages=99, page_size=4, groups=[FULL, sliding(8)])
    first = simulation.add(list(range(41)))
    simulation.drain()
    cache = simulation.scheduler._cache

    def cached_without(page):
        cache.pool.withdraw(first.table.hashes[page] + b"\1")
        return cache.longest_prefix(first.table, first.tokens, 40)

    assert [cached_without(page) for page in (0, 1, 7, 9, 5)] == [40, 40, 40, 28, 20]


def test_a_decode_plan_carries_only_changes():
    cache = KVCacheManager(PagedPool(256 * 514), [FULL], 16, 1 << 22)
    scheduler = Scheduler(cache, 256, 1 << 22)
    for index in range(256):
        scheduler.add(Request(str(index), [index] * 8192, 99))
    sizes = []
    for _ in range(4):
        plan = scheduler.schedule()
        sizes.append(len(pickle.dumps(StepPlan.of(plan, rows_to_sample(plan)))))
        for chunk in plan:
            scheduler.commit(chunk, 150_000)
    assert len(plan) == 256
    assert sizes[2] == sizes[3] < 4 << 10
    assert sizes[2] < sizes[1] < 8 << 10  # in which every sequence begins a page
