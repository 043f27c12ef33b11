"""Starting, failing and stopping `shoal serve` on its own cluster."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from shoal import SamplingParams
from shoal.tools.local_server import free_port, local_server
from tests.cluster.helpers import error_line, eventually, family, replicas, shoal, survivors
from tests.gpu.plugins import WITH_PLUGIN
from tests.tiny import edit_json


def test_nothing_leaves_the_machine_and_the_api_is_on_loopback(server, http, outbound_log):
    http.post("/v1/completions", json={"prompt": "Hi"}).raise_for_status()
    assert outbound_log.read_text() == ""
    sockets = [c for process in family(server.process.pid) for c in process.net_connections()]
    assert {c.raddr.ip.removeprefix("::ffff:") for c in sockets if c.raddr} <= {"127.0.0.1", "::1"}
    listeners = [c.laddr for c in sockets if c.status == psutil.CONN_LISTEN]
    assert [each.ip for each in listeners if each.port == http.base_url.port] == ["127.0.0.1"]
    # Serve opens one token-protected gRPC port in the gateway and one in the replica.
    assert len([each for each in listeners if "127.0.0.1" not in each.ip]) <= 2


def test_only_the_replica_and_the_command_load_torch(server, http):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    json_only = {"response_format": {"type": "json_object"}}
    http.post("/v1/chat/completions", json=chat | json_only).raise_for_status()
    with_torch = {
        process.pid
        for process in family(server.process.pid)
        if any("libtorch" in mapped.path for mapped in process.memory_maps())
    }
    assert with_torch == {server.process.pid, replicas(server.url)[0]["ranks"][0]["pid"]}


def test_ray_runs_no_dashboard_and_no_monitors(server):
    commands = [" ".join(process.cmdline()) for process in family(server.process.pid)]
    assert any("gcs_server" in command for command in commands)
    assert not [each for each in commands if re.search(r"(dashboard|monitor)\.py", each)]


def test_a_port_in_use(http, tiny_folder):
    port = http.base_url.port
    assert f"port {port}: Address already in use" in error_line(
        "serve", tiny_folder, "--port", port
    )


def test_listening_beyond_loopback_without_a_key_is_warned_of(http, tiny_folder):
    flags = ["--host", "0.0.0.0", "--port", http.base_url.port]  # in use, so it goes no further
    assert "warning: Listening on 0.0.0.0 without" in shoal("serve", tiny_folder, *flags).stderr


def test_bad_models_are_refused_in_one_line(tiny_copy):
    def refusal(model, *flags):
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        return error_line("serve", model, "--port", free_port(), *flags, env=offline)

    assert "'nobody/nothing'" in refusal("nobody/nothing")
    assert "not enough memory" in refusal(tiny_copy, "--kv-cache-tokens", 10**12)
    (tiny_copy / "tokenizer.json").write_text("{")  # found by the gateway, once Ray is up
    assert "can't load the tokenizer" in refusal(tiny_copy)
    os.truncate(tiny_copy / "model.safetensors", 9000)
    assert "truncated" in refusal(tiny_copy)
    edit_json(tiny_copy / "config.json", model_type="mamba")
    assert "'mamba' is not supported" in refusal(tiny_copy)


def test_ctrl_c_while_ray_starts(tiny_folder):
    command = [sys.executable, "-m", "shoal", "serve", tiny_folder, "--port", str(free_port())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, process_group=0) as process:
        eventually(lambda: len(family(process.pid)) >= 4)
        processes = family(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (0, b"")
    assert survivors(processes) == []


SCRIPT = """
import subprocess, sys, time
from shoal import LLM

llm = LLM(sys.argv[1], tp=2)
subprocess.Popen(["sleep", "600"])  # the script's own, and no part of the cluster
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("command", "awaited"),
    [
        ("-m shoal serve {model} --port {port}", "ServeReplica"),
        ("-m shoal serve {model} --port {port}", "runtime_env/agent|RuntimeEnvAgent"),
        pytest.param(
            "-m shoal batch {model} --input rows.jsonl --output out.jsonl",
            "ray::BatchReplica",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("script.py {model}", "^sleep", marks=pytest.mark.exhaustive),
    ],
    ids=["serve", "serve as Ray starts", "batch", "LLM"],
)
def test_sigkill_leaves_no_process_and_no_token(tiny_folder, tmp_path, command, awaited):
    def titles():
        with suppress(psutil.Error):
            return {each: " ".join(each.cmdline()) for each in family(driver.pid)}
        return {}

    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "rows.jsonl").write_text('{"prompt": [5], "ignore_eos": true}\n' * 10_000)
    words = command.format(model=tiny_folder, port=free_port()).split()
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=environment) as driver:
        try:
            processes = eventually(
                lambda: re.search(awaited, "\n".join((found := titles()).values()), re.M) and found
            )
            [gcs] = [each for each in processes if each.name() == "gcs_server"]
            token = Path(gcs.environ()["HOME"]) / ".ray/auth_token"
            assert token.exists()
        finally:
            driver.kill()
    own = [each for each, title in processes.items() if title.startswith("sleep")]
    try:
        eventually(lambda: survivors(processes) == own, 30)  # the agents give up after a minute
        assert not token.exists()
    finally:
        for process in survivors(processes):
            process.kill()


@pytest.mark.exhaustive
def test_each_replica_takes_one_of_a_plug_ins_accelerators(tiny, tiny_folder):
    environment = os.environ | WITH_PLUGIN
    line = error_line("serve", tiny_folder, "--port", free_port(), "--replicas", 3, env=environment)
    assert "3 devices of type imitation are needed (replicas 3, tp 1, ep 0), and this" in line

    options = {"model": str(tiny_folder), "kernels": "cpu", "replicas": 2, "max_num_seqs": 4}
    with local_server(options, env=environment) as server:
        assert [replica["device"] for replica in replicas(server.url)] == ["imitation"] * 2
        assert replicas(server.url)[0]["ranks"][0]["startup_check"]["verdict"] == "skipped"
        body = {"prompt": [5, 6], "seed": 1, "return_token_ids": True}
        [choice] = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    [expected] = tiny.generate([5, 6], SamplingParams(seed=1, max_tokens=16))
    assert choice["token_ids"] == expected.token_ids
