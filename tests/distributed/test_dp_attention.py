"""Ranks that each attend to their own requests, on real Ray actors."""

from collections import defaultdict
from functools import partial

import pytest

from shoal import SamplingParams, ShoalError, firing_rank
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Request
from tests.adapters import write_adapter
from tests.distributed.test_pipeline import CHUNKED, PROMPT, check_footprints, single, some
from tests.engine.test_model_runner import bits, varied_requests
from tests.models import vision_zoo
from tests.models.zoo import build, nearest_reference, save, with_mtp
from tests.tiny import logit_error, random_tokens, write_fine_tune

DP = {"tp": 2, "dp_attention": True}
MIXTURES = [
    *("mixtral", "granitemoe", "qwen3_moe", "deepseek_v2 lite", "deepseek_v3", "qwen3_5_moe"),
    *("qwen3_next", "gemma4, experts", "gpt_oss", "nemotron_h", "granitemoehybrid", "kimi_linear"),
    *("glm4_moe", "glm4_moe_lite", "minimax_m2", "deepseek_v32", "glm_moe_dsa", "deepseek_v4"),
]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save("deepseek_v3", build("deepseek_v3"), tmp_path_factory.mktemp("model"))


def check(llm, reference):
    """Alone, a request runs on rank 0. Together, they are spread over all the ranks."""
    ours, requests = llm.logits(PROMPT), varied_requests(8, longest=40)
    assert logit_error(ours, nearest_reference(reference, PROMPT, ours)) < 0.005
    alone = [llm.reset_cache() or llm.generate(*pair)[0] for pair in zip(*requests, strict=True)]
    assert bits(llm.generate(*requests)) == bits(alone)
    check_footprints(llm)


@pytest.mark.parametrize("name", some(MIXTURES, ("glm_moe_dsa", "deepseek_v4")))
def test_logits_match_transformers_and_no_rank_changes_a_bit(spread, tmp_path, name):
    folder = save(name, model := build(name), tmp_path)
    check(spread(folder, **DP, **CHUNKED), model)


def test_the_same_memory_holds_twice_the_tokens(spread, deepseek):
    def most_running(engine, count):
        for index in range(count):
            engine.add(Request(str(index), random_tokens(49, seed=index), 16))
        return max(engine.stats().running for _ in engine.run()), engine.stats().preemptions

    found = {}
    for is_dp in (False, True):
        llm = spread(deepseek, tp=2, dp_attention=is_dp, max_num_batched_tokens=2048)
        found[is_dp] = llm._engine._call(partial(most_running, count=32))
        found[is_dp] += ([member.kv_pool_bytes for member in llm.members],)
    assert found == {False: (16, 0, found[False][2]), True: (32, 0, found[False][2])}


def test_a_request_goes_to_its_prefix_or_else_to_the_least_loaded_rank(spread, deepseek):
    def ranks_of(engine, prompts):
        for index, prompt in enumerate(prompts):
            engine.add(Request(str(index), prompt, 3))
        engine.step()
        found = [(each.row % 2, each.cached_tokens) for each in engine.sequences.values()]
        list(engine.run())
        return found

    engine, (one, other) = spread(deepseek, **DP)._engine, (random_tokens(40, s) for s in (1, 2))
    assert engine._call(partial(ranks_of, prompts=[one, other])) == [(0, 0), (1, 0)]
    assert engine._call(partial(ranks_of, prompts=[other] * 2)) == [(1, 32)] * 2
    crowd = engine._call(partial(ranks_of, prompts=[other] * 8))
    assert {rank for rank, _ in crowd} == {0, 1}


def test_a_full_cache_changes_no_bit(spread, deepseek):
    requests = varied_requests(24)
    expected = bits(spread(deepseek, **DP).generate(*requests))
    llm = spread(deepseek, **DP, kv_cache_tokens=45, page_size=3, max_num_batched_tokens=8)
    assert bits(llm.generate(*requests)) == expected
    assert (llm.stats().preemptions > 0, llm.stats().kv_pages_used) == (True, 0)


def test_an_adapter_and_a_weight_update(spread, tmp_path):
    folder = save("qwen3_moe", model := build("qwen3_moe"), tmp_path / "model")
    adapted = write_adapter(model, tmp_path / "a", target_modules="all-linear")
    llm = spread(folder, **DP, lora_modules={"a": tmp_path / "a"})
    ours = llm.logits(PROMPT, lora="a")
    assert logit_error(ours, nearest_reference(adapted, PROMPT, ours)) < 0.005
    prompts, params = [PROMPT, PROMPT[::-1]], SamplingParams(max_tokens=5, seed=1, logprobs=1)
    alone = [llm.reset_cache() or llm.generate(each, params, lora="a")[0] for each in prompts]
    llm.reset_cache()
    assert bits(llm.generate(prompts, params, lora="a")) == bits(alone)
    llm.generate(prompts, params)  # which leaves pages on both ranks
    llm.update_weights(new := write_fine_tune(folder, tmp_path / "new"))
    updated = bits(llm.generate(prompts, params))
    assert updated == bits(spread(new, **DP).generate(prompts, params))


def test_mtp_and_recurrent_state(spread, tmp_path):
    with_mtp("qwen3_5_moe", tmp_path)
    params = SamplingParams(n=3, seed=1, temperature=20, max_tokens=60, logprobs=1, ignore_eos=True)
    prompts, options = [PROMPT, PROMPT[::-1]], DP | {"kv_cache_tokens": 8192}
    expected = bits(spread(tmp_path, **options).generate(prompts, params))
    llm = spread(tmp_path, speculate="mtp", **options)
    assert bits(llm.generate(prompts, params)) == expected
    assert llm.stats().accepted_tokens


def test_images(spread, tmp_path):
    vision_zoo.save("qwen3_5_moe", tmp_path)
    prompt, images = vision_zoo.prompt_with_images("qwen3_5_moe")
    logits = partial(Engine.logits, prompt=prompt, images=images)
    ours = spread(tmp_path, **DP, **CHUNKED)._engine._call(logits)
    assert logit_error(ours, logits(single(tmp_path)._engine)) < 0.005


def test_a_hook_in_attention_fires_on_the_requests_own_rank(spread, deepseek):
    llm, seen = spread(deepseek, **DP), defaultdict(list)
    point = "model.layers.1.self_attn.o_proj"
    with llm.hooks.register(point, lambda _, x: seen[firing_rank.get()].append(len(x))):
        llm.generate([PROMPT[:7], PROMPT[9:]], SamplingParams(max_tokens=2, ignore_eos=True))
    assert seen == {0: [7, 1], 1: [36, 1]}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "shape",
    [{"hosts": 2}, {"ep": 1}, {"tp": 4}, {"pp": 2}, {"pp": 2, "hosts": 2}, {"pp": 2, "ep": 2}],
    ids=str,
)
def test_other_shapes(spread, tmp_path, shape):
    folder = save("deepseek_v32", model := build("deepseek_v32"), tmp_path)
    check(spread(folder, **DP | shape, **CHUNKED), model)


@pytest.mark.parametrize(
    ("name", "message"), [("mistral", "is dense: give it replicas"), ("qwen4_moe", "n-gram tables")]
)
def test_models_that_cannot_have_it(tmp_path, name, message):
    with pytest.raises(ShoalError, match=message):
        EngineSpec.resolve(EngineConfig(model=str(save(name, build(name), tmp_path)), **DP))
