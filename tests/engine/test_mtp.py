"""Speculative decoding with a checkpoint's own prediction layer."""

import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError
from tests.engine.test_model_runner import bits, varied_requests
from tests.models.zoo import MTP_FAMILIES, build, save, with_mtp
from tests.tiny import logit_error, random_tokens

pytestmark = pytest.mark.usefixtures("free_drafts")


@pytest.mark.parametrize("name", MTP_FAMILIES)
def test_the_drafts_logits_match_transformers_layers(tmp_path, name):
    """After a prompt in several chunks, and five steps that draft nothing."""
    draft_logits, prompt, seen = with_mtp(name, tmp_path), random_tokens(21), []
    llm = LLM(tmp_path, speculate="mtp", max_num_batched_tokens=8)
    assert llm.hooks.names == LLM(tmp_path).hooks.names
    proposer = llm._engine._spec_decoder._proposer
    execute, propose = proposer._execute, proposer.propose
    proposer.propose = lambda limits, budget: propose(
        {each: most for each, most in limits.items() if len(each.tokens) > 26}, budget
    )

    def watch(plan, sampled):
        [logits] = execute(plan, sampled)
        seen.append((plan.starts[0], plan.token_ids[0], logits.clone()))
        return iter([logits])

    proposer._execute = watch
    [result] = llm.generate(prompt, SamplingParams(max_tokens=12, seed=1, ignore_eos=True))
    (start, _, first), (_, drafted, second), *_ = seen
    assert start == 25
    expected = draft_logits(prompt + result.token_ids[:6], drafted)
    assert logit_error(torch.cat([first, second]), expected) < 0.005


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
@pytest.mark.parametrize("options", [{}, {"page_size": 4, "max_num_batched_tokens": 13}])
def test_the_answers_are_the_same_without_it(tmp_path, name, options):
    """At a high temperature, even random drafts agree, since they use the answer's own draws."""
    with_mtp(name, tmp_path)
    prompts, params = varied_requests(12, longest=40)
    params[::2] = [
        SamplingParams(seed=n, temperature=20, max_tokens=40, logprobs=1) for n in range(6)
    ]
    llm, expected = (
        LLM(tmp_path, speculate="mtp", **options),
        bits(LLM(tmp_path).generate(prompts, params)),
    )
    assert bits(llm.generate(prompts, params)) == expected
    assert bits(llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)) == expected
    assert 20 < llm.stats().accepted_tokens < llm.stats().guessed_tokens


def test_a_model_without_the_layer_is_refused(tiny_folder, tmp_path):
    with pytest.raises(ShoalError, match="this llama model has no MTP layer"):
        LLM(tiny_folder, speculate="mtp")
    with pytest.raises(ShoalError, match=r"lacks mtp\."):
        LLM(save("qwen3_5", build("qwen3_5"), tmp_path), speculate="mtp")
