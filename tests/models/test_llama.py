"""The Llama family against transformers, on small random checkpoints."""

import json

import pytest
import torch

from shoal import LLM, SamplingParams
from tests.tiny import logit_error, random_tokens, reference_logits, write_llama

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "gqa": {},
    "mha, tied, bf16": {
        "num_key_value_heads": 6,
        "tie_word_embeddings": True,
        "dtype": torch.bfloat16,
    },
    "mqa, fp16, sharded": {"num_key_value_heads": 1, "dtype": torch.float16, "shard_size": "30KB"},
    "biases, wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 22},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 3.0}},
}


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_prefill_and_decode_match_transformers(tmp_path, variant, kernels):
    folder, prompt = write_llama(tmp_path, **VARIANTS[variant]), random_tokens(90)
    params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, logprobs=0)
    with LLM(folder, kernels=kernels, max_num_batched_tokens=37) as llm:
        [result] = llm.generate(prompt, params)
        logits = llm.logits(prompt + result.token_ids)
    expected = reference_logits(folder, prompt + result.token_ids)
    assert logits.dtype == torch.float32
    assert logit_error(logits, expected) < 0.005
    decoded = expected.log_softmax(dim=1)[range(89, 109), result.token_ids]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(decoded, abs=0.01)


def test_older_spelling_of_rope_settings(tmp_path):
    folder, prompt = write_llama(tmp_path, rope_parameters=LLAMA3_ROPE), random_tokens(90)
    expected = LLM(folder).logits(prompt)
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "head_dim": None}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(LLM(folder).logits(prompt), expected)


def test_dtype_rounds_the_weights(tiny, tiny_folder):
    prompt = random_tokens(30)
    halved = LLM(tiny_folder, dtype="bf16").logits(prompt)
    assert 0 < logit_error(halved, tiny.logits(prompt)) < 0.05
