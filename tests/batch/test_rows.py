"""What each kind of row asks, and what the output says of it."""

import datetime
import gzip
import hashlib
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from shoal import LLM, SamplingParams, ShoalError
from tests.batch.harness import choices, request
from tests.cluster.helpers import error_line
from tests.in_process import in_process_cluster

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture(scope="module")
def llm(tagged_folder):
    with LLM(tagged_folder) as llm:
        yield llm


def seed_of(job_seed, row_id):
    """As docs/batch.md gives it."""
    return int(hashlib.sha256(f"{job_seed}:{row_id}".encode()).hexdigest()[:16], 16)


def without_names(value):
    """What differs between any two replies: ids, times and cache hits."""
    if isinstance(value, list):
        return list(map(without_names, value))
    if not isinstance(value, dict):
        return value
    dropped = {"id", "created", "created_at", "completed_at", "cached_tokens"}
    return {key: without_names(each) for key, each in value.items() if key not in dropped}


def test_replies_are_those_of_the_endpoint(bench):
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    some = {"seed": 3, "max_tokens": 9}
    rows = [
        request("a", prompt="Fish", seed=1, n=2, logprobs=2, echo=True),
        request("b", prompt=[[5, 6], [7]], stop="e", **some),
        request("c", "chat/completions", messages=HELLO, logprobs=True, **some),
        request(
            "d", "chat/completions", messages=HELLO, tools=[tool], tool_choice="required", **some
        ),
        request("e", "chat/completions", messages=HELLO, guided_choice=["yes", "no"], **some),
        request("f", "responses", input="Hello", store=False, **some),  # a job stores none
        request("g", "messages", messages=HELLO, **some),
    ]
    bench.write(rows)
    assert bench.run().failed == 0
    with in_process_cluster(bench.model) as cluster:
        cluster.start(1)
        expected = [cluster.http.post(row["url"], json=row["body"]).json() for row in rows]
    results = bench.read()
    assert [each["custom_id"] for each in results] == list("abcdefg")
    assert without_names([each["response"]["body"] for each in results]) == without_names(expected)


def test_bad_rows_get_their_line_and_cause_and_the_rest_are_answered(ids_bench):
    ids_bench.write(
        [
            request("007", prompt=[5], stream=True, model="another"),
            "",
            '{"custom_id": "cut',
            "[1]",
            request("007", prompt=[6]),
            request("long", prompt=[5] * 300),
            request("hot", prompt=[5], temperature=-1),
            request("route", "moderations"),
            request(None, prompt=[5]),
            request("body") | {"body": 3},
            request("7", prompt=[5]),
        ]
    )
    summary, rows = ids_bench.run(), ids_bench.read()
    assert [row["custom_id"] for row in rows if row["response"]] == ["007", "7"]
    errors = [row["error"] for row in rows if not row["response"]]
    expected = [
        (3, "malformed_row", "not valid JSON"),
        (4, "malformed_row", "not a JSON object"),
        (5, "duplicate_id", "'007' is also on line 1"),
        (6, "context_length_exceeded", "is 256 tokens"),
        (7, "invalid_request", "temperature"),
        (8, "malformed_row", "url: must be one of"),
        (9, "malformed_row", "custom_id"),
        (10, "malformed_row", "body"),
    ]
    for error, (line, code, words) in zip(errors, expected, strict=True):
        assert (error["line"], error["code"], words in error["message"]) == (line, code, True)
    assert (summary.rows, summary.failed, summary.errors["malformed_row"]) == (10, 8, 5)


def test_a_rows_seed_comes_from_the_jobs_and_its_id(bench, llm):
    rows = [{"id": "x"}, {"id": "x"}, {}, {"seed": 5}]
    bench.write(row | {"prompt": "Fish"} for row in rows)
    bench.run(seed=9, max_tokens=5)
    seeds = [seed_of(9, "x"), seed_of(9, "x:1"), seed_of(9, 2), 5]
    expected = llm.generate(["Fish"] * 4, [SamplingParams(seed=s, max_tokens=5) for s in seeds])
    assert [row["answer"] for row in bench.read()] == [each.text for each in expected]
    assert len({each.text for each in expected}) == 4


def test_flags_apply_to_rows_without_their_own(bench, llm):
    def expected(system, **settings):
        messages = [{"role": "system", "content": system}, *HELLO]
        return llm.chat(messages, SamplingParams(temperature=0, **settings))[0].text

    own = [{"role": "system", "content": "Own."}, *HELLO]
    rows = [
        {"prompt": "Hello"},
        {"messages": HELLO, "max_tokens": 2},
        {"messages": json.dumps(own)},
        {"prompt": "Hello", "System": "Own.", "regex": "[ab]{3}"},
    ]
    bench.write(rows)
    bench.run(system="Job.", temperature=0, max_tokens=40, json_schema=json.dumps(SCHEMA))
    assert [row["answer"] for row in bench.read()] == [
        expected("Job.", json_schema=SCHEMA, max_tokens=40),
        expected("Job.", json_schema=SCHEMA, max_tokens=2),
        expected("Own.", json_schema=SCHEMA, max_tokens=40),
        expected("Own.", regex="[ab]{3}", max_tokens=40),
    ]


def test_the_system_prompt_reaches_every_chat_protocol(bench, llm):
    rows = [
        request("a", "chat/completions", messages=HELLO, max_completion_tokens=2),
        request("b", "responses", input="Hello", max_output_tokens=2),
        request("c", "messages", messages=HELLO, max_tokens=2),
    ]
    bench.write(rows)
    work = bench.run(system="Be a fish.", max_tokens=7, ignore_eos=True).work
    [one] = llm.chat(
        [{"role": "system", "content": "Be a fish."}, *HELLO], SamplingParams(max_tokens=0)
    )
    assert (work.prompt_tokens, work.completion_tokens) == (3 * len(one.prompt_token_ids), 6)


def test_a_spreadsheets_csv_keeps_its_cells_as_text(bench, llm):
    text = "My prompts\r\n\r\nID;Question;Answer;Max Tokens\r\n"
    text += '007;"Two\r\nlines; one";=1+1;3\r\n;;;\r\n'
    (bench.folder / "in.csv").write_bytes(text.encode("utf-16"))
    bench.run("in.csv", "out.jsonl.gz", prompt_column="question", temperature=0)
    row = json.loads(gzip.decompress((bench.folder / "out.jsonl.gz").read_bytes()))
    [expected] = llm.generate("Two\nlines; one", SamplingParams(temperature=0, max_tokens=3))
    assert (row["ID"], row["Answer"], row["shoal_answer"]) == ("007", "=1+1", expected.text)
    assert (row["finish_reason"], row["completion_tokens"], row["error"]) == ("length", 3, None)


def test_parquet_keeps_its_columns_types(bench):
    columns = {
        "day": pa.array([datetime.date(2020, 1, 2), None]),
        "size": pa.array([1, 2], pa.int8()),
        "messages": [[HELLO[0] | {"name": None}], [HELLO[0] | {"name": "Ada"}]],
    }
    parquet.write_table(pa.table(columns), bench.folder / "in.parquet")
    assert bench.run("in.parquet", "out.parquet", max_tokens=2).failed == 0
    given, written = (parquet.read_table(bench.folder / f"{n}.parquet") for n in ("in", "out"))
    assert written.select(list(columns)) == given
    assert written["completion_tokens"].to_pylist() == [2, 2]
    bench.run("in.parquet", max_tokens=2)
    assert [row["answer"] for row in bench.read()] == written["answer"].to_pylist()
    assert bench.run("in.parquet", "out.parquet", max_tokens=2).resumed == 2


def test_openai_results_as_parquet(ids_bench):
    ids_bench.write([request(1, prompt=[5], return_token_ids=True), "{"])
    ids_bench.run()
    ids_bench.run(output="out.parquet")
    good, bad = parquet.read_table(ids_bench.folder / "out.parquet").to_pylist()
    found = json.loads(good["response"])["body"]["choices"]
    assert [(int(good["custom_id"]), found)] == choices(ids_bench.read()[:1])
    assert json.loads(bad["error"])["line"] == 2
    assert ids_bench.run(output="out.parquet").errors == {"malformed_row": 1}


def test_limit(ids_bench):
    ids_bench.write([{"prompt": [5]}, "", {"prompt": [6]}, {"prompt": [7]}])
    assert ids_bench.run(limit=2).rows == 2
    assert [row["prompt"] for row in ids_bench.read()] == [[5], [6]]


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ([""], {}, "has no rows"),
        ([{"text": "a"}], {}, "line 1: the row has no prompt or messages; its keys: text"),
        ([{"prompt": "a", "messages": HELLO}], {}, "choose by --prompt-column"),
        ([{"prompt": ["a", "b"]}], {}, "must be text, token ids or messages"),
        ([[{"prompt": "a"}]], {}, "JSON, not JSONL"),
        ([{"prompt": "a"}], {"output": "in.jsonl", "overwrite": True}, "is the input too"),
        ([{"prompt": "a"}], {"output": "out.csv"}, "JSONL or Parquet"),
        ([{"prompt": "a"}], {"output": "."}, "is a folder"),
        ([{"prompt": "a"}], {"input": "absent.jsonl"}, "No such file"),
        ([{"prompt": "a"}], {"input": "ftp://me:secret@localhost/a"}, "open ftp://localhost/a"),
        ([{"prompt": "a"}], {"temperature": -1}, "temperature"),
        ([{"prompt": "a"}], {"encoding": "klingon"}, "not an encoding"),
        ([{"prompt": "a"}], {"json_schema": {"not": {}}}, "json_schema: is not supported"),
        ([{"prompt": "a"}], {"max_token": 1}, "did you mean 'max_tokens'"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused_and_leaves_nothing(bench, rows, options, words):
    bench.write(rows)
    with pytest.raises(ShoalError) as refusal:
        bench.run(**options)
    assert words in str(refusal.value)
    assert "secret" not in str(refusal.value)
    assert [path.name for path in bench.folder.iterdir()] == ["in.jsonl"]


def test_the_error_rate_sets_the_exit_status(ids_bench):
    ids_bench.write([{"prompt": [5]}, "{", {"prompt": [6]}, {"prompt": [7]}])
    ids_bench.run()
    config = ids_bench.folder / "job.yaml"
    config.write_text(f"model: {ids_bench.model}\ninput: in.jsonl\noutput: out.jsonl\nport: 1\n")
    line = error_line("batch", "--config", config, "--max-error-rate", 0.2, cwd=ids_bench.folder)
    assert "25.00% of the rows failed" in line
