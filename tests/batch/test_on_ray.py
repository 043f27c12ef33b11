"""Real jobs on real clusters, with their processes killed."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from shoal import LLM, SamplingParams
from shoal.batch.parts import Parts
from shoal.cluster.ray_environment import local_cluster_environment
from shoal.io.storage_path import StoragePath
from shoal.tools.local_server import free_port
from tests.batch.harness import read_jsonl, request
from tests.cluster.helpers import eventually, family, guarded_environment, survivors
from tests.tiny import write_llama

RAY = Path(sys.executable).with_name("ray")
ROWS, TOKENS = 64, 60
DISTINCT = 7  # of the rows, which repeat
# `shoal`, but it commits sooner, so that a short job can be caught midway.
DRIVER = """
from shoal.batch import committer
from shoal.cli import main
committer.COMMIT_SECONDS = 0.2
main()
"""
# `ray start` adds no node to a cluster that is kept to loopback.
SECOND_NODE = """
import signal, sys
from ray._private import node, parameter
sizes = {"num_cpus": 1, "object_store_memory": 100_000_000, "dashboard_agent_listen_port": 0}
kept = node.Node(parameter.RayParams(gcs_address=sys.argv[1], **sizes))
signal.pause()
"""


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in family(process.pid):
            with suppress(psutil.NoSuchProcess):
                each.kill()


class Cluster:
    """Each node has one CPU, and so takes one replica."""

    def __init__(self, home, stack):
        self.environment = os.environ | local_cluster_environment(Path(home))
        self.address, self.jobs_port = f"127.0.0.1:{(port := free_port())}", free_port()
        flags = [f"--port={port}", f"--dashboard-port={self.jobs_port}", f"--temp-dir={home}"]
        flags += [
            "--num-cpus=1",
            "--object-store-memory=100000000",
            "--dashboard-agent-listen-port=0",
        ]
        self.head = stack.enter_context(self._run(RAY, "start", "--head", "--block", *flags))
        eventually((Path(home) / "ray_current_cluster").exists)

    def second_node(self):
        return self._run(sys.executable, "-c", SECOND_NODE, self.address)

    def _run(self, *command):
        return running(*command, env=self.environment, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, ExitStack() as stack:
        yield Cluster(home, stack)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Slow enough for a job to be caught midway."""
    sizes = {"hidden_size": 600, "vocab_size": 20_000, "head_dim": 10}
    return write_llama(tmp_path_factory.mktemp("slow"), **sizes)


class Job:
    def __init__(self, model, folder):
        body = {"max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True}
        seeds = (n % DISTINCT for n in range(ROWS))
        rows = [request(f"r{n}", prompt=[5 + s], seed=s, **body) for n, s in enumerate(seeds)]
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
        self.model, self.output = model, folder / "out.jsonl"
        self.arguments = ["batch", model, "--input", folder / "in.jsonl", "--output", self.output]
        self.arguments += ["--json", "--max-num-seqs", 2, "--kv-cache-tokens", 1024]

    def start(self, environment, *flags):
        command = [sys.executable, "-c", DRIVER, *self.arguments, *flags]
        return running(*command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def committed(self):
        entries = Parts(StoragePath.of(self.output)).entries()
        return {entry.index: json.loads(bytes(entry.result)) for entry in entries}

    def wait_for_a_commit(self, driver):
        before = len(self.committed())
        eventually(lambda: driver.poll() is not None or len(self.committed()) > before)
        assert driver.poll() is None, driver.communicate()

    def answers(self):
        rows = read_jsonl(self.output)
        return [row["response"]["body"]["choices"][0]["token_ids"] for row in rows]

    def check_answers(self):
        seeds = range(DISTINCT)
        settings = [SamplingParams(seed=s, max_tokens=TOKENS, ignore_eos=True) for s in seeds]
        with LLM(self.model) as llm:
            expected = llm.generate([[5 + s] for s in seeds], settings)
        assert self.answers() == [expected[n % DISTINCT].token_ids for n in range(ROWS)]
        assert not self.output.with_suffix(".jsonl.parts").exists()


@pytest.fixture
def job(model, tmp_path):
    return Job(model, tmp_path)


def actors(parent, kind):
    """Ray names a process after its actor and the method that it is in."""
    found = []
    for process in family(parent.pid):
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith(f"ray::{kind}")
    return found


def summary_of(driver):
    output, errors = driver.communicate(timeout=300)
    assert driver.returncode == 0, errors
    return json.loads(output)


def test_a_killed_driver_is_continued_under_ray_job_submit(job, cluster, tmp_path):
    with job.start(guarded_environment(outbound := tmp_path / "outbound.log")) as driver:
        job.wait_for_a_commit(driver)
        processes, [worker] = family(driver.pid), actors(driver, "BatchReplica")
        driver.kill()
        eventually(lambda: not survivors([worker]))
        for agent in survivors(processes):  # Ray's own would linger for a minute
            kill(agent)
    finished = job.committed()
    assert (job.output.exists(), outbound.read_text()) == (False, "")

    submit = [RAY, "job", "submit", f"--address=http://127.0.0.1:{cluster.jobs_port}", "--"]
    command = list(map(str, [*submit, RAY.with_name("shoal"), *job.arguments]))
    log = subprocess.run(command, env=cluster.environment, capture_output=True, text=True)
    assert log.returncode == 0, log
    assert f"{len(finished)} of {ROWS} rows" in log.stdout
    [summary] = [json.loads(line) for line in log.stdout.splitlines() if line.startswith("{")]
    assert summary["resumed"] == len(finished) < ROWS
    assert summary["completion_tokens"] == (ROWS - len(finished)) * TOKENS
    rows = read_jsonl(job.output)
    assert {index: rows[index] for index in finished} == finished  # to the second of their making
    job.check_answers()


def test_a_job_outlives_a_node_and_then_a_worker(job, cluster):
    with (
        cluster.second_node() as node,
        job.start(cluster.environment, "--address", cluster.address, "--replicas", 2) as driver,
    ):
        here, there = (
            partial(actors, each, "BatchReplica.process") for each in (cluster.head, node)
        )
        eventually(lambda: here() or there())
        for replica in (early := here()):  # or it could finish the job before the other has loaded
            replica.suspend()
        eventually(there)
        kill(node)
        for replica in early:
            replica.resume()
        job.wait_for_a_commit(driver)
        [worker] = actors(cluster.head, "BatchReplica")
        worker.kill()
        summary = summary_of(driver)
    assert (summary["replicas_lost"], summary["completion_tokens"]) == (2, ROWS * TOKENS)
    job.check_answers()


def test_sigterm_commits_and_a_frozen_worker_is_replaced(job, cluster):
    with job.start(cluster.environment, "--address", cluster.address) as driver:
        job.wait_for_a_commit(driver)
        driver.terminate()
        assert "The same command continues" in driver.communicate()[1]
    eventually(lambda: not actors(cluster.head, "BatchReplica"))
    flags = ["--address", cluster.address, "--stall-timeout", 3]
    with job.start(cluster.environment, *flags) as driver:
        eventually(lambda: actors(cluster.head, "BatchReplica.process"))[0].send_signal(
            signal.SIGSTOP
        )
        assert summary_of(driver)["replicas_lost"] == 1
    job.check_answers()


def test_a_job_on_two_ranks_outlives_one(job):
    with job.start(os.environ, "--tp", 2) as driver:
        job.wait_for_a_commit(driver)
        actors(driver, "Rank")[0].kill()
        assert summary_of(driver)["replicas_lost"] == 1
    answers = job.answers()  # the rows repeat, so those after the loss must match those before it
    assert answers == [answers[n % DISTINCT] for n in range(ROWS)]
    assert len(set(map(tuple, answers))) == DISTINCT
