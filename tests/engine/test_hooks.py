"""Hooks, and the comparison with transformers that is built on them."""

import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError, log_statistics
from shoal.kernels.cpu.kernels import CpuKernels
from shoal.tools.compare import compare
from tests.models.zoo import build, save
from tests.tiny import load_reference, logit_error, random_tokens

PROMPT = random_tokens(20)
PARAMS = SamplingParams(max_tokens=3, seed=1, logprobs=2, ignore_eos=True)


def test_a_wildcard_fires_in_prefill_and_decode_even_for_a_cached_prompt(tiny):
    tiny.generate(PROMPT, PARAMS)
    calls = []
    pattern = "model.layers.*.self_attn.q_after_rope"
    handle = tiny.hooks.register(pattern, lambda name, x: calls.append((name, x.shape)))
    tiny.generate(PROMPT, PARAMS)
    names = [pattern.replace("*", index) for index in "01"]
    assert calls == [(name, (tokens, 6, 10)) for tokens in (20, 1, 1) for name in names]
    handle.remove()
    handle.remove()
    assert tiny.generate(PROMPT, PARAMS)[0].cached_tokens == 16
    assert len(calls) == 6


@pytest.mark.parametrize("name", ["qwen3, yarn", "granitemoe", "deepseek_v3"])
def test_every_point_fires_is_documented_and_changes_no_bit(tmp_path, pytestconfig, name):
    llm, seen = LLM(save(name, build(name), tmp_path)), set()
    with llm.hooks.register("*", lambda point, _: seen.add(point)):
        watched = llm.generate(PROMPT, PARAMS)
    assert seen == set(llm.hooks.names)
    assert watched == llm.generate(PROMPT, PARAMS)
    page = (pytestconfig.rootpath / "docs/python.md").read_text()
    endings = {point.split(".")[-1] for point in seen} - {"0", "1"}
    assert [ending for ending in endings if f"{ending}`" not in page] == []


def test_once_removed_steps_are_replayed_with_no_python_in_them(tiny, monkeypatch):
    tiny.generate([5], PARAMS)
    with tiny.hooks.register("model.norm", lambda *_: None):
        tiny.generate([5], PARAMS)
    monkeypatch.setattr(CpuKernels, "attention", None)
    assert len(tiny.generate([5], PARAMS)[0].token_ids) == 3


@pytest.mark.parametrize(
    "point", ["model.layers.0", "*.0.mlp", "*.k_after_rope", "*.1.self_attn.v_proj"]
)
def test_a_hook_may_change_its_tensor_and_the_cache_never_learns_of_it(tiny_folder, tiny, point):
    llm, [plain] = LLM(tiny_folder), tiny.generate(PROMPT, PARAMS)
    with llm.hooks.register(point, lambda _, x: x.mul_(-2)):
        assert llm.generate(PROMPT, PARAMS)[0].logprobs != plain.logprobs
    assert llm.generate(PROMPT, PARAMS)[0].logprobs == plain.logprobs


@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_a_hook_reads_and_changes_keys_alike_in_either_16_bit_cache(tiny_folder, page_size):
    def run(cache):
        llm = LLM(tiny_folder, dtype="bfloat16", kv_cache_dtype=cache, page_size=page_size)
        seen = []
        with llm.hooks.register(
            "*.k_after_rope", lambda _, x: (seen.append(x.float().clone()), -x)[1]
        ):
            return llm.logits(list(range(10, 50))), torch.cat(seen).flatten(1)

    for ours, in_fp16 in zip(run("auto"), run("float16"), strict=True):
        assert logit_error(ours, in_fp16) < 0.005


def test_a_hook_that_raises_leaves_the_model_usable(tiny):
    with tiny.hooks.register("*.mlp", lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        tiny.generate(PROMPT, PARAMS)
    assert tiny.generate(PROMPT, PARAMS)[0].finish_reason == "length"


def test_a_pattern_that_matches_nothing(tiny):
    with pytest.raises(ShoalError, match=r"no hook point matches 'model\.layers\.7"):
        tiny.hooks.register("model.layers.7.mlp", log_statistics)
    assert not tiny.hooks


def test_log_statistics(caplog):
    log_statistics("here", torch.tensor([[1, torch.nan], [-2, 7]]))
    assert caplog.messages == ["here [2, 2]: min -2, max 7, mean 2, NaNs 1"]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("mistral", "model.layers.1.self_attn.k_proj"),
        ("granitemoe", "model.layers.0.post_attention_layernorm"),
        ("deepseek_v3", "model.layers.1.mlp.shared_experts.down_proj"),
    ],
)
def test_the_comparison_names_the_first_divergence(tmp_path, name, module):
    llm = LLM(save(name, build(name), tmp_path))
    agreement = compare(llm, PROMPT)
    assert (agreement.first_divergence(), len(agreement.errors) > 18) == (None, True)
    reference = load_reference(tmp_path)
    reference.get_submodule(module).weight.data *= 1.05
    assert compare(llm, PROMPT, reference).first_divergence() == module
