"""Speculative steps on an imitation of an accelerator: all are replayed, and each waits once."""

import json
from types import SimpleNamespace

import pytest
import torch

from shoal import LLM, SamplingParams
from shoal.config import EngineConfig
from shoal.distributed import Collectives
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_cache_size import PoolSize
from shoal.engine.step_plan import StepPlan
from shoal.engine.worker.model_runner import ModelRunner
from shoal.models.decoder import ExpertShard
from tests.engine.test_model_runner import bits
from tests.engine.test_spec_decode import write_with_nan
from tests.gpu.plugins import needs_triton
from tests.models.zoo import build, save, with_mtp
from tests.tiny import random_tokens, write_llama

pytestmark = pytest.mark.usefixtures("free_drafts")

SIZES = {"max_num_seqs": 6, "max_num_batched_tokens": 32, "page_size": 4}
# Random drafts often agree at a high temperature, and a text of two tokens repeats itself.
SETTINGS = [
    {"temperature": 20, "logprobs": 1},
    {"temperature": 20, "logit_bias": {5: 100, 7: 100}, "top_k": 2, "logprobs": 0},
    {"temperature": 20, "frequency_penalty": 1, "logit_bias": {5: 100, 7: 100}, "logprobs": 2},
    {"temperature": 20, "min_tokens": 9, "stop_token_ids": list(range(30))},
]


def requests(count, settings=SETTINGS):
    params = [
        SamplingParams(seed=n, max_tokens=25 + 3 * n, **settings[n % len(settings)])
        for n in range(count)
    ]
    return [random_tokens(1 + 5 * n, seed=n) for n in range(count)], params


@pytest.fixture(autouse=True)
def ample_memory(imitation, monkeypatch):
    """The imitation is slow to count its memory."""
    monkeypatch.setattr(imitation, "mem_get_info", lambda: (1 << 30, 1 << 30))


@pytest.fixture
def only_replays(monkeypatch):
    """From when it is called, no pass can run eagerly or be recorded."""
    return lambda: monkeypatch.delattr(ModelRunner, "_forward")


@pytest.mark.parametrize(
    ("family", "proposer"),
    [
        ("qwen3_5", "mtp"),
        ("deepseek_v3", "mtp"),
        ("qwen4_moe", "ngram"),
        ("nemotron_h", "model"),
        ("qwen3_moe", "model"),
    ],
)
def test_every_step_is_replayed_and_changes_no_bit(
    imitation, padded_cpp, only_replays, tmp_path, family, proposer
):
    with_mtp(family, tmp_path) if proposer == "mtp" else save(family, build(family), tmp_path)
    speculate = str(write_llama(tmp_path / "draft")) if proposer == "model" else proposer
    expected = bits(LLM(tmp_path, device="cpu").generate(*requests(9)))
    unpadded = LLM(tmp_path, device="cpu", speculate=speculate, **SIZES)  # and with no placeholders
    assert bits(unpadded.generate(*requests(9))) == expected
    counts = (unpadded.stats().accepted_tokens, unpadded.stats().guessed_tokens)

    llm = padded_cpp(tmp_path, speculate=speculate, **SIZES)
    only_replays()
    assert bits(llm.generate(*requests(9))) == expected
    before = llm.stats()
    assert 10 < before.accepted_tokens < before.guessed_tokens
    assert counts == (before.accepted_tokens, before.guessed_tokens)

    imitation.log.clear()
    llm.generate(*requests(2, SETTINGS[:2]))
    assert llm.stats().accepted_tokens > before.accepted_tokens + 5
    assert imitation.log.count(("wait", "main")) == llm.stats().steps - before.steps


@pytest.mark.usefixtures("padded_cpp")
def test_a_hybrids_expert_actor_captures_nothing_late(only_replays, monkeypatch, tmp_path):
    """A capture runs its collectives once more than the ranks' replay does, which would hang."""
    folder = save("qwen3_5_moe", build("qwen3_5_moe"), tmp_path)
    config = EngineConfig(model=str(folder), kernels="cpu", speculate="ngram", ep=1, **SIZES)
    spec = EngineSpec.resolve(config, index=1)
    monkeypatch.setattr(ExpertShard, "_serve", lambda self, layers, context: context.token_ids)
    model = spec.load_model(Collectives(spec.parallel), 64, lambda _: None)
    runner = ModelRunner(model, spec, PoolSize(pages=99, page_bytes=0, max_model_len=64))
    only_replays()
    assert runner.run(StepPlan([0], [9], [3], [5, 6, 7], tentative=[0]), None).tolist() == [5, 6, 7]


def test_a_step_that_fits_no_graph_gets_no_drafts(padded_cpp, only_replays, tiny_folder):
    llm = padded_cpp(tiny_folder, speculate=str(tiny_folder), max_num_batched_tokens=12)
    only_replays()  # the largest graph has 8 tokens
    llm.generate([5], SamplingParams(max_tokens=17, ignore_eos=True, seed=0))
    assert (llm.stats().steps, llm.stats().accepted_tokens) == (3, 14)


def test_a_draft_model_is_preempted_between_two_of_its_passes(tiny, padded_cpp, tiny_folder):
    llm = padded_cpp(tiny_folder, speculate=str(tiny_folder), kv_cache_tokens=64, **SIZES)
    assert bits(llm.generate(*requests(5))) == bits(tiny.generate(*requests(5)))
    assert llm._engine._spec_decoder._proposer._engine.stats().preemptions > 0


def test_a_draft_model_that_runs_out_of_memory_fails_no_request(tiny, padded_cpp, tiny_folder):
    llm = padded_cpp(tiny_folder, speculate=str(tiny_folder), **SIZES)
    model, calls = llm._engine._spec_decoder._proposer._engine._model, iter(range(1000))

    def logits(hidden, real=model.logits):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return real(hidden)

    model.logits = logits
    assert bits(llm.generate(*requests(2))) == bits(tiny.generate(*requests(2)))
    assert llm.stats().accepted_tokens > 10


def test_a_draft_that_gives_nan_is_dropped_without_counting_a_penalty_twice(
    padded_cpp, only_replays, tiny_copy
):
    write_with_nan(save("qwen3_next", build("qwen3_next"), tiny_copy))
    rule = {"logit_bias": {0: -100}, "frequency_penalty": 2, "logprobs": 1, "ignore_eos": True}
    prompts, own = [[5, 6], [7]], [SamplingParams(max_tokens=40, seed=n, **rule) for n in (1, 2)]
    expected = bits(LLM(tiny_copy, device="cpu").generate(prompts, own))
    llm = padded_cpp(tiny_copy, speculate="ngram", **SIZES)
    llm._engine._spec_decoder._proposer = SimpleNamespace(
        propose=lambda room, budget: {each: [0] * min(room[each], 3) for each in list(room)[:1]}
    )
    only_replays()
    assert bits(llm.generate(prompts, own)) == expected


@needs_triton
def test_a_hybrids_graphs_with_an_mtp_layer_equal_eager_steps(imitation, only_replays, tmp_path):
    """These graphs, unlike the C++ kernels' recordings, repeat torch's operations as CUDA's do."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 16)
    sizes |= {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {f"linear_num_{part}_heads": 1 for part in ("key", "value")}
    sizes |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_text"} | sizes))
    options = {"load_format": "dummy", "exact": True, "max_model_len": 16}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 8}
    own = SamplingParams(max_tokens=7, temperature=4, seed=1, logprobs=0)
    expected = bits(LLM(tmp_path, enforce_eager=True, **options).generate([5, 6], own))
    llm = LLM(tmp_path, speculate="mtp", **options)
    only_replays()
    assert bits(llm.generate([5, 6], own)) == expected
    assert 0 < llm.stats().accepted_tokens < llm.stats().guessed_tokens
