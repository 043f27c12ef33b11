"""Input files as people write them: each row is answered as meant, or refused with its cause."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from shoal import ShoalError
from shoal.batch.config import BatchConfig
from shoal.batch.fingerprints import Stamper
from shoal.batch.source import Source
from tests.batch.harness import request


def source_of(folder, content, name="in.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    files = {"input": str(folder / name), "output": str(folder / "out.jsonl")}
    return Source(BatchConfig.parse({"model": "m"} | files | options), Stamper(""))


def outcomes(source, key):
    """For each row, that key of its request, or why it has none."""
    tasks = [task for window in source.windows([False] * source.rows) for task in window]
    tasks.sort(key=lambda task: task.row.index)
    return [t.error.message if t.error else json.loads(bytes(t.body)).get(key) for t in tasks]


def test_one_column_of_prompts_with_commas(bench):
    prompts = [
        "Messages, calls and mail: which is safest?",
        "Second question",
        "Third, with a comma",
    ]
    bench.write(["prompt", *prompts], "in.csv")
    assert bench.run("in.csv", max_tokens=1).failed == 0
    assert [row["prompt"] for row in bench.read()] == prompts


def test_a_fence_units_and_totals_are_not_sent(bench):
    lines = ["```csv", "prompt,max_tokens", "text,tokens", "Hi,1", "Ho,2", "Total,3", "```"]
    bench.write(lines, "in.csv")
    bench.run("in.csv")
    assert [row["error"] or row["completion_tokens"] for row in bench.read()] == [
        "line 3: the row holds units or dashes, not data; delete it",
        1,
        2,
        "line 6: the row holds the totals of those above it; delete it",
        "line 7: the line is a Markdown code fence, not a row; delete it",
    ]
    assert bench.run("in.csv").resumed == 5


def test_a_schema_in_a_struct_gains_nothing_from_other_rows(bench):
    def schema(key, value):
        properties = {key: {"const": value}}
        whole = {"required": [key], "additionalProperties": False}
        return {"type": "object", "properties": properties} | whole

    columns = {"prompt": ["Hi", "Ho"], "json_schema": [schema("a", 1), schema("b", "x")]}
    parquet.write_table(pa.table(columns), bench.folder / "in.parquet")
    assert bench.run("in.parquet", max_tokens=60, temperature=0).failed == 0
    assert [json.loads(row["answer"]) for row in bench.read()] == [{"a": 1}, {"b": "x"}]


def test_another_encoding_is_refused_until_it_is_named(tmp_path):
    content = "prompt\nTea\nCafé".encode("cp1252")
    with pytest.raises(ShoalError, match=r"line 3: the text is not UTF-8.* --encoding cp1252"):
        source_of(tmp_path, content)
    assert outcomes(source_of(tmp_path, content, encoding="cp1252"), "prompt") == ["Tea", "Café"]


@pytest.mark.parametrize(
    ("content", "encoding", "digest"),
    [
        (b"prompt,n\n-,-\nHi,1\nHo,2,\nTotal,3\n```", None, "8fbce4e88e05"),
        (b"prompt\nTea\nCaf\xe9", None, "61ce7b652c78"),
        ("prompt\nCafé".encode("utf-16-le"), "utf-16-le", "94837fdb6ec3"),
    ],
)
def test_an_input_keeps_the_digest_that_its_parts_hold(tmp_path, content, encoding, digest):
    """These are from version 0.1.0, which took such files as they were."""
    (tmp_path / "out.jsonl.parts").mkdir()
    (tmp_path / "out.jsonl.parts/manifest.json").touch()
    assert source_of(tmp_path, content, encoding=encoding).digest[:12] == digest


def test_numbers_as_spreadsheets_write_them(tmp_path):
    source = source_of(
        tmp_path, "prompt;top_p;max_tokens\nA;0,5;1\nB;\uff11;1\nC;1;1.000\nD;1,000;1"
    )
    half, one, *refused = outcomes(source, "top_p")
    assert (half, one) == ("0.5", "1")
    assert [each.split(" is not a plain number")[0] for each in refused] == [
        "max_tokens: '1.000'",
        "top_p: '1,000'",
    ]


def test_infinity_is_not_taken_for_an_empty_cell(tmp_path):
    rows = [request(name, prompt="Hi", top_p=p) for name, p in (("a", 1), ("b", float("inf")))]
    source = source_of(tmp_path, "\n".join(map(json.dumps, rows)), "in.jsonl")
    assert outcomes(source, "top_p") == [1, "top_p: must be a finite number"]


@pytest.mark.parametrize(
    ("column", "cell"), [("system", b"Be brief."), ("stop", [b"."]), ("regex", b"a+")]
)
def test_a_binary_column_is_not_sent_as_base64(tmp_path, column, cell):
    columns = {"prompt": ["Hi", "Ho"], column: [None, cell], "photo": [b"\xff", None]}
    parquet.write_table(pa.table(columns), file := pa.BufferOutputStream())
    source = source_of(tmp_path, file.getvalue().to_pybytes(), "in.parquet")
    assert outcomes(source, "prompt") == [
        "Hi",
        f"the row has binary data where text is needed; its binary columns: {column}",
    ]


@pytest.mark.parametrize("value", ["NaN", "Infinity"])
def test_a_schema_files_number_that_json_lacks_does_not_become_null(tmp_path, value):
    (schema := tmp_path / "schema.json").write_text(f'{{\n"const": {value}}}')
    with pytest.raises(ShoalError, match=r"is not valid JSON: .* at line 2"):
        source_of(tmp_path, "prompt\nHi", json_schema=str(schema))
