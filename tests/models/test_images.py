"""Prompts that have images, through the engine, against transformers."""

import shutil
from collections import defaultdict
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from shoal import LLM
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.messages import Request, Sampling
from tests.gpu.workers import running_workers
from tests.models import vision_zoo as zoo
from tests.models.test_vision import KINDS, cases
from tests.models.zoo import rename_tensors
from tests.tiny import logit_error, random_tokens


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: zoo.save(name, tmp_path_factory.mktemp("images")))


def prefill_error(engine, name):
    prompt, images = zoo.prompt_with_images(name)
    return logit_error(engine.logits(prompt, images), zoo.reference_logits(name, prompt, images))


def request_for(name, seed=0, text=(3, 2, 8)):
    prompt, images = zoo.prompt_with_images(name, seed, text)
    return Request(str(seed), prompt, 9, Sampling(), logprobs=0, images=images)


def answers(llm, *requests):
    """Each one's tokens, with their logprobs."""
    found = defaultdict(list)
    for request in requests:
        llm._engine.add(request)
    while llm._engine.has_work:
        for update in llm._engine.step():
            found[update.request_id] += [(each.token_id, each.logprob) for each in update.logprobs]
    return [found[request.id] for request in requests]


@pytest.mark.parametrize(("name", "kernels"), cases())
def test_prefill_in_chunks_and_decode_match_transformers(saved, name, kernels):
    llm, request = LLM(saved(name), kernels=kernels, max_num_batched_tokens=7), request_for(name)
    assert prefill_error(llm._engine, name) < 0.005
    [answer] = answers(llm, request)
    tokens, logprobs = map(list, zip(*answer, strict=True))
    theirs = zoo.reference_logits(name, request.prompt + tokens[:-1], request.images)
    best = theirs[-len(tokens) :].log_softmax(1).max(1)
    assert (tokens, logprobs) == (best.indices.tolist(), pytest.approx(best.values, abs=5e-3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", KINDS)
def test_bits_depend_on_neither_chunks_nor_other_requests(saved, name, dtype):
    requests = [request_for(name, seed, (1 + 20 * seed, 1 + seed, 5)) for seed in range(3)]
    requests.append(Request("text", random_tokens(30, below=zoo.IMAGE_TOKEN), 9, logprobs=0))
    small = LLM(saved(name), dtype=dtype, max_num_batched_tokens=7, page_size=4, threads=1)
    alone = [answers(small, request)[0] for request in requests]
    assert answers(LLM(saved(name), dtype=dtype, threads=2), *requests) == alone
    assert answers(LLM(saved(name), dtype=dtype, max_images=0), requests[-1]) == alone[-1:]


def test_mtp_changes_no_answer(saved, tmp_path, free_drafts):
    folder, request = shutil.copytree(saved("qwen3_5"), tmp_path / "model"), request_for("qwen3_5")
    layer, tensors = "model.language_model.layers.1.", load_file(folder / "model.safetensors")
    mtp = {n.replace(layer, "mtp.layers.0."): x.clone() for n, x in tensors.items() if layer in n}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    mtp |= {f"mtp.{norm}.weight": torch.zeros(60) for norm in norms}
    rename_tensors(folder, str, mtp | {"mtp.fc.weight": torch.eye(60).repeat(1, 2)})
    llm = LLM(folder, speculate="mtp", max_num_batched_tokens=7)
    assert answers(llm, request) == answers(LLM(folder), request)
    assert llm.stats().guessed_tokens


def test_encoders_are_split_among_the_ranks(saved):
    with running_workers(2) as executor:
        for name in KINDS:
            config = EngineConfig(model=str(saved(name)), tp=2, threads=1)
            engine = Engine(executor.resolve(config), executor=executor)
            assert prefill_error(engine, name) < 0.005
