"""Whole models on the Triton kernels, in the interpreter."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

from shoal import LLM, SamplingParams
from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import check_kernels
from tests.kernels.conftest import interpreted
from tests.tiny import logit_error, random_tokens, reference_logits, write_llama

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
softmax = importlib.import_module("shoal.kernels.triton.softmax")


@pytest.mark.parametrize(
    ("exact", "traits"),
    [
        (False, {}),
        (False, {"dtype": torch.float16, "num_key_value_heads": 1, "mlp_bias": True}),
        (True, {"dtype": torch.bfloat16, "attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_prefill_and_decode_match_transformers(tmp_path, exact, traits):
    folder, prompt = write_llama(tmp_path, **traits), random_tokens(62)
    with LLM(folder, kernels="triton", device="cpu", exact=exact, max_num_batched_tokens=37) as llm:
        params = SamplingParams(max_tokens=5, seed=1, ignore_eos=True, logprobs=0)
        [result] = llm.generate(prompt, params)
        logits = llm.logits(prompt + result.token_ids)
    expected = reference_logits(folder, prompt + result.token_ids)
    assert logits.dtype == torch.float32
    assert logit_error(logits, expected) < 0.005
    decoded = expected.log_softmax(dim=1)[range(61, 66), result.token_ids]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(decoded, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_kernel_in_sixteen_bits_and_past_two_billion_elements(dtype):
    sizes = Sizes(rows=3, context=40, has_far_pages=True)  # the pool is mapped, not touched
    findings = list(check_kernels(interpreted(dtype), dtype, sizes))
    assert len(findings) >= 47
    assert [finding for finding in findings if finding.verdict != "ok"] == []


def test_a_position_is_in_the_split_that_starts_at_or_before_it():
    @triton.jit
    def find(positions, out):
        index = tl.arange(0, 512)
        tl.store(out + index, softmax.split_of(tl.load(positions + index)))

    starts = [128 * split * (split + 1) for split in range(1, 257)]
    positions = torch.tensor([start - before for start in starts for before in (1, 0)])
    found, expected = torch.empty(512, dtype=torch.int32), [(n + 1) // 2 for n in range(512)]
    find[(1,)](positions.int(), found)
    assert found.tolist() == expected


def test_without_the_interpreter_a_cpu_is_refused(tiny_folder):
    command = [sys.executable, "-m", "shoal", "generate", tiny_folder, "x", "--kernels", "triton"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.stderr.endswith("needs its interpreter: start Python with TRITON_INTERPRET=1\n")
