"""From a chat with a PNG to the answer of a small random Qwen3.5 or Gemma 4."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from shoal import LLM, SamplingParams
from shoal.router.routing import admission
from tests.cluster.helpers import eventually
from tests.frontend.images.helpers import reference_processor, write_tokenizer
from tests.in_process import in_process_cluster
from tests.models import vision_zoo as zoo
from tests.pictures import noise, user
from tests.tiny import VOCABULARY, edit_json

BIDIRECTIONAL = "gemma4, bidirectional"
FAMILIES = {"qwen3_5": "qwen", "gemma4": "gemma", BIDIRECTIONAL: "gemma"}
PICTURE, OTHER = noise(83, 61), noise(83, 61, seed=1)
QUESTION = "What is it?"
# The image token would stand for an image in transformers.
SETTINGS = {"max_tokens": 8, "ignore_eos": True, "logit_bias": {zoo.IMAGE_TOKEN: -100}}
GREEDY = SamplingParams(temperature=0, logprobs=0, **SETTINGS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        folder = zoo.save(name, tmp_path_factory.mktemp("family"))
        edit_json(folder / "config.json", **write_tokenizer(folder, FAMILIES[name], VOCABULARY))
        return folder

    return saved


def ask(llm, *parts):
    return llm.chat([user(*parts)], GREEDY)[0]


def bits(result):
    return [(each.token_id, each.logprob) for each in result.logprobs]


def image_span(result):
    start = result.prompt_token_ids.index(zoo.IMAGE_TOKEN)
    return start, start + result.prompt_token_ids.count(zoo.IMAGE_TOKEN)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3_5", {"max_pixels": 720}),
        (BIDIRECTIONAL, {"max_soft_tokens": 140}),
    ],
)
def test_a_chat_matches_transformers(saved, name, settings):
    llm = LLM(saved(name), mm_processor_kwargs=settings, max_num_batched_tokens=24, threads=1)
    result = ask(llm, "See:", PICTURE, QUESTION)
    inputs = reference_processor(FAMILIES[name], saved(name), **settings).apply_chat_template(
        [user("See:", {"type": "image", "image": PICTURE}, QUESTION)],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    pictured = {key: value for key, value in inputs.items() if key.startswith(("pixel_", "image_"))}
    kinds = (ids == zoo.IMAGE_TOKEN).long()
    with torch.no_grad():
        logits = zoo.build(name)[0](
            ids, **pictured, mm_token_type_ids=kinds, use_cache=False
        ).logits
    theirs = logits[0, -8:].log_softmax(1)
    assert result.token_ids == theirs[:, : zoo.IMAGE_TOKEN].argmax(1).tolist()
    expected = theirs[range(8), result.token_ids].tolist()
    assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_same_picture_reuses_its_pages(saved, name):
    llm = LLM(saved(name), page_size=4, threads=1)
    uncached = LLM(saved(name), enable_prefix_caching=False, threads=1)
    start, end = image_span(ask(llm, PICTURE, "Look well. " + QUESTION))
    if name == "qwen3_5":  # a hybrid keeps its state at the image's last page boundary
        end -= end % 4
    again = ask(llm, PICTURE, question := "Look well. Where?")
    assert bits(again) == bits(ask(uncached, PICTURE, question))
    assert (again.cached_tokens >= end, llm.stats().encoded_images) == (True, 1)
    other = ask(llm, OTHER, question)
    assert (other.prompt_token_ids, other.cached_tokens <= start) == (again.prompt_token_ids, True)
    assert bits(other) == bits(ask(uncached, OTHER, question)) != bits(again)


@pytest.mark.parametrize("window", [6, 40, 100])
def test_a_reused_prefix_may_end_inside_a_bidirectional_image(saved, tmp_path, window):
    folder = shutil.copytree(saved(BIDIRECTIONAL), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"sliding_window": window})
    llm = LLM(folder, page_size=32, max_num_batched_tokens=8, threads=1)
    ask(llm, PICTURE, QUESTION)
    again = ask(llm, PICTURE, "And this?")
    start, end = image_span(again)
    assert start < again.cached_tokens < end - 6
    llm.reset_cache()
    uncached = ask(llm, PICTURE, "And this?")
    assert (uncached.cached_tokens, bits(uncached)) == (0, bits(again))


def body(**changes):
    sampled = {"temperature": 1, "seed": 5, "n": 2, "max_tokens": 20, "return_token_ids": True}
    return {"messages": [user(PICTURE, QUESTION)]} | SETTINGS | sampled | changes


def streamed_tokens(cluster):
    response = cluster.http.post("/v1/chat/completions", json=body(stream=True))
    tokens = [[], []]
    for line in response.iter_lines():
        for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
            tokens[choice["index"]] += choice.get("token_ids") or []
    return tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_two_answers_outlive_their_replica(saved, name):
    params = SamplingParams(**{k: v for k, v in body().items() if k in SamplingParams.model_fields})
    results = LLM(saved(name), threads=1).chat(body()["messages"], params)
    expected = [result.token_ids for result in results]
    assert expected[0] != expected[1]
    with in_process_cluster(saved(name)) as cluster, ThreadPoolExecutor(1) as threads:
        [first] = cluster.start(1)
        assert streamed_tokens(cluster) == expected
        first.die_at(len(results[0].prompt_token_ids) + 8)
        resumed = threads.submit(streamed_tokens, cluster)
        cluster.failures(1)
        second = cluster.add_replica()
        assert resumed.result() == expected
        assert second._last_request.answered


def test_a_gateway_holds_only_so_many_pixels(saved, monkeypatch):
    monkeypatch.setattr(admission, "MOST_IMAGE_BYTES", 1)
    began, released = threading.Event(), threading.Event()
    with in_process_cluster(saved("qwen3_5")) as cluster, ThreadPoolExecutor(2) as threads:
        [replica] = cluster.start(1)
        replica.before_step = lambda plan: (began.set(), released.wait(30))

        def post(**changes):
            return cluster.http.post("/v1/chat/completions", json=body(**changes))

        held = threads.submit(post)
        try:
            assert began.wait(30)
            refusal, text = post(), threads.submit(post, messages=[user(QUESTION)])
            [model] = cluster.gateways[0].api.models.values()
            eventually(lambda: len(model.admission._requests) == 2)
        finally:
            released.set()
        assert (refusal.status_code, "full of images" in refusal.text) == (429, True)
        assert [each.status_code for each in (held.result(), text.result(), post())] == [200] * 3
