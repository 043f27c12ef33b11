"""Real embedders and a real reranker, against sentence-transformers."""

import inspect
import random

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from shoal import LLM
from shoal.models.hub import find_model
from tests.encoders import E5, MINILM, RERANKER

ODD = ["  padded\n", "Crème brûlée", "魚は泳ぐ。", "🐠🐠", "[SEP] [MASK]", "a\x00b", "A" * 200, ""]


@pytest.fixture(scope="module")
def texts():
    """Of 1 to 600 words, so that some are cut."""
    words, rng = inspect.getdoc(torch.nn.LSTM).split(), random.Random(0)
    spans = [(rng.randrange(100), int(600 ** rng.random())) for _ in range(200 - len(ODD))]
    return ODD + [" ".join(words[start : start + count]) for start, count in spans]


@pytest.mark.parametrize("name", [MINILM, E5])
def test_embeddings(texts, name):
    with LLM(name) as llm:
        ours = llm.embed(texts, truncate_prompt_tokens=-1)
        theirs = SentenceTransformer(str(llm.folder)).encode(texts, convert_to_tensor=True)
    print(
        "least cosine:",
        cosine := torch.cosine_similarity(ours.double(), theirs.double()).min().item(),
    )
    assert cosine >= 0.9999
    torch.testing.assert_close(ours.norm(dim=1), theirs.norm(dim=1))


@pytest.mark.parametrize("query", ["What is the shape of the hidden state?", "dropout " * 300])
def test_reranking(texts, query):
    """In 16 bits, two documents may change places, but only if they are all but tied."""
    pairs = [(query, text) for text in texts]
    theirs = torch.tensor(CrossEncoder(str(find_model(RERANKER))).predict(pairs))
    for dtype, tie in (("float32", 1e-4), ("auto", 0.01)):
        with LLM(RERANKER, dtype=dtype) as llm:
            ours = torch.tensor(llm.score(query, texts, truncate_prompt_tokens=-1))
        swapped = (ours[:, None] > ours) & (theirs[:, None] < theirs)
        print(
            dtype, "differs by", (ours - theirs).abs().max().item(), "swaps", swapped.sum().item()
        )
        assert (theirs - theirs[:, None]).where(swapped, 0).max() < tie
        assert (ours - theirs).abs().max() < tie


def test_the_files_that_it_writes_today(tmp_path, texts):
    with LLM(MINILM) as embedder, LLM(RERANKER) as reranker:
        SentenceTransformer(str(embedder.folder)).save(str(tmp_path / "embedder"))
        CrossEncoder(str(reranker.folder)).save(str(tmp_path / "reranker"))
        with LLM(tmp_path / "embedder") as saved:
            assert saved.max_model_len == embedder.max_model_len
            assert torch.equal(saved.embed(ODD), embedder.embed(ODD))
        with LLM(tmp_path / "reranker") as saved:
            assert saved.score("a", ODD) == reranker.score("a", ODD)
