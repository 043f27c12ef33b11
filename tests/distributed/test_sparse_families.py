"""DeepSeek-V3.2, GLM-5 and DeepSeek-V4 on real Ray actors, against transformers."""

import pytest

from shoal import SamplingParams
from tests.models.zoo import build, nearest_reference, save
from tests.tiny import logit_error, random_tokens


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
@pytest.mark.parametrize("shape", [{"tp": 2}, {"ep": 1}], ids=str)
def test_prefill_matches_transformers_and_decode_has_its_bits(spread, tmp_path, name, shape):
    llm, prompt = spread(save(name, model := build(name), tmp_path), **shape), random_tokens(40)
    params = SamplingParams(max_tokens=10, seed=1, ignore_eos=True, logprobs=2)
    [result] = llm.generate(prompt, params)
    ours = llm.logits(tokens := prompt + result.token_ids)
    assert logit_error(ours, nearest_reference(model, tokens, ours)) < 0.005
    [again] = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=2))
    assert again.prompt_logprobs[-10:] == result.logprobs
