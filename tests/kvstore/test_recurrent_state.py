"""Hybrid models in the prefix cache: what is reused, and that reuse changes no bit."""

import pytest

from shoal import LLM, SamplingParams, ShoalError
from tests.engine.test_model_runner import bits
from tests.models.zoo import build, save
from tests.tiny import random_tokens

PAGE = 16


def greedy(tokens, **others):
    return SamplingParams(max_tokens=tokens, temperature=0, logprobs=1, ignore_eos=True, **others)


@pytest.fixture(scope="module", params=["qwen3_5", "nemotron_h", "deepseek_v4"])
def folder(request, tmp_path_factory):
    model = build(request.param, max_position_embeddings=2048)
    return save(request.param, model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def uncached(folder):
    return LLM(folder, enable_prefix_caching=False)


@pytest.mark.parametrize("drops_thinking", [False, True])
def test_each_turn_of_a_chat_computes_little_more_than_its_new_tokens(
    folder, uncached, drops_thinking
):
    """Many templates leave the opening of a thought, and the thought, out of the next prompt."""
    llm, history, seen = LLM(folder), [], 0
    for turn in range(10):
        history += random_tokens(20 + 7 * turn, seed=turn)
        prompt, params = history + [5, 6, 7, 8] * drops_thinking, greedy(9 + 5 * turn)
        [result] = llm.generate(prompt, params)
        assert bits([result]) == bits(uncached.generate(prompt, params))
        assert seen - 2 * PAGE <= result.cached_tokens <= seen
        seen = len(history) + len(result.token_ids) * (not drops_thinking)
        history += result.token_ids[5:] if drops_thinking else result.token_ids


@pytest.mark.parametrize("arrival", ["in turn", "together", "in one step"])
def test_requests_that_share_a_system_prompt(folder, uncached, arrival):
    llm = LLM(folder, max_num_batched_tokens=20_000 if arrival == "in one step" else None)
    prompts = [random_tokens(1000) + random_tokens(40 + n, seed=n + 1) for n in range(16)]
    calls = [[prompt] for prompt in prompts] if arrival == "in turn" else [prompts]
    results = [result for call in calls for result in llm.generate(call, greedy(3))]
    assert sorted(result.cached_tokens for result in results)[2:] == [992] * 14
    assert bits(results[-2:]) == bits(uncached.generate(prompts[-2:], greedy(3)))


def test_a_prompts_choices_compute_it_once(folder, uncached):
    llm, params = LLM(folder), SamplingParams(n=4, seed=1, max_tokens=20, logprobs=0)
    results = llm.generate(random_tokens(170), params)
    assert [result.cached_tokens for result in results] == [0, 160, 160, 160]
    assert bits(results) == bits(uncached.generate(random_tokens(170), params))


def test_a_state_takes_the_same_room_at_any_length(folder):
    llm, held = LLM(folder), {}
    engine, step = llm._engine, llm._engine.step

    def counting_step():
        updates = step()
        for sequence in engine._scheduler.sequences.values():
            held[sequence.computed] = llm.stats().kv_pages_used - sum(
                len(pages) - first
                for pages, first in zip(sequence.table.pages, sequence.table.first, strict=True)
            )
        return updates

    engine.step = counting_step
    llm.generate([9], greedy(500))
    assert {held[length] for length in range(20, 499)} == {2 * engine.spec.state_pages}


def test_a_pool_too_small_for_a_state_is_refused(folder):
    with pytest.raises(ShoalError, match=r"kv_cache_tokens must be at least \d+"):
        LLM(folder, kv_cache_tokens=16)


def test_a_hybrid_is_refused_as_a_draft_model(folder):
    with pytest.raises(ShoalError, match="has recurrent layers"):
        LLM(folder, speculate=str(folder))
