"""Real models against transformers in fp32."""

import gc
import inspect
import textwrap
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Idefics3ImageProcessorPil,
)

from shoal import LLM, SamplingParams
from shoal.models.hub import find_model
from tests.tiny import logit_error, reference_logits


@pytest.fixture(scope="module")
def theirs(smollm_folder):
    return AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer(smollm_folder):
    return AutoTokenizer.from_pretrained(smollm_folder)


@pytest.mark.parametrize(
    "question",
    [
        pytest.param("What is gravity?", marks=pytest.mark.exhaustive),
        pytest.param(
            "Write a Python function that reverses a string.", marks=pytest.mark.exhaustive
        ),
        "Say 你好 and 🙂.",
    ],
)
def test_same_greedy_text(smollm, theirs, tokenizer, question):
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = theirs.generate(**inputs, max_new_tokens=64, do_sample=False)
    expected = output[0, inputs["input_ids"].shape[1] :].tolist()

    [result] = smollm.chat(messages, SamplingParams(max_tokens=64, temperature=0))
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.token_ids == expected
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_logprobs_over_a_long_prompt(smollm, theirs, tokenizer):
    prompt = tokenizer.encode(inspect.getsource(textwrap))[:1500]
    assert len(prompt) == 1500
    with torch.no_grad():
        logits = theirs(torch.tensor([prompt])).logits[0]
    expected = logits.log_softmax(dim=1)[range(1499), prompt[1:]]

    [result] = smollm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
    error = (torch.tensor([entry.logprob for entry in result.prompt_logprobs]) - expected).abs()
    relative = (smollm.logits(prompt) - logits).norm(dim=1) / logits.norm(dim=1)
    usual, worst = relative.quantile(0.9), relative.max()
    print(f"mean logprob error {error.mean():.5f}, logit error {usual:.3%}, at worst {worst:.3%}")
    assert error.mean() < 0.005
    assert usual < 0.005
    assert worst < 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "most"), [("float32", 0.005), ("auto", 0.01)])
def test_the_real_smollm3(dtype, most):
    """It needs 13 GiB. In 16 bits, its worst position has the bound that SmolLM2's has."""
    folder = find_model("HuggingFaceTB/SmolLM3-3B")
    question = f"What does this do?\n{inspect.getsource(textwrap.dedent)}"
    with LLM(folder, kv_cache_tokens=1024, dtype=dtype) as llm:
        params = SamplingParams(max_tokens=24, temperature=0)
        [result] = llm.chat([{"role": "user", "content": question}], params)
        tokens = result.prompt_token_ids + result.token_ids
        logits = llm.logits(tokens)
    gc.collect()
    expected = reference_logits(folder, tokens)
    print(f"worst logit error {logit_error(logits, expected):.3%}")
    assert expected[-25:-1].argmax(dim=1).tolist() == result.token_ids
    assert logit_error(logits, expected) < most


def test_smolvlm_on_a_real_picture():
    folder, one_tile = (
        find_model("HuggingFaceTB/SmolVLM-256M-Instruct"),
        {"do_image_splitting": False},
    )
    picture = Image.open(Path(__file__).parents[2] / "docs/page.png").convert("RGB")
    parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What is this?"}]
    with LLM(folder, mm_processor_kwargs=one_tile) as llm:
        params = SamplingParams(max_tokens=16, temperature=0, logprobs=0, ignore_eos=True)
        [result] = llm.chat([{"role": "user", "content": parts}], params)
    pixels = Idefics3ImageProcessorPil.from_pretrained(folder)(
        picture, return_tensors="pt", **one_tile
    )
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([result.prompt_token_ids + result.token_ids])
        theirs = model(ids, **pixels).logits[0, -17:-1].log_softmax(1)[range(16), result.token_ids]
    assert [each.logprob for each in result.logprobs] == pytest.approx(theirs.tolist(), abs=0.05)
