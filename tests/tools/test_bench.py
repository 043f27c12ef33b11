"""`shoal bench`: its loads, its files and its report."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from shoal import ShoalError
from shoal.tools.bench import RequestTiming, Summary, Workload, measure
from shoal.tools.bench.runner import Load
from shoal.tools.bench.timing import Targets
from shoal.tools.bench.workloads import prompts_from, replay_of
from tests.cluster.helpers import error_line, shoal
from tests.in_process import in_process_cluster

NAME = "<script>alert(1)</script>"
SMALL = ["--requests", 6, "--prompt-tokens", 40, "--new-tokens", 3, "--seed", 1]


@pytest.fixture(scope="module")
def url(tagged_folder):
    with in_process_cluster(tagged_folder) as cluster:
        cluster.start(1, served_model_name=NAME)
        yield str(cluster.http.base_url)


def bench(url, *flags):
    return json.loads(shoal("bench", "--url", url, "--json", *flags).stdout)


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.append(tag)


def test_a_chunks_wait_is_spread_over_its_tokens():
    merged = RequestTiming(0, [1, 1.4, 1.5], [1, 5, 6], {"completion_tokens": 6})
    uncounted = RequestTiming(1, [3, 4], [None, None])
    assert merged.token_gaps() == pytest.approx([0.1] * 5)
    summary = Summary.of("m", [merged, uncounted])
    assert (summary.seconds, summary.output_tokens_per_second) == (4, 2)
    assert summary.time_to_first_token_ms.median == 1500
    assert summary.inter_token_latency_ms.median == pytest.approx(100)
    assert summary.inter_chunk_latency_ms.median == pytest.approx(400)


@pytest.mark.parametrize(
    ("targets", "good"),
    [
        (Targets(1000), 2),
        (Targets(None, 1000), 2),
        (Targets(1000, 1000), 1),
        (Targets(*[9e9] * 3), 3),
    ],
)
def test_goodput_counts_the_requests_that_meet_every_target(targets, good):
    arrivals = [[1, 2], [1, 5], [3, 4]]
    timings = [RequestTiming(0, each, [1, 2]) for each in arrivals] + [RequestTiming(0, refused=1)]
    summary = Summary.of("m", timings, targets)
    assert (summary.goodput_per_second, summary.good_share) == (good / 5, good / 4)
    assert (summary.requests, summary.refused) == (3, 1)


def test_a_rate_gives_poisson_arrivals():
    moments = Load(request_rate=50).schedule(range(2001), seed=0)
    assert (moments[0], moments[-1]) == (0, pytest.approx(40))
    assert np.diff(moments).std() == pytest.approx(1 / 50, rel=0.1)


def test_a_sweep_and_its_report(url, tmp_path):
    loads = ["--concurrency", "1,4", "--request-rate", "20,200", "--ttft", 1e6, "--new-tokens", 30]
    runs = bench(url, *SMALL, *loads, "--html", tmp_path / "report.html")["runs"]
    found = [(run["concurrency"], run["request_rate"]) for run in runs]
    assert found == [(1, 20), (1, 200), (4, 20), (4, 200)]
    # No run gains from the one before, though their prompts are the same.
    counts = {(run["output_tokens"], run["cached_tokens"], run["good_share"]) for run in runs}
    assert counts == {(180, 0, 1)}
    assert runs[0]["seconds"] > 5 / 20

    page = (tmp_path / "report.html").read_text()
    tags = Tags(page).names
    # A run has no gaps to plot if each of its answers came as one chunk.
    gaps = 2 * sum(run["inter_token_latency_ms"] is not None for run in runs)
    assert (tags.count("svg"), tags.count("tr"), tags.count("circle")) == (4, 5, 8 + gaps + 4 + 6)
    assert "script" not in tags
    assert not re.search(r"src=|href=|url\(|@import", page)


def test_refusals_are_counted(tiny_folder):
    with in_process_cluster(tiny_folder) as cluster:
        [replica] = cluster.start(1, max_num_seqs=1, max_queue=0)
        replica.slow_down(0.1)
        url = str(cluster.http.base_url)
        summary = bench(url, *SMALL, "--vocab-size", 200)
        assert (summary["requests"] + summary["refused"], summary["refused"] > 0) == (6, True)
        with pytest.raises(ShoalError, match="refused"):
            measure(url, Workload(6, 6, 4, 4), vocab_size=200)


def test_a_prompt_file(url, tmp_path):
    rows = [
        {"prompt": "Hi"},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"turns": ["Hi", "?"]},
    ]
    file = write_rows(tmp_path / "prompts.jsonl", rows)
    assert bench(url, "--prompts", file, "--new-tokens", 5)["output_tokens"] == 15
    assert [call.prompt() for call in prompts_from(file, None, 1)] == [
        "Hi",
        *[rows[1]["messages"]] * 2,
    ]
    (tmp_path / "prompts.txt").write_text("One, two\n\nThree\n")
    calls = prompts_from(str(tmp_path / "prompts.txt"), None, 1)
    assert [call.prompt() for call in calls] == ["One, two", "Three"]
    with pytest.raises(ShoalError, match="has 3 prompts, and 4 are needed"):
        prompts_from(file, 4, 1)


def test_a_trace_keeps_its_times_lengths_and_prefixes(url, tmp_path):
    rows = [(1000, 1200, 8, [0, 1, 2]), (3000, 1100, 4, [0, 1, 3]), (3000, 99_000, 4, [0])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    file = write_rows(tmp_path / "trace.jsonl", [dict(zip(keys, row, strict=True)) for row in rows])
    found = bench(url, "--trace", file, "--trace-scale", 0.25, "--trace-speed", 4)
    counts = [found[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")]
    assert (counts, found["skipped"], found["seconds"] > 0.5) == ([575, 256, 3], 1, True)

    write_rows(tmp_path / "trace.jsonl", [{"timestamp": 0, "input_length": 5}])
    with pytest.raises(ShoalError, match="line 1: output_length"):
        replay_of(file, None, 1, 200)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--request-rate", "1,0"], "numbers above 0"),
        (["--trace", "a", "--request-rate", 1], "can't be combined with --trace"),
        (["--html", "absent/report.html"], "its folder doesn't exist"),
    ],
)
def test_bad_flags(url, flags, words):
    assert words in error_line("bench", "--url", url, *flags)
