"""Files as people save them give the rows that clean ones do."""

import csv
import gzip
import io
import json
import os

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from shoal import ShoalError
from shoal.places import Place
from shoal.tables import ColumnTypes, Table, write_table

ROWS = [("007", 'Say "hi", then; stop\nand go\u2028on'), ("8", " café 鱼\t|")]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(folder, content, name="in.csv", columns=("prompt",), **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Table(Place.of(folder / name), columns, **options))


def pairs(records):
    assert [record.problem for record in records] == [None] * len(records)
    return [(record.get("id"), record.get("prompt")) for record in records]


def as_csv(rows, **style):
    csv.writer(text := io.StringIO(), lineterminator="\n", **style).writerows(rows)
    return text.getvalue()


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1)


@given(
    rows=st.lists(st.tuples(cells.filter(str.strip), cells), max_size=4).map(ROWS.__add__),
    above=st.sampled_from(["", "\n\n", "sep=;\n", 'My "best, prompts;;\n,,\n']),
    header=st.sampled_from([("id", "prompt"), ("ID", "Prompt"), ("Id ", "PROMPT")]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(ENCODINGS),
)
def test_csv(tmp_path_factory, rows, above, header, delimiter, quoting, newline, encoding):
    text = above + as_csv([header, ("", ""), *rows, ()], delimiter=delimiter, quoting=quoting)
    content = text.replace("\n", newline).encode(encoding)
    assert pairs(read(tmp_path_factory.getbasetemp(), content)) == rows


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["in.jsonl", "in", "in.JSONL.gz"])
def test_jsonl(tmp_path, encoding, name):
    lines = [json.dumps({"id": key, "Prompt": text}, ensure_ascii=False) for key, text in ROWS]
    content = "\r\n \r\n".join(lines).encode(encoding)
    records = read(tmp_path, gzip.compress(content) if "gz" in name else content, name)
    assert (pairs(records), [record.line for record in records]) == (ROWS, [1, 3])


def test_one_column_is_never_split(tmp_path):
    records = read(tmp_path, 'prompt\nYes, or no; which?\n"A ""b"", c"\n')
    assert [record.get("prompt") for record in records] == ["Yes, or no; which?", 'A "b", c']


def test_spaces_after_commas_and_a_column_with_no_name(tmp_path):
    [record] = read(tmp_path, ', id, prompt,\n0, 7, "a, b",\n')
    assert record.cells == {"column_1": "0", "id": "7", "prompt": "a, b"}


def test_a_bad_row_spoils_no_other(tmp_path):
    lines = [b"id,prompt", b'1,"open', b"2,fine", b"3,a,b", b'4,"two\nlines"', b"5,caf\xe9"]
    lines += [b"id,prompt", b"6," + b"x" * 99, b'7,"open at the end', b"8,fine"]
    records = read(tmp_path, b"\n".join(lines), longest_line=50)
    assert [(r.line, r.get("id")) for r in records if not r.problem] == [
        (3, "2"),
        (5, "4"),
        (11, "8"),
    ]
    expected = {2: "not closed", 4: "3 cells", 7: "encoding", 8: "header", 9: "over", 10: "closed"}
    assert [r.line for r in records if r.problem] == list(expected)
    assert all(expected[r.line] in r.problem for r in records if r.problem)


def test_a_named_encoding(tmp_path):
    assert pairs(read(tmp_path, b"prompt\ncaf\xe9", encoding="cp1252")) == [(None, "café")]


@pytest.mark.parametrize("above", ["", "A title\n\n", "ID;Prompt\n"])
def test_a_header_that_may_be_absent(tmp_path, above):
    text = above + as_csv([*ROWS, ("9", "prompt")], delimiter=";")
    records = read(tmp_path, text, columns=["id", "prompt"], needs_header=False)
    assert pairs(records) == [*ROWS, ("9", "prompt")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.csv", "id,text\n1,a", "no column is called prompt; it begins 'id,text'"),
        ("in.csv", "prompt,Prompt\na,b", "line 1: two columns are called"),
        ("in.json", '[\n  {"prompt": "a"}\n]', "JSON, not JSONL"),
        ("in.json", '{\n  "prompt": "a"\n}', "JSON, not JSONL"),
        ("in.xlsx", "PK\x03\x04", "save it as CSV"),
        ("in.jsonl", gzip.compress(b"{}"), "end its name with .gz"),
        ("in.jsonl.gz", "{}", "can't read"),
        ("in.parquet", "{}", "not a Parquet file"),
        ("in.parquet", "PAR1 and then cut off", "can't read"),
    ],
)
def test_a_file_that_cant_be_read_is_named_with_the_cause(tmp_path, name, content, words):
    with pytest.raises(ShoalError) as error:
        read(tmp_path, content, name)
    assert (words in str(error.value), str(error.value).count(name) >= 1) == (True, True)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ShoalError, match="a pipe or a device"):
        list(Table(Place.of(tmp_path / "pipe")))


def test_a_column_of_mixed_types_is_text_in_parquet(tmp_path):
    rows = [
        {"n": 1, "x": 1, "mixed": "a", "nested": {"a": [1]}, "none": None, "huge": 10**30},
        {"n": None, "x": 0.5, "mixed": 2, "flag": True},
    ]
    types = ColumnTypes()
    for row in rows:
        types.note(row)
    write_table(tmp_path / "out.parquet", rows, types.schema())
    table = parquet.read_table(tmp_path / "out.parquet")
    assert table.to_pydict() == {
        "n": [1, None],
        "x": [1.0, 0.5],
        "mixed": ["a", "2"],
        "nested": ['{"a":[1]}', None],
        "none": [None, None],
        "huge": [str(10**30), None],
        "flag": [None, True],
    }
    assert table.schema.field("n").type == pa.int64()


def test_jsonl_has_one_line_a_row_for_any_reader(tmp_path):
    rows = [{"text": "a\u2028b\u2029c\x85d\x1ce\n"}]
    write_table(tmp_path / "out.jsonl", rows, None)
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == rows


@pytest.mark.parametrize("title", ["Prompt", "Prompt,", "prompt\n,"])
def test_a_title_that_is_a_columns_name(tmp_path, title):
    assert pairs(read(tmp_path, f"{title}\nid,prompt\n1,hello\n")) == [("1", "hello")]


def test_no_fragment_of_a_broken_cell_passes_for_a_row(tmp_path):
    records = read(tmp_path, 'prompt,id\n"one\nhe said "hi" to me\nthree",1\nok,2\nshort\n')
    assert pairs([each for each in records if not each.problem]) == [("2", "ok"), (None, "short")]


def test_nan_is_an_empty_cell(tmp_path):
    [record] = read(tmp_path, '{"prompt": "a", "seed": NaN}', "in.jsonl")
    assert (record.problem, record.get("seed")) == (None, None)


def test_utf_16_by_name_needs_no_mark(tmp_path):
    content = "id,prompt\n1,é\n".encode("utf-16-le")
    assert pairs(read(tmp_path, content, encoding="utf-16")) == [("1", "é")]
