"""Other families over HTTP: a real mixture of experts, and one from another package."""

import os
from pathlib import Path

import httpx
import openai
import pytest
import torch
from torch.overrides import TorchFunctionMode

from shoal import LLM, SamplingParams
from shoal.models.hub import find_model
from shoal.tools.local_server import local_server
from tests.tiny import (
    GRANITE,
    load_reference,
    logit_error,
    random_model,
    random_tokens,
    reference_logits,
)

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class SameTies(TorchFunctionMode):
    """Has transformers break a router's near-ties as we did. Any other difference fails.

    An fp16 cache tips a few such ties, in transformers too, and each moves later logits by some 2%.
    """

    def __init__(self, choices):
        super().__init__()
        self.choices = iter(choices)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        ids = next(self.choices)
        logits = args[0].gather(1, ids)
        assert (result[0].amin(dim=1) - logits.amin(dim=1)).max() < 0.01
        return logits, ids


def test_the_real_granite_moe():
    folder, options = find_model(GRANITE), {"kv_cache_tokens": 1024}
    with LLM(folder, **options) as llm:
        [result] = llm.chat(QUESTION, SamplingParams(max_tokens=12, temperature=0))
        tokens = result.prompt_token_ids + result.token_ids
        choices = []
        with llm.hooks.register("*.expert_ids", lambda _, ids: choices.append(ids.long())):
            logits = llm.logits(tokens)
    with SameTies(choices):
        assert logit_error(logits, reference_logits(load_reference(folder), tokens)) < 0.01

    with local_server({"model": GRANITE} | options) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        reply = client.chat.completions.create(
            model=GRANITE, messages=QUESTION, max_tokens=12, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content


def test_a_family_from_another_package(tmp_path):
    model, prompt = random_model("arcee"), random_tokens(20)
    model.save_pretrained(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "models/plugin")}
    with local_server({"model": str(tmp_path), "kv_cache": "static"}, env=environment) as server:
        body = {
            "prompt": prompt,
            "seed": 1,
            "logprobs": 0,
            "return_token_ids": True,
            "ignore_eos": True,
        }
        [choice] = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    tokens = choice["token_ids"]
    expected = reference_logits(model, prompt + tokens).log_softmax(dim=1)[range(19, 35), tokens]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.01)
