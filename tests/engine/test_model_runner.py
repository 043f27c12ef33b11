"""Padding, graphs, overlap, memory and loading, on an imitation of an accelerator."""

from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal import LLM, SamplingParams, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Request
from shoal.engine.worker.model_runner import ModelRunner, graph_sizes
from shoal.engine.worker.page_transfer import TRANSIT_BYTES
from tests.gpu.plugins import needs_triton
from tests.tiny import logit_error, random_tokens, write_llama

SMALL = {"max_num_seqs": 6, "max_num_batched_tokens": 12}


def varied_requests(count, longest=20):
    prompts = [random_tokens(1 + 7 * i % longest, seed=i % 5) for i in range(count)]
    settings = [
        {"temperature": 0, "frequency_penalty": 1.5, "repetition_penalty": 1.2},
        {"top_k": 9, "logprobs": 3, "prompt_logprobs": 1},
        {"top_p": 0.8, "logit_bias": {5: 4}, "presence_penalty": -1, "logprobs": 0},
        {"stop_token_ids": list(range(40))},
    ]
    params = [
        SamplingParams(seed=i, max_tokens=5 * i % longest, **settings[i % 4]) for i in range(count)
    ]
    return prompts, params


def bits(results):
    return [(r.token_ids, r.finish_reason, r.logprobs, r.prompt_logprobs) for r in results]


@pytest.mark.parametrize("most", [1, 2, 3, 17, 64, 250, 256, 4096])
def test_graph_sizes_are_few_and_waste_little(most):
    sizes = graph_sizes(most)
    assert (sizes[0], sizes[-1]) == (1, most)
    assert len(sizes) < 40
    assert all(0 < larger - size <= max(min(size, 8), size / 4) for size, larger in pairwise(sizes))


@pytest.mark.parametrize(
    "options",
    [{}, SMALL, {"kv_cache_tokens": 44, "page_size": 4}, {"kv_cache_tokens": 40, "page_size": 1}],
)
def test_padding_and_overlap_change_no_bit(tiny, padded_cpp, tiny_folder, options):
    llm, requests = padded_cpp(tiny_folder, **options), varied_requests(40)
    assert bits(llm.generate(*requests)) == bits(tiny.generate(*requests))
    assert (llm.stats().served, llm.stats().kv_pages_used) == (40, 0)
    assert (llm.stats().preemptions > 0) == ("kv_cache_tokens" in options)


@needs_triton
def test_replayed_graphs_equal_eager_steps(imitation, tmp_path):
    folder, requests = write_llama(tmp_path, num_hidden_layers=1), varied_requests(5, longest=6)
    options = {"exact": True, "max_num_seqs": 4, "max_num_batched_tokens": 8}
    replayed = LLM(folder, **options).generate(*requests)
    assert ("replay", "main") in imitation.log
    imitation.reset()
    assert bits(LLM(folder, enforce_eager=True, **options).generate(*requests)) == bits(replayed)
    assert ("replay", "main") not in imitation.log


@pytest.mark.parametrize(
    ("eager", "expected"),
    [(False, "record record wait record wait wait"), (True, "record wait " * 3)],
)
def test_the_next_step_is_queued_before_the_wait(
    imitation, padded_cpp, tiny_folder, eager, expected
):
    llm = padded_cpp(tiny_folder, enforce_eager=eager, **SMALL)
    imitation.log.clear()
    llm.generate([5, 6], SamplingParams(max_tokens=3, ignore_eos=True))
    assert [event for event, _ in imitation.log] == expected.split()


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_mixed_and_speculative_steps_are_replayed_too(
    tiny, padded_cpp, tiny_folder, monkeypatch, speculate
):
    llm = padded_cpp(tiny_folder, max_num_seqs=6, max_num_batched_tokens=32, speculate=speculate)
    monkeypatch.delattr(ModelRunner, "_run_once")
    monkeypatch.delattr(ModelRunner, "_forward")  # so nothing is recorded late either
    prompts = [[5, 6, 7] * repeats for repeats in range(1, 12)]
    params = [SamplingParams(max_tokens=3 + i, temperature=0, logprobs=0) for i in range(11)]
    results = llm.generate(prompts, params)
    monkeypatch.undo()
    assert bits(results) == bits(tiny.generate(prompts, params))
    assert bool(llm.stats().guessed_tokens) == bool(speculate)


def test_a_request_that_ends_with_a_step_in_flight_harms_no_other(tiny, padded_cpp, tiny_folder):
    engine = padded_cpp(tiny_folder, **SMALL)._engine
    prompt = random_tokens(9)
    engine.add(Request("reused", random_tokens(9, seed=1), 50))
    for _ in range(3):
        engine.step()
    engine.abort("reused")
    engine.add(Request("reused", prompt, 8))
    tokens = [token for _ in range(9) for update in engine.step() for token in update.token_ids]
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    assert (tokens, engine.has_work) == (tiny.generate(prompt, params)[0].token_ids, False)


def test_a_failed_sample_feeds_the_next_step_a_valid_token(tiny, padded_cpp, tiny_copy):
    tensors = {k: v.clone() for k, v in load_file(tiny_copy / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][1] = torch.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    engine, prompt = padded_cpp(tiny_copy, **SMALL)._engine, random_tokens(5)
    engine.add(Request("bad", [1], 9))
    engine.add(Request("good", prompt, 4))
    updates = [update for _ in range(5) for update in engine.step()]
    [failure] = [update for update in updates if update.request_id == "bad"]
    assert "not finite" in failure.error
    expected = tiny.generate(prompt, SamplingParams(max_tokens=4, temperature=0))[0].token_ids
    assert [token for update in updates for token in update.token_ids] == expected


def test_an_interrupt_drops_both_steps(tiny, padded_cpp, tiny_folder, monkeypatch):
    llm, requests, run = padded_cpp(tiny_folder, **SMALL), varied_requests(8), ModelRunner.run
    calls = iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(*requests)
    assert bits(llm.generate(*requests)) == bits(tiny.generate(*requests))


@needs_triton
def test_the_pool_takes_what_is_measured_to_be_left(imitation, tmp_path, monkeypatch):
    folder = write_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=1 << 22, head_dim=2)
    monkeypatch.setattr(imitation, "graph_bytes", 200 << 20)  # more than any estimate allows for
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "page_size": 1024}
    monkeypatch.setattr(imitation, "total_bytes", 1000 << 20)
    llm = LLM(folder, gpu_memory_utilization=0.5, **options)
    free, total = imitation.mem_get_info()
    assert llm.stats().kv_pages_total > 1000
    assert 0.499 < 1 - free / total < 0.501


def test_pages_in_transit_have_room(imitation, tmp_path):
    folder = write_llama(tmp_path, num_hidden_layers=1, max_position_embeddings=1 << 22, head_dim=2)
    sizes = {"page_size": 1024, "max_num_seqs": 16, "max_num_batched_tokens": 16}
    config = EngineConfig(model=str(folder), kernels="reference", **sizes)
    without, beside = (
        Engine(EngineSpec.resolve(config), transfers_pages=flag).pool for flag in (False, True)
    )
    assert without.bytes - beside.bytes == pytest.approx(TRANSIT_BYTES, abs=without.page_bytes)


@pytest.mark.parametrize("is_freed", [True, False])
def test_a_start_waits_for_its_predecessors_memory(
    imitation, tiny_folder, monkeypatch, caplog, is_freed
):
    readings, total = iter([0.4, 0.6] if is_freed else []), 1 << 30
    last = 1 if is_freed else 0.4
    monkeypatch.setattr(imitation, "mem_get_info", lambda: (next(readings, last) * total, total))
    monkeypatch.setattr("shoal.engine.kv_cache_size._RELEASE_SECONDS", 30 if is_freed else 0.3)
    engine = LLM(tiny_folder, kernels="reference", **SMALL)._engine
    assert (engine._worker.memory_budget().limit_bytes == int(0.9 * total)) == is_freed
    assert ("Other processes leave only 0.4" in caplog.text) != is_freed


def test_a_model_too_big_for_the_device(imitation, smollm_folder):
    with pytest.raises(ShoalError, match=r"0\.3 GiB for weights.* gpu_memory_utilization 0\.3"):
        LLM(smollm_folder, gpu_memory_utilization=0.3, kernels="reference")


def test_weights_stream_in_on_their_own_stream(tiny, imitation, tmp_path):
    folder = write_llama(tmp_path, shard_size="30KB")
    llm = LLM(folder, kernels="reference", **SMALL)
    loading = [event for event, stream in imitation.log if stream == "side"]
    assert loading[:6] == ["wait for main", "record", "record", "record", "wait", "record"]
    assert (loading.count("record"), loading[-1]) == (21, "synchronise stream")
    assert logit_error(llm.logits([5, 6, 7]), tiny.logits([5, 6, 7])) < 0.001


def test_reference_kernels_keep_sixteen_bits_on_an_accelerator(tiny, imitation, tiny_folder):
    llm, prompt = LLM(tiny_folder, kernels="reference", dtype="fp16", **SMALL), random_tokens(30)
    assert llm._engine._model.head.data.dtype == torch.float16
    assert logit_error(llm.logits(prompt), tiny.logits(prompt)) < 0.005


@pytest.mark.parametrize(
    ("kv_cache", "expected"), [("paged", [(0, 12), (12, 20), (20, 25)]), ("static", [])]
)
def test_kv_pages_are_populated_just_ahead_of_use(tiny_folder, monkeypatch, kv_cache, expected):
    spans, options = [], {"kv_cache": kv_cache, "page_size": 4, "kv_cache_tokens": 96}
    monkeypatch.setattr(
        "shoal.kernels.cpu.kernels.CpuKernels.populator",
        lambda *_: lambda *span: spans.append(span),
    )
    with LLM(tiny_folder, kernels="cpu", **options) as llm:
        spans.clear()  # of the weights
        for first in (1, 2):  # 5 pages of prompt and 17 more; then the pool of 24 and a spare fills
            llm.generate([first] * 20, SamplingParams(max_tokens=69, ignore_eos=True))
    assert spans == expected
