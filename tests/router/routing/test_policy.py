"""The index, the cold tier's accounts and the policies, on invented pages."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from shoal.actors.kv_store import KVStore
from shoal.kvstore.cold_tier import ColdTier, PageBundle
from shoal.kvstore.index import PageIndex, PrefixLocations
from shoal.kvstore.pool import PagedPool
from shoal.kvstore.prefix_hashing import extend_hashes
from shoal.router.routing.policy import Policy, Prompt


@dataclass
class Load:
    id: str
    open: int = 0
    backlog: int = 0
    max_num_seqs: int = 64
    fetch_share: float = 1
    background: tuple = (0, 0)  # of `open` and `backlog`, with a priority of 1

    def less_urgent(self, priority):
        return self.background if priority < 1 else (0, 0)


def prompt(tokens, reach=None, **resident):
    return Prompt(tokens, 16, PrefixLocations(resident, reach or max(resident.values(), default=0)))


def test_a_resident_prefix_wins_unless_the_queue_costs_more():
    cached = prompt(2000, b=100)
    assert (
        Policy("first_token").choose(cached, [Load("a"), Load("b", open=4, backlog=500)]).id == "b"
    )
    assert (
        Policy("first_token").choose(cached, [Load("a"), Load("b", open=4, backlog=9000)]).id == "a"
    )
    assert (
        Policy("first_token").choose(cached, [Load("a"), Load("b", open=16, max_num_seqs=2)]).id
        == "a"
    )
    can_fetch = Load("a", fetch_share=0.1)
    assert (
        Policy("first_token").choose(cached, [can_fetch, Load("b", open=4, backlog=500)]).id == "a"
    )


def test_a_popular_prefix_does_not_pile_onto_one_replica():
    policy, loads, popular = (
        Policy("first_token"),
        [Load(name) for name in "abcd"],
        prompt(1100, a=64),
    )
    for _ in range(200):
        chosen = policy.choose(popular, loads)
        chosen.open, chosen.backlog = chosen.open + 1, chosen.backlog + popular.work_on(chosen)
        popular.pages.resident[chosen.id] = 64
    assert max(load.open for load in loads) < 1.25 * 50


def test_an_urgent_prompt_goes_where_it_can_overtake():
    loads = [Load("a", 70, 900), Load("b", 500, 90_000, background=(490, 90_000))]
    prompts = [Prompt(99, 16, PrefixLocations(), priority=priority) for priority in (0, 1)]
    assert [Policy("first_token").choose(each, loads).id for each in prompts] == ["b", "a"]


def test_the_policies_for_comparison():
    loads, policy = [Load("a", open=9), Load("b", open=1), Load("c", open=5)], Policy("round_robin")
    assert "".join(policy.choose(prompt(999, a=60), loads).id for _ in range(7)) == "abcabca"
    assert Policy("least_loaded").choose(prompt(999, a=60), loads).id == "b"


prompts = st.lists(st.integers(0, 1), max_size=6)


def hashes_of(tokens):
    extend_hashes(hashes := [], tokens, 1)
    return hashes


@given(st.lists(st.tuples(st.sampled_from("abc"), prompts, st.sampled_from("-pf")), max_size=40))
def test_the_index_follows_the_pools_through_their_journals(script):
    index, pools = PageIndex(), {name: PagedPool(8) for name in "abc"}
    for pool in pools.values():
        pool.keep_journal()
    for name, tokens, then in script:
        pool, hashes = pools[name], hashes_of(tokens)
        before = {page_hash: pool.match([page_hash])[0] for page_hash in pool.hashes()}
        pages = pool.fork(shared := pool.match(hashes), len(hashes) - len(shared))
        assert dict(pool.take_evicted()) == {h: p for h, p in before.items() if not pool.match([h])}
        for page, page_hash in zip(pages, hashes, strict=True):
            pool.publish(page, page_hash)
        pool.drop(pages)
        if then == "p":
            index.update(name, *pool.take_changes())
        elif then == "f":  # as when it registers again
            index.forget(name)
            pool.take_changes()
            index.update(name, pool.hashes())
    for name, pool in pools.items():
        index.update(name, *pool.take_changes())
    assert len(index) == len({each for pool in pools.values() for each in pool.hashes()})
    for _, tokens, _ in script:
        lengths = {name: len(pool.match(hashes_of(tokens))) for name, pool in pools.items()}
        assert index.prefixes(hashes_of(tokens)) == +Counter(lengths)


def bundle(hashes, rank=0, ranks=1, replica="a"):
    return PageBundle([(each, rank) for each in hashes], len(hashes), hashes, replica, rank, ranks)


@given(st.lists(st.tuples(prompts, st.integers(0, 1), st.sampled_from("aab")), max_size=30))
def test_the_tier_stays_within_its_budget_and_gives_each_rank_its_own_rows(script):
    tier = ColdTier(most_bytes=14, most_durable_bytes=0)
    for tokens, rank, replica in script:
        hashes = hashes_of(tokens)
        tier.add(bundle(hashes[::-1], rank, 2, replica))
        assert tier.bytes <= 14
        whole = list(takewhile(tier.__contains__, hashes))
        for each in (0, 1):
            found = [contents[row] for contents, rows in tier.find(hashes, each) for row in rows]
            assert found == [(page_hash, each) for page_hash in whole]
    tier.forget("a")
    tier.forget("b")
    assert (tier.bytes, len(tier), tier._parts) == (0, 0, {})


def test_the_tier_keeps_what_was_used_last():
    tier = ColdTier(most_bytes=2, most_durable_bytes=0)
    for name in (b"x", b"y"):
        tier.add(bundle([name]))
    tier.keep([b"x"])
    tier.add(bundle([b"z"]))
    assert [name in tier for name in (b"x", b"y", b"z")] == [True, False, True]


def test_the_store_asks_a_peer_for_what_the_tier_lacks():
    async def scene():
        store, hashes = KVStore(cold_bytes=99), hashes_of([0, 1, 0, 1, 1])
        await store.enrol("a", hashes[:3])
        await store.shelve(bundle(hashes[3:4]))
        assert await store.locate(hashes) == PrefixLocations({"a": 3}, reach=4)

        gathering = asyncio.create_task(store.gather(hashes[:4], "a", seconds=600))
        export_id, wanted = await store.next_wish("a")
        assert wanted == hashes[:3]
        await store.shelve(bundle(wanted[:2]))
        await store.fall_short(export_id, 2)  # the index was stale
        assert await gathering == 2
        assert await store.gather(hashes, "a", seconds=0.01) == 2  # the peer never answers

        await store.forget("a")
        assert await store.locate(hashes) == PrefixLocations()

    asyncio.run(scene())
