"""DeepSeek-V3.2, GLM-5 and DeepSeek-V4, beyond what test_families.py checks of every family."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from shoal import LLM, SamplingParams, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.parallel_plan import ParallelPlan
from shoal.engine.step_timer import StepTimer
from shoal.kvstore.cache_spec import CacheSpec
from shoal.models.architecture import Architecture
from tests.cluster.helpers import eventually
from tests.engine.test_kv_transfer import PARAMS, PROMPT, Storage, fetch, start
from tests.engine.test_model_runner import bits, varied_requests
from tests.engine.test_spec_decode import Oracle
from tests.models.packers import fp4_codes
from tests.models.settings import HEAVY, SPARSE
from tests.models.zoo import build, errors, nearest_reference, rename_tensors, save
from tests.published import DEEPSEEK_V3, first_layers, text_config
from tests.tiny import logit_error, random_tokens, write_llama

NAMES = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save(name, build(name), tmp_path_factory.mktemp("model")) for name in NAMES}


def as_published(name):
    """From the name that transformers saves for one of DeepSeek-V4's tensors."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")


def test_v4_at_its_own_ratios_and_window(tmp_path):
    sizes = {"sliding_window": 128, "index_topk": 16, "max_position_embeddings": 1024}
    model = build("deepseek_v4", compress_rates={SPARSE: 4, HEAVY: 128}, **sizes)
    llm, tokens = LLM(save("deepseek_v4", model, tmp_path)), random_tokens(400)
    ours = llm.logits(tokens)
    assert logit_error(ours, nearest_reference(model, tokens, ours)) < 0.005


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_longer_than_the_published_top_k(tmp_path, name):
    sizes = {"index_topk": 2048, "max_position_embeddings": 4096}
    if name == "deepseek_v4":  # whose 512 rows stand for four positions each
        sizes |= {"index_topk": 512, "sliding_window": 128}
        sizes["compress_rates"] = {SPARSE: 4, HEAVY: 128}
    model = build(name, **sizes)
    llm, tokens = LLM(save(name, model, tmp_path)), random_tokens(2400)
    ours = llm.logits(tokens)
    assert logit_error(ours, nearest_reference(model, tokens, ours)) < 0.005


def test_v4_with_the_published_names_keys_and_formats(tmp_path, caplog):
    """FP8 with scales that are powers of two, and FP4 experts. transformers decodes them itself."""
    sizes = {"hidden_size": 64, "head_dim": 32, "index_head_dim": 32, "q_lora_rank": 32}
    sizes |= {"o_lora_rank": 32, "intermediate_size": 32, "compress_rates": {SPARSE: 4, HEAVY: 128}}
    model = build("deepseek_v4", **sizes)
    rename_tensors(save("deepseek_v4", model, tmp_path), as_published)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    for name, matrix in list(tensors.items()):
        if ".experts." in name:
            codes, scales, _ = fp4_codes(matrix, 32)
            codes = codes.view(torch.int8)
        elif re.search(r"(attn\.w\w+|wq_b|shared_experts\.w\d)\.weight", name):
            scales = torch.randint(118, 121, [size // 32 for size in matrix.shape]).byte()
            units = torch.kron(2.0 ** (scales - 127.0), torch.ones(32, 32))
            codes = (matrix / units).to(torch.float8_e4m3fn)
        else:
            continue
        tensors |= {
            name: codes,
            name.replace(".weight", ".scale"): scales.view(torch.float8_e8m0fnu),
        }
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    for key in ("layer_types", "compress_rates", "mlp_layer_types", "partial_rotary_factor"):
        del config[key]
    del config["rope_parameters"]
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "expert_dtype": "fp4"}
    config["rope_scaling"] = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 32}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    reference = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True), **options
    )
    assert max(errors(tmp_path, reference, "cpu")) < 0.005
    assert "unknown keys" not in caplog.text
    random = LLM(tmp_path, load_format="dummy")
    assert random.logits(PROMPT).isfinite().all()
    assert random._engine.spec.weight_bytes == LLM(tmp_path)._engine.spec.weight_bytes


@pytest.mark.parametrize(
    ("keys", "shared"),
    [
        ({}, set()),
        ({"index_topk_freq": 2}, {2}),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 1}, {1, 2, 3}),
        ({"index_topk_freq": 2, "index_topk_pattern": "FSSF"}, {1, 2}),
    ],
)
def test_glms_older_ways_to_name_its_shared_layers(tmp_path, keys, shared):
    config = first_layers(text_config("GLM-5.2-FP8"), 4)
    config = {k: v for k, v in config.items() if not re.match("indexer_t|index_(topk_|skip)", k)}
    (tmp_path / "config.json").write_text(json.dumps(config | keys))
    assert Architecture.read(tmp_path).config.indexer.shared_layers == shared


@pytest.mark.parametrize("name", NAMES)
def test_pages_that_were_evicted_are_fetched_back_to_the_same_bits(folders, name):
    llm, connector, hashes = start(folders[name], storage := Storage(), kv_cache_tokens=200)
    expected = bits(llm.generate(PROMPT, PARAMS))
    keys = connector.plan_fetch(0, hashes[:9]).keys
    for seed in range(1, 30):
        llm.generate(random_tokens(100, seed), PARAMS)
    assert connector.export(keys) == 0
    eventually(lambda: storage.keys() >= set(keys))
    fetch(connector, keys)
    [result] = llm.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (expected, 90)


@pytest.mark.parametrize("name", NAMES)
def test_another_replicas_pages_give_the_same_bits(folders, name):
    storage = Storage()
    (source, sending, hashes), (target, receiving, _) = (
        start(folders[name], storage, kv_cache_tokens=200) for _ in range(2)
    )
    expected, keys = bits(source.generate(PROMPT, PARAMS)), receiving.plan_fetch(0, hashes[:9]).keys
    assert sending.export(keys) == len(keys)
    eventually(lambda: storage.keys() >= set(keys))
    fetch(receiving, keys)
    [result] = target.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (expected, 90)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("name", NAMES)
def test_drafts_change_no_bit(folders, tmp_path, name):
    prompts = [random_tokens(5 + 9 * seed, seed) for seed in range(4)]
    settings = {"max_tokens": 40, "temperature": 20, "logprobs": 1}
    params = [SamplingParams(seed=seed, **settings) for seed in range(4)]
    expected = LLM(folders[name]).generate(prompts, params)
    with_oracle = LLM(folders[name], speculate="ngram", page_size=4)
    with_oracle._engine._spec_decoder._proposer = Oracle([r.token_ids for r in expected], 0)
    for llm in (with_oracle, LLM(folders[name], speculate=str(write_llama(tmp_path)))):
        assert bits(llm.generate(prompts, params)) == bits(expected)
        assert 10 < llm.stats().accepted_tokens < llm.stats().guessed_tokens


def test_v4_in_padded_graphs(padded_cpp, folders):
    folder, (prompts, params) = folders["deepseek_v4"], varied_requests(12)
    llm = padded_cpp(folder, page_size=4, max_num_seqs=8, max_num_batched_tokens=16)
    assert bits(llm.generate(prompts, params)) == bits(
        LLM(folder, device="cpu").generate(prompts, params)
    )


def test_v4_keeps_a_window_cached_only_where_a_prefix_can_be_reused(folders):
    llm = LLM(folders["deepseek_v4"], page_size=4, max_num_batched_tokens=30)
    llm.generate(random_tokens(120), SamplingParams(max_tokens=100, ignore_eos=True))
    cache, windows = llm._engine._scheduler._cache, len(llm._engine.spec.cache_groups) - 1
    in_windows = [key for key in cache.pool.hashes() if len(key) == 33]
    assert 0 < len(in_windows) <= 3 * 3 * windows  # at two snapshots and the end, of 55 pages


def test_a_token_of_v4_takes_a_fifth_of_what_one_row_in_each_layer_would(tmp_path):
    config = text_config("DeepSeek-V4-Flash-0731") | {"n_routed_experts": 6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = EngineSpec.resolve(EngineConfig(model=str(tmp_path), load_format="dummy", device="cpu"))
    page_bytes = 16 * spec.token_bytes
    each = (spec.pages_to_run(1 << 20) - spec.pages_to_run(1 << 19)) * page_bytes / (1 << 19)
    assert each == 2 * (21 * (512 + 128) / 4 + 20 * 512 / 16) < 2 * 43 * 512 / 5
    assert [type(kind) is CacheSpec for kind in spec.cache_groups] == [True] + [False] * 7


def test_glms_shared_layers_cache_no_index_key(folders):
    assert LLM(folders["glm_moe_dsa"])._engine.pool.page_bytes == 16 * 2 * (4 * 32 + 2 * 10)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "fp8"}, "compressed cache is in fp16"),
        ({"page_size": 8}, "page_size must be a multiple of 16"),
        ({"speculate": "mtp"}, "no MTP layer that Shoal runs"),
        ({"tp": 16}, "only 8 groups of heads"),
        ({"max_loras": 1}, "LoRA adapters can't be used"),
    ],
)
def test_what_v4_refuses(tmp_path, options, cause):
    (tmp_path / "config.json").write_text(json.dumps(text_config("DeepSeek-V4-Flash-0731")))
    with pytest.raises(ShoalError, match=cause):
        ParallelPlan.from_config(EngineConfig(model=str(tmp_path), **options)).footprints()


def test_a_table_that_names_no_expert_is_refused(tmp_path):
    model = build("deepseek_v4")
    model.model.layers[0].mlp.gate.tid2eid[5, 1] = 7
    with pytest.raises(ShoalError, match="tid2eid has an id that isn't from 0 to 6"):
        LLM(save("deepseek_v4", model, tmp_path))


@pytest.mark.parametrize("name", NAMES)
def test_a_trainers_state_dict_is_taken(folders, tmp_path, name):
    model, llm = build(name), LLM(folders[name])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    llm.update_weights(model.state_dict().items())
    assert torch.equal(llm.logits(PROMPT), LLM(save(name, model, tmp_path)).logits(PROMPT))


def test_a_long_context_is_expected_to_cost_only_its_indexer(tmp_path):
    def allowance(config):
        """For one token, after 100,000."""
        (tmp_path / "config.json").write_text(json.dumps(first_layers(config, 4)))
        options = {"model": str(tmp_path), "load_format": "dummy", "device": "cpu"}
        timer = StepTimer(EngineSpec.resolve(EngineConfig(**options)))
        timer.begin(SimpleNamespace(token_ids=[0], starts=[100_000], counts=[1]))
        return timer.allowance

    assert allowance(text_config("DeepSeek-V3.2")) < allowance(DEEPSEEK_V3) / 5
