"""Jobs that embed."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from shoal import LLM, ShoalError
from shoal.models.hub import find_model
from tests.batch.harness import Bench, request
from tests.encoders import MINILM, RERANKER, write_base_model, write_modules
from tests.tiny import write_llama

TEXTS = [f"Fish number {n} swims." for n in range(30)]


@pytest.fixture(scope="module")
def vectors():
    with LLM(MINILM) as llm:
        return llm.embed(TEXTS).tolist()


@pytest.fixture
def bench(tmp_path):
    return Bench(find_model(MINILM), tmp_path)


def test_a_table_is_embedded_to_parquet_and_resumes(bench, vectors):
    bench.write(
        ["id,text", *(f"{n},{text}" for n, text in enumerate([*TEXTS, "fish " * 300]))], "in.csv"
    )
    options = {"input": "in.csv", "output": "out.parquet", "prompt_column": "text"}
    bench.interrupted(10, **options)
    assert bench.run(**options).resumed > 0
    table = parquet.read_table(bench.folder / "out.parquet")
    assert table.schema.field("embedding").type.value_type == pa.float32()
    assert table["embedding"].to_pylist() == [*vectors, None]
    assert table["error_code"].to_pylist()[-2:] == [None, "context_length_exceeded"]
    assert bench.run(**options).resumed == 31
    assert bench.run(**options, truncate_prompt_tokens=-1, overwrite=True).failed == 0


def test_openais_batch_format(bench, vectors):
    bench.write([request("a", "embeddings", input=TEXTS[:2]), request("b", prompt="Hi")])
    bench.run()
    embedded, refused = bench.read()
    assert [each["embedding"] for each in embedded["response"]["body"]["data"]] == vectors[:2]
    assert "can't generate text" in refused["error"]["message"]


def test_a_decoder_embeds_when_asked_and_its_pooling_is_part_of_the_job(tmp_path):
    write_base_model(model := tmp_path / "model", "qwen3")
    write_modules(model, {"pooling_mode": "lasttoken"})
    (bench := Bench(model, tmp_path)).write([{"prompt": [5, 6, 7]}])
    bench.run(embed=True)
    assert len(bench.read()[0]["embedding"]) == 60
    write_modules(model, {"pooling_mode": "lasttoken"}, "Normalize")
    with pytest.raises(ShoalError, match="made with other parameters"):
        bench.run(embed=True)


@pytest.mark.parametrize(
    ("kind", "row", "options", "advice"),
    [
        ("reranker", {"prompt": "a"}, {}, "is a reranker.* /v1/rerank"),
        ("reranker", {"query": "a", "document": "b"}, {}, "is a reranker"),
        ("reranker", {"prompt": "a"}, {"embed": True}, "is a reranker"),
        ("generator", {"prompt": "a"}, {"embed": True}, "can't embed.* leave out --embed"),
        ("generator", request("a", "embeddings", input="a"), {"embed": True}, "can't embed"),
        ("embedder", {"prompt": "a"}, {}, "no LM head.* pass --embed"),
    ],
)
def test_a_job_that_the_model_cant_do_is_refused_at_once(tmp_path, kind, row, options, advice):
    model = tmp_path / "model"
    if kind == "generator":
        write_llama(model)
    elif kind == "reranker":
        write_base_model(model, "bert", scores=True)
    else:
        write_base_model(model, "qwen3")
        write_modules(model, {"pooling_mode": "lasttoken"})
    (bench := Bench(model, tmp_path)).write([row])
    with pytest.raises(ShoalError, match=advice):
        bench.run(**options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "model"]


def test_a_reranker_takes_openais_batch_format(tmp_path):
    bench = Bench(find_model(RERANKER), tmp_path)
    bench.write([request("a", "rerank", query="What swims?", documents=["Bread.", "Cod swim."])])
    bench.run()
    assert [each["index"] for each in bench.read()[0]["response"]["body"]["results"]] == [1, 0]
