"""Draft tokens, right or wrong, change no bit of any answer."""

import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from shoal import LLM, SamplingParams, ShoalError
from shoal.engine.messages import Request
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.ngram import NgramProposer
from shoal.engine.spec_decode.proposer import DraftBudget
from shoal.engine.spec_decode.spec_decoder import StepCosts
from tests.models.zoo import build, save, state_tokens
from tests.tiny import random_tokens, write_llama

FREE = DraftBudget(tokens=32, token_seconds=0, rate=1)


class Oracle:
    """Knows each answer, and errs now and then."""

    def __init__(self, answers, seed):
        self._answers, self._draw = answers, random.Random(seed)

    def propose(self, room, budget):
        drafts, left = {}, budget.tokens
        for sequence, most in room.items():
            request = sequence.request
            rest = self._answers[request.sampling.seed][
                len(sequence.tokens) - len(request.prompt) :
            ]
            rest = rest[: self._draw.randint(0, min(most, left))]
            drafts[sequence] = [token if self._draw.random() < 0.8 else 3 for token in rest]
            left -= len(rest)
        return drafts


def bits(results):
    return [(r.token_ids, r.logprobs, r.prompt_logprobs, r.finish_reason) for r in results]


params = st.builds(
    SamplingParams,
    max_tokens=st.integers(1, 30),
    temperature=st.sampled_from([0, 0.7, 1.5]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    logprobs=st.sampled_from([None, 2]),
    prompt_logprobs=st.sampled_from([None, None, 1]),
    stop_token_ids=st.sampled_from([[], list(range(20, 30))]),
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv_cache_tokens": 60, "page_size": 3, "max_num_batched_tokens": 9},
        {"kv_cache": "static", "max_model_len": 60},
    ],
    ids=["roomy", "cramped", "static"],
)
@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen4_moe", "nemotron_h"])
def test_any_drafts_in_any_batch(tiny_folder, tmp_path, family, options):
    folder = tiny_folder if family == "llama" else save(family, build(family), tmp_path)
    if "kv_cache_tokens" in options:
        options = options | {"kv_cache_tokens": 60 + state_tokens(folder, 3)}
    llm, plain = LLM(folder, speculate="ngram", **options), LLM(folder)

    @settings(max_examples=25)
    @given(st.lists(params, min_size=1, max_size=6), st.integers(0, 9))
    def check(batch, seed):
        batch = [each.model_copy(update={"seed": index}) for index, each in enumerate(batch)]
        prompts = [random_tokens(2 + 3 * index, seed) for index in range(len(batch))]
        expected = plain.generate(prompts, batch)
        llm._engine._spec_decoder._proposer = Oracle([each.token_ids for each in expected], seed)
        assert bits(llm.generate(prompts, batch)) == bits(expected)
        assert llm.stats().kv_pages_used == 0

    check()
    assert 50 < llm.stats().accepted_tokens < llm.stats().guessed_tokens


def write_with_nan(folder):
    """In the embedding of token 0."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_rejected_draft_token_that_gives_nan_harms_nothing(tiny_copy, kernels, is_hybrid):
    if is_hybrid:
        save("qwen3_next", build("qwen3_next"), tiny_copy)
    write_with_nan(tiny_copy)
    own = SamplingParams(max_tokens=20, seed=1, logit_bias={0: -100}, logprobs=1, ignore_eos=True)
    llm = LLM(tiny_copy, speculate="ngram", kernels=kernels)
    llm._engine._spec_decoder._proposer = SimpleNamespace(
        propose=lambda room, budget: {each: [0] * min(most, 3) for each, most in room.items()}
    )
    expected = LLM(tiny_copy, kernels=kernels).generate([5, 6], own)
    assert bits(llm.generate([5, 6], own)) == bits(expected)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize(
    "extra", [{}, {"temperature": 0.6}, {"regex": "[A-Za-z ,.]+"}, {"stop": ["together for"]}]
)
def test_a_real_model_quotes_its_prompt_in_fewer_steps(smollm, smollm_folder, extra):
    prompt = "A shoal is a group of fish that stay together for social reasons. " * 3 + "A"
    own = SamplingParams(**{"max_tokens": 30, "temperature": 0, "seed": 1, "logprobs": 1} | extra)
    llm = LLM(smollm_folder, speculate="ngram")
    [result], [expected] = llm.generate(prompt, own), smollm.generate(prompt, own)
    assert (result.text, bits([result])) == (expected.text, bits([expected]))
    assert llm.stats().steps < len(result.token_ids)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("is_a_copy", [True, False])
def test_a_draft_model(tiny, tiny_folder, tmp_path, is_a_copy):
    draft = tmp_path / "draft"
    shutil.copytree(tiny_folder, draft) if is_a_copy else write_llama(draft, num_hidden_layers=1)
    llm = LLM(tiny_folder, speculate=str(draft), page_size=4)
    prompts = [random_tokens(5 + 20 * index, index) for index in range(3)]
    batch = [SamplingParams(max_tokens=40 + 9 * n, seed=n, ignore_eos=True) for n in range(3)]
    for _ in range(2):
        assert bits(llm.generate(prompts, batch)) == bits(tiny.generate(prompts, batch))
    stats = llm.stats()
    assert stats.guessed_tokens > 100
    assert (stats.accepted_tokens == stats.guessed_tokens) == is_a_copy  # as its draws are ours


@pytest.mark.usefixtures("free_drafts")
def test_a_draft_model_catches_up_on_a_long_prompt_a_step_at_a_time(tiny, tiny_folder):
    llm = LLM(tiny_folder, speculate=str(tiny_folder), max_num_batched_tokens=16)
    prompt, own = random_tokens(100), SamplingParams(max_tokens=6, seed=0, ignore_eos=True)
    llm.generate(prompt, own)
    draft = llm._engine._spec_decoder._proposer
    assert (0 < draft._engine.stats().steps < 6, draft._depth._pass_seconds) == (True, 0)
    own = own.model_copy(update={"max_tokens": 40})
    assert bits(llm.generate(prompt, own)) == bits(tiny.generate(prompt, own))
    assert llm.stats().accepted_tokens > 20


@pytest.mark.usefixtures("free_drafts")
def test_a_draft_model_with_a_window_rolls_back_to_pages_that_it_still_has(tmp_path):
    folder = save("mistral", build("mistral"), tmp_path)
    prompt, own = random_tokens(20), SamplingParams(max_tokens=150, seed=0, ignore_eos=True)
    llm = LLM(folder, speculate=str(folder), page_size=1)
    assert bits(llm.generate(prompt, own)) == bits(LLM(folder).generate(prompt, own))
    assert llm.stats().accepted_tokens == llm.stats().guessed_tokens > 100
    assert llm._engine._spec_decoder._proposer._engine.stats().kv_pages_used > 100


def test_a_draft_model_that_was_given_up_on_earns_its_way_back_in_short_answers(tiny_folder):
    llm = LLM(tiny_folder, speculate=str(tiny_folder))
    rate = llm._engine._spec_decoder._proposer._depth._rate
    rate.value = 0
    for seed in range(8):
        llm.generate(random_tokens(5), SamplingParams(max_tokens=20, seed=seed, ignore_eos=True))
    assert rate.value > 0


def test_a_draft_model_must_exist_and_have_the_same_tokens(tiny_folder, tmp_path):
    with pytest.raises(ShoalError, match="speculate must be 'ngram', 'mtp' or a model"):
        LLM(tiny_folder, speculate="/absent")
    with pytest.raises(ShoalError, match="needs the same tokenizer"):
        LLM(tiny_folder, speculate=str(write_llama(tmp_path, vocab_size=300)))


def sequence_of(tokens):
    return Sequence(Request("", tokens, 100), list(tokens), table=None, group="")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], None),
        ([1, 2, 3, 4, 9, 2, 8, 1, 2], [3, 4, 9]),  # the longest match, not the latest
        ([7, 0xD800, 7], [0xD800, 7, 0xD800]),
    ],
)
def test_repeats(tokens, expected):
    sequence = sequence_of(tokens)
    assert NgramProposer().propose({sequence: 3}, FREE).get(sequence) == expected


def test_drafts_grow_with_success_and_shrink_with_load():
    quoted, proposer = list(range(100)), NgramProposer()
    sequence, alone, crowded = (
        sequence_of(quoted),
        DraftBudget(32, 0.1, 2),
        DraftBudget(32, 0.1, 9.7),
    )
    lengths = []
    for token in quoted[:40]:
        sequence.tokens.append(token)
        lengths.append(len(proposer.propose({sequence: 11}, alone).get(sequence, [])))
    assert (lengths[0], lengths[-1]) == (1, 11)
    assert len(proposer.propose({sequence: 11}, crowded).get(sequence, [])) < 11


def test_the_cost_of_a_token_is_learnt():
    costs = StepCosts(free_tokens=12)
    for tokens in [1, 9] * 50:
        costs.note(tokens, 1, seconds=0.01 + 0.004 * tokens)
    assert costs.token_seconds == pytest.approx(0.004, rel=0.1)
