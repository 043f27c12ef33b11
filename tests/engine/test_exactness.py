"""A seeded request gets the same tokens and logprobs, to the bit, whatever else happens."""

import pytest

from shoal import LLM, SamplingParams
from tests.tiny import random_tokens

PROMPT = "A shoal is a group of fish that stay together for social reasons. " * 4 + "They"
PARAMS = SamplingParams(
    max_tokens=40,
    temperature=0.9,
    top_p=0.95,
    top_k=200,
    frequency_penalty=0.3,
    repetition_penalty=1.1,
    seed=2024,
    logprobs=5,
    ignore_eos=True,
)


def bits(result):
    return result.text, result.token_ids, result.logprobs


def others(count, max_tokens=40):
    """Unseeded neighbours of many lengths."""
    prompts = [random_tokens(3 + 5 * i, seed=i, below=40_000) for i in range(count)]
    return prompts, [
        SamplingParams(max_tokens=max_tokens - i, ignore_eos=True) for i in range(count)
    ]


@pytest.fixture(scope="module")
def alone(smollm_folder):
    [result] = LLM(smollm_folder).generate(PROMPT, PARAMS)
    assert (result.cached_tokens, len(result.logprobs)) == (0, 40)
    return result


def test_another_seed_gives_another_answer(smollm, alone):
    [result] = smollm.generate(PROMPT, PARAMS.model_copy(update={"seed": 2025}))
    assert result.token_ids != alone.token_ids


def test_from_the_cache(smollm, alone):
    smollm.generate(PROMPT, SamplingParams(max_tokens=1))
    [result] = smollm.generate(PROMPT, PARAMS)
    assert result.cached_tokens >= 48
    assert bits(result) == bits(alone)


def test_among_fifteen_others(smollm_folder, alone):
    prompts, params = others(15)
    prompts.insert(9, PROMPT)
    params.insert(9, PARAMS)
    assert bits(LLM(smollm_folder).generate(prompts, params)[9]) == bits(alone)


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 7}, {"page_size": 5}, {"threads": 1}, {"threads": 3}]
)
def test_under_other_settings(smollm_folder, alone, options):
    assert bits(LLM(smollm_folder, **options).generate(PROMPT, PARAMS)[0]) == bits(alone)


def test_after_preemption(smollm_folder, alone):
    # Both start, and as the younger one ours is preempted. The other then overwrites its pages.
    llm = LLM(smollm_folder, kv_cache_tokens=112)
    hog = SamplingParams(max_tokens=100, ignore_eos=True)
    _, result = llm.generate([[100] * 10, PROMPT], [hog, PARAMS])
    assert llm.stats().preemptions >= 1
    assert bits(result) == bits(alone)


def test_prefill_recomputes_what_decode_computed(smollm, alone):
    tokens = alone.prompt_token_ids + alone.token_ids
    [result] = smollm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=5))
    assert result.prompt_logprobs[-40:] == alone.logprobs


def test_prompt_logprobs_survive_chunking_and_preemption(tiny, tiny_folder):
    prompts = [random_tokens(30, seed) for seed in range(6)]
    params = SamplingParams(max_tokens=30, seed=1, prompt_logprobs=2, logprobs=2, ignore_eos=True)
    cramped = LLM(tiny_folder, kv_cache_tokens=64, page_size=4, max_num_batched_tokens=3)
    assert cramped.generate(prompts, params) == tiny.generate(prompts, params)
    assert cramped.stats().preemptions > 0
