"""GGUF models on several ranks, whose shares cut through groups and super-blocks."""

import pytest

from tests.models.gguf_files import write_gguf
from tests.models.test_gguf import K_MIX, NARROW_MIX, WIDE, build
from tests.tiny import logit_error, random_tokens, reference_logits

CASES = {
    "llama": (WIDE | {"intermediate_size": 768}, K_MIX),
    "qwen2": ({}, NARROW_MIX),  # its 96 inputs are cut at 48
    "qwen3_5_moe": ({}, NARROW_MIX),
}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_the_dequantised_weights(spread, tmp_path, name):
    sizes, types = CASES[name]
    model, tokens = build(name, **sizes), random_tokens(30)
    llm = spread(write_gguf(model, tmp_path / "model.gguf", types), tp=2)
    assert logit_error(llm.logits(tokens), reference_logits(model, tokens)) < 0.005
