"""Models on real Ray actors, against the same models on a single rank."""

import os
from collections import defaultdict
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from shoal import LLM, SamplingParams, ShoalError, firing_rank
from shoal.models.hub import find_model
from shoal.tools.compare import compare
from tests.adapters import write_adapter
from tests.encoders import write_base_model
from tests.engine.test_model_runner import bits, varied_requests
from tests.models.packers import FORMATS, quantise_checkpoint
from tests.models.test_input_scales import with_small_columns
from tests.models.zoo import build, nearest_reference, save, with_mtp
from tests.tiny import GRANITE, logit_error, random_tokens, write_fine_tune

# Heads of 16 values, so that a shard boundary can fall within a quantisation group of 32.
SIXTEENS = {"hidden_size": 96, "intermediate_size": 192}
FIVE_HEADS = {"num_attention_heads": 5, "num_key_value_heads": 5, "v_head_dim": 16}
MODELS = {
    "dense": ("granite", None, {"attention_bias": True}),
    "jiuge awq": (
        "jiuge, longrope",
        "awq, groups of 32",
        SIXTEENS | {"rope_parameters": None, "logits_scaling": 4.0},
    ),
    "qwen3_moe": ("qwen3_moe", None, {}),
    "deepseek": ("deepseek_v3", None, FIVE_HEADS),
    **{f"deepseek {form}": ("deepseek_v3", form, FIVE_HEADS) for form in ("awq", "w8a8", "fp8")},
}
# (hosts, tp, ep), in an order that lets neighbours share their actors.
EVERY_SHAPE = sorted(((tp, ep) for tp in (1, 2, 3, 4) for ep in (0, 2, 3)), key=sum)[1:]
SHAPES = [(1, 2, 0), (1, 1, 2), (1, 3, 0), (1, 2, 2), (2, 4, 0), (2, 2, 2)]
if os.environ.get("EXHAUSTIVE"):
    SHAPES = [(hosts, *shape) for hosts in (1, 2) for shape in EVERY_SHAPE]
LATER_FAMILIES = [
    *("qwen3_5", "qwen3_next", "qwen4_moe", "gemma4", "gemma4, experts", "gpt_oss", "nemotron_h"),
    *("granitemoehybrid", "kimi_linear", "glm4_moe", "minimax_m2"),
]
PROMPT = random_tokens(45)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(name):
        family, form, changes = MODELS[name]
        folder = save(family, build(family, **changes), tmp_path_factory.mktemp("model"))
        if form:
            quantise_checkpoint(folder, form)
        return folder

    return write


def errors(llm, single):
    """Of the logits in prefill; and of the logprobs in decode, over their spread."""
    params = SamplingParams(max_tokens=10, seed=1, ignore_eos=True, logprobs=20)
    [result] = llm.generate(PROMPT, params)
    truth = single.logits(PROMPT + result.token_ids[:-1])
    ids, values = torch.tensor([entry.top for entry in result.logprobs]).unbind(2)
    expected = truth[len(PROMPT) - 1 :].log_softmax(dim=1).gather(1, ids.long())
    decode_error = (values - expected).square().mean(dim=1).sqrt() / truth.std()
    return logit_error(llm.logits(PROMPT), truth[: len(PROMPT)]), float(decode_error.max())


class TestEachShape:
    @pytest.fixture(scope="class", params=SHAPES, ids="hosts %d, tp %d, ep %d".__mod__)
    @classmethod
    def shape(cls, request):
        return dict(zip(("hosts", "tp", "ep"), request.param, strict=True))

    def test_an_adapter_matches_peft(self, spread, shape, tmp_path):
        folder = save("qwen3_moe", model := build("qwen3_moe"), tmp_path / "model")
        adapted = write_adapter(model, tmp_path / "a", target_modules="all-linear")
        ours = spread(folder, lora_modules={"a": tmp_path / "a"}, **shape).logits(PROMPT, lora="a")
        assert logit_error(ours, nearest_reference(adapted, PROMPT, ours)) < 0.005

    @pytest.mark.parametrize("name", MODELS)
    def test_logits_match_a_single_rank(self, spread, folder_of, name, shape):
        if shape["ep"] and name in (
            "dense",
            "jiuge awq",
        ):  # no experts, so all the actors are ranks
            if shape["tp"] + shape["ep"] > 6:
                pytest.skip("it has only six heads")
            shape = shape | {"tp": shape["tp"] + shape["ep"], "ep": 0}
        llm, hosts = spread(folder_of(name), **shape), shape["hosts"]
        found = errors(llm, LLM(folder_of(name)))
        assert max(found) < 0.005
        assert len({member.node for member in llm.members}) == hosts
        assert {m.collectives for m in llm.members} == {"gloo" if hosts > 1 else "shared memory"}

    def test_the_real_smollm(self, spread, smollm, smollm_folder, shape):
        prompt = "Nine heads over three KV heads don't divide by two or by four, and yet"
        llm = spread(smollm_folder, shape["hosts"], tp=shape["tp"] + shape["ep"])
        assert logit_error(llm.logits(prompt), smollm.logits(prompt)) < 0.005

    def test_answers_are_exact(self, spread, folder_of, shape):
        folder, (prompts, params) = folder_of("deepseek"), varied_requests(8)
        llm = spread(folder, **shape)
        pairs = zip(prompts, params, strict=True)
        alone = [llm.reset_cache() or llm.generate(*pair)[0] for pair in pairs]
        assert bits(llm.generate(prompts, params)) == bits(alone)
        cramped = {"kv_cache_tokens": 45, "page_size": 3, "max_num_batched_tokens": 8, "threads": 2}
        llm = spread(folder, **shape, **cramped)
        assert bits(llm.generate(prompts, params)) == bits(alone)
        assert llm.stats().preemptions > 0
        llm = spread(folder, **shape, speculate=str(folder))
        assert bits(llm.generate(prompts, params)) == bits(alone)
        assert llm.stats().accepted_tokens > 0

    def test_hooks_fire_on_every_rank(self, spread, folder_of, shape):
        llm, seen = spread(folder_of("qwen3_moe"), **shape), defaultdict(list)
        point = "model.layers.1.self_attn.q_after_rope"
        with llm.hooks.register(point, lambda _, x: seen[firing_rank.get()].append(x.clone())):
            llm.generate(PROMPT, SamplingParams(max_tokens=2, ignore_eos=True))
        llm.logits(PROMPT)
        assert {rank: list(map(len, seen[rank])) for rank in seen} == {
            r: [45, 1] for r in range(shape["tp"])
        }
        assert sum(tensors[0].shape[1] for tensors in seen.values()) == 6

    def test_experts_move_and_no_bit_changes(self, spread, folder_of, shape):
        folder = folder_of("deepseek awq")
        prompts = [random_tokens(200, seed) for seed in range(9)]
        params = SamplingParams(
            max_tokens=4, seed=1, ignore_eos=True, logprobs=1, prompt_logprobs=0
        )
        still = spread(folder, **shape)
        expected, before = bits(still.generate(prompts, params)), still.expert_load()
        moving = spread(folder, **shape, redundant_experts=3)
        assert bits(moving.generate(prompts, params)) == expected
        after = moving.expert_load()
        assert (before.moves, after.layers[0].tokens) == (0, before.layers[0].tokens)
        assert after.moves > 0
        assert after.layers[0].imbalance < before.layers[0].imbalance

    def test_an_update_reaches_every_rank_and_moved_expert(
        self, spread, folder_of, shape, tmp_path
    ):
        if shape["tp"] != 2 and not os.environ.get("EXHAUSTIVE"):
            pytest.skip("slow: set EXHAUSTIVE=1")
        old, prompts = folder_of("deepseek"), [random_tokens(200, seed) for seed in range(9)]
        new, options = write_fine_tune(old, tmp_path / "new"), shape | {"dtype": "bfloat16"}
        params = SamplingParams(max_tokens=4, seed=1, ignore_eos=True, logprobs=1)
        expected = bits(spread(new, **options).generate(prompts, params))
        llm = spread(old, **options, redundant_experts=3)
        before = bits(llm.generate(prompts, params))
        assert before != expected
        assert (load := llm.expert_load()).moves > 0

        tensors = load_file(new / "model.safetensors")
        last = "model.layers.1.mlp.experts.11.up_proj.weight"  # rank 0 doesn't read it
        with pytest.raises(ShoalError, match=f"{last} has a NaN"):
            llm.update_weights(tensors | {last: tensors[last] * torch.nan})
        assert llm.update_weights(tensors.items()) == 1
        assert llm.expert_load() == load  # the experts are still where they were moved to
        assert bits(llm.generate(prompts, params)) == expected
        llm.update_weights(old)
        results = llm.generate(prompts, params)
        assert (bits(results), results[0].weight_version) == (before, 2)


@pytest.mark.exhaustive
def test_the_real_granite_moe(spread):
    folder, prompt = find_model(GRANITE), "The sea covers most of the Earth, and it is home to"
    with LLM(folder, kv_cache_tokens=64) as single:
        expected = single.logits(prompt)
    llm = spread(folder, 2, tp=2, ep=2)
    assert logit_error(llm.logits(prompt), expected) < 0.005


def test_each_of_four_ranks_holds_a_quarter(spread, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": 2048}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16, "num_experts": 8}
    folder = save("qwen3_moe", build("qwen3_moe", **sizes), tmp_path)
    [whole] = LLM(folder, kv_cache_tokens=1024).members
    llm, widths = spread(folder, 2, tp=4), defaultdict(list)
    with llm.hooks.register("*", lambda name, x: widths[name].append(x.shape[1])):
        llm.logits([5])
    layer = "model.layers.0"
    points = ("self_attn.q_after_rope", "self_attn.k_after_rope", "mlp.activation")
    assert [widths[f"{layer}.{point}"] for point in points] == [[2] * 4, [1] * 4, [128] * 4]
    for member in llm.members:
        assert member.kv_pool_bytes == whole.kv_pool_bytes / 4
        assert member.weight_bytes / whole.weight_bytes == pytest.approx(0.25, abs=0.002)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("sizes", [{}, SIXTEENS], ids=["odd cuts", "cuts within groups"])
def test_every_weight_format(spread, tmp_path, form, sizes):
    folder = save("mixtral", build("mixtral", **sizes | {"num_attention_heads": 6}), tmp_path)
    quantise_checkpoint(folder, form)
    assert max(errors(spread(folder, tp=2), LLM(folder))) < 0.005


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8", "w8a8"])
def test_quantising_at_load_gives_a_single_ranks_weights(spread, tmp_path, kind):
    folder = save("granitemoe", build("granitemoe", **SIXTEENS), tmp_path)
    options = {"quantization": kind, "int8_compute": False}  # which rounds by a rank's own inputs
    assert max(errors(spread(folder, tp=2, **options), LLM(folder, **options))) < 0.005


@pytest.mark.parametrize("kind", ["int4", "w8a8"])
def test_input_scales_on_two_ranks_are_those_of_one(spread, tmp_path, kind):
    model = with_small_columns(build("mistral", hidden_size=192, intermediate_size=256))
    folder = save("mistral", model, tmp_path)
    options = {"quantization": kind, "input_scales": True, "int8_compute": False}
    assert max(errors(spread(folder, tp=2, **options), LLM(folder, **options))) < 0.005


def test_int8_compute_on_two_ranks_is_as_accurate_as_on_one(spread, tmp_path):
    folder = save("mistral", build("mistral", hidden_size=192, intermediate_size=256), tmp_path)
    precise = LLM(folder, quantization="int4", int8_compute=False)
    alone = max(errors(LLM(folder, quantization="int4"), precise))
    assert 0.005 < max(errors(spread(folder, tp=2, quantization="int4"), precise)) < 1.5 * alone


@pytest.mark.parametrize("shape", [{"tp": 2}, {"ep": 1}])
def test_the_reference_kernels(spread, folder_of, shape):
    llm = spread(folder_of("deepseek"), kernels="reference", **shape)
    assert max(errors(llm, LLM(folder_of("deepseek")))) < 0.005


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("gemma3", None), ("phi3", None), ("phi3", "gptq")),
        *(("phi3", "mxfp4"), ("phi3", "nvfp4"), ("nemotron_h", "modelopt nvfp4")),
    ],
)
def test_cache_groups_and_fused_tensors(spread, tmp_path, name, form):
    folder = save(name, build(name, **SIXTEENS), tmp_path)
    if form:
        quantise_checkpoint(folder, form)
    assert max(errors(spread(folder, tp=2), LLM(folder))) < 0.005


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, {"tp": 2}) for name in LATER_FAMILIES),
        *(
            (name, {"ep": 1})
            for name in ("gpt_oss", "gemma4, experts", "nemotron_h, latent experts")
        ),
        *((name, {"tp": 3}) for name in ("qwen3_next", "nemotron_h", "minimax_m2", "gpt_oss")),
    ],
    ids=str,
)
def test_the_later_families(spread, tmp_path, name, shape):
    folder = save(name, build(name), tmp_path)
    assert max(errors(spread(folder, **shape), LLM(folder))) < 0.005


@pytest.mark.parametrize("shape", [{"tp": 3}, {"tp": 2, "ep": 1}], ids=str)
def test_mtp_and_recurrent_state_on_several_workers(spread, tmp_path, shape):
    with_mtp("qwen3_5_moe", tmp_path)
    params = SamplingParams(n=3, seed=1, temperature=20, max_tokens=60, logprobs=1, ignore_eos=True)
    expected = bits(spread(tmp_path, **shape).generate(PROMPT, params))
    llm = spread(tmp_path, speculate="mtp", **shape)
    assert bits(llm.generate(PROMPT, params)) == expected
    assert llm.stats().accepted_tokens


def test_an_encoder_on_several_ranks(spread, tmp_path):
    write_base_model(tmp_path, "bert", num_attention_heads=5)
    inputs = [random_tokens(count) for count in (40, 1, 9)]
    shared, single = (llm.embed(inputs) for llm in (spread(tmp_path, tp=2), LLM(tmp_path)))
    assert logit_error(shared, single) < 0.005


def test_more_ranks_than_experts(spread, tmp_path):
    model = build("mixtral", num_local_experts=1, num_experts_per_tok=1)
    folder = save("mixtral", model, tmp_path)
    assert max(errors(spread(folder, tp=2), LLM(folder))) < 0.005


def test_sums_of_every_size_have_the_same_bits_on_gloo(spread, tmp_path):
    """A long prefill's are added up in two stages, and a short one's in one."""
    folder = save("mistral", build("mistral", hidden_size=600), tmp_path)
    llm, prompt = spread(folder, tp=2, hosts=2), random_tokens(250)
    assert torch.equal(llm.logits(prompt)[:9], llm.logits(prompt[:9]))


def test_hooks_run_in_the_users_process(spread, folder_of):
    folder = folder_of("dense")
    llm, single = spread(folder, 2, tp=2), LLM(folder)
    comparison = compare(llm, PROMPT)
    assert comparison.first_divergence() is None
    assert {"model.layers.1.mlp.up_proj", "lm_head"} < comparison.errors.keys()

    with llm.hooks.register("*.mlp", lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        llm.generate(PROMPT)
    plain = llm.logits(PROMPT)
    for each in (llm, single):
        each.hooks.register("*.0.mlp.activation", lambda _, x: x * -2)
    assert logit_error(llm.logits(PROMPT), single.logits(PROMPT)) < 0.005
    assert logit_error(llm.logits(PROMPT), plain) > 0.05


def test_stop_strings_and_streams(spread, smollm_folder):
    llm = spread(smollm_folder, 2, tp=2)
    params = SamplingParams(max_tokens=9, temperature=0, stop=["5"])
    assert "".join(llm.stream("1, 2, 3,", params)) == " 4, "
    assert (llm.stats().running, llm.stats().served) == (0, 1)
