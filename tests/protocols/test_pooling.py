"""Embeddings and reranking over HTTP, with real models beside one that chats."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import LLM
from tests.cluster.helpers import eventually
from tests.encoders import MINILM, RERANKER
from tests.in_process import in_process_cluster
from tests.protocols.test_properties import spoilt

TEXTS = ["Cod live in the cold North Atlantic.", "Paris is in France.", "Bread needs yeast."]
ASKED = {"query": "Which city is French?", "documents": TEXTS}


@pytest.fixture(scope="module")
def served(tagged_folder):
    names = {"embedder": MINILM, "reranker": RERANKER, "chat": str(tagged_folder)}
    with in_process_cluster() as cluster:
        cluster.start(1, models=[{"model": m, "served_model_name": n} for n, m in names.items()])
        yield cluster


@pytest.fixture(scope="module")
def embed(served):
    client = openai.OpenAI(base_url=f"{served.http.base_url}/v1", api_key="a", max_retries=0)

    def embed(given, **keys):
        reply = client.embeddings.create(model="embedder", input=given, **keys)
        assert [each.index for each in reply.data] == list(range(len(reply.data)))
        return torch.tensor([each.embedding for each in reply.data]), reply.usage.prompt_tokens

    return embed


def test_every_form_gives_the_vectors_of_python(embed):
    with LLM(MINILM) as llm:
        expected, ids = llm.embed(TEXTS), list(map(llm.encode, TEXTS))
    for vectors, tokens in (embed(TEXTS), embed(TEXTS, encoding_format="float"), embed(ids)):
        assert (torch.equal(vectors, expected), tokens) == (True, sum(map(len, ids)))
    assert torch.equal(embed(TEXTS[1])[0], expected[1:2])
    short, _ = embed(TEXTS, dimensions=32)
    torch.testing.assert_close(short, torch.nn.functional.normalize(expected[:, :32]))


def test_a_long_text_is_refused_unless_it_may_be_cut(embed):
    with pytest.raises(openai.BadRequestError, match="is 256 tokens, but item 1 has 302") as error:
        embed(["a", "fish " * 300])
    assert error.value.code == "context_length_exceeded"
    cut, tokens = embed("fish " * 300, extra_body={"truncate_prompt_tokens": -1})
    assert (torch.equal(cut, embed("fish " * 254)[0]), tokens) == (True, 256)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking(served, path):
    results = served.http.post(path, json=ASKED).json()["results"]
    scores = [each["relevance_score"] for each in results]
    assert (results[0]["document"]["text"], scores) == (TEXTS[1], sorted(scores, reverse=True))
    keys = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    best = served.http.post(path, json=ASKED | keys).json()["results"]
    assert best == [{"index": 1, "relevance_score": scores[0]}]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"model": "chat"}, "this model can't embed; it can only generate text"),
        ("rerank", {"model": "embedder"}, "this model can't rerank; it can only embed"),
        ("completions", {"model": "reranker"}, "can't generate text; it can only rerank"),
        (
            "responses",
            {"model": "embedder", "prompt": None},
            "can't generate text; it can only embed",
        ),
        ("embeddings", {"input": []}, "input: item 0 is empty"),
        ("embeddings", {"input": ["a"] * 2049}, "input: there are over 2,048 items"),
        ("embeddings", {"input": ["a" * 2000] * 2000}, "input: a request may have at most"),
        ("embeddings", {"input": [10**6]}, "input: token id 1000000 is outside"),
        ("embeddings", {"dimensions": 385}, "dimensions: this model has only 384"),
        ("embeddings", {"encoding_format": "int8"}, "encoding_format: "),
        ("embeddings", {"truncate_prompt_tokens": 2}, "leaves no room for the text"),
        ("embeddings", {"normalize": False}, "normalize: is not supported"),
        ("rerank", {"prompt_name": "a"}, "prompt_name: this model's are: none"),
        ("rerank", {"documents": []}, "documents: "),
        ("rerank", {"documents": [{"title": "a"}]}, "documents: must be text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(served, path, body, message):
    response = served.http.post(f"/v1/{path}", json=ASKED | {"input": "a", "prompt": "a"} | body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (400, True)


def test_a_request_with_no_model_goes_to_one_that_can_answer(served):
    body = ASKED | {"input": "a", "prompt": "a", "max_tokens": 1}
    replies = (
        served.http.post(f"/v1/{p}", json=body) for p in ("embeddings", "rerank", "completions")
    )
    assert [reply.json()["model"] for reply in replies] == ["embedder", "reranker", "chat"]
    listed = served.http.get("/v1/models").json()["data"]
    assert [model["tasks"] for model in listed] == [["embed"], ["score"], ["generate"]]
    assert [served.http.get(path).status_code for path in ("/metrics", "/status")] == [200, 200]


def test_the_largest_request_leaves_room_for_others(served):
    replica, body = served.replicas[0], {"input": ["a"] * 2048}
    replica.slow_down(0.1)
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(served.http.post, "/v1/embeddings", json=body)
        eventually(lambda: replica.engine.stats().waiting > 1200, 20)
        small = served.http.post("/v1/embeddings", json={"input": "b"})
        replica.slow_down(0)
    assert (small.status_code, large.result().status_code) == (200, 200)


@settings(max_examples=300)
@given(st.sampled_from(["/v1/embeddings", "/v1/rerank"]), st.data())
def test_no_request_gives_a_500(served, path, data):
    body = ASKED | {"input": ["a", [5]], "dimensions": 1, "truncate_prompt_tokens": 9, "top_n": 1}
    assert served.http.post(path, content=json.dumps(spoilt(body, data))).status_code in (200, 400)


def test_vectors_outlive_their_replica():
    texts = [f"Fish number {n} swims. " * 20 for n in range(40)]
    with in_process_cluster(MINILM) as cluster:
        first, _ = cluster.start(2)
        expected = cluster.http.post("/v1/embeddings", json={"input": texts}).json()["data"]
        first.before_step = lambda plan: first.die()
        assert cluster.http.post("/v1/embeddings", json={"input": texts}).json()["data"] == expected
        assert cluster.failures(1)[0]["replica"] == first.name
