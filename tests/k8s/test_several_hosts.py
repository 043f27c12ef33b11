"""The overlays that span workers, on real Ray nodes. A tiny model on the CPU stands in."""

import httpx
import pytest
import torch
import yaml

from shoal import LLM, SamplingParams
from tests.cluster.helpers import eventually
from tests.k8s.pods import Cluster
from tests.k8s.rendered import spec_of
from tests.tiny import random_tokens, reference_logits, write_llama

PROMPT = random_tokens(2500)
BODY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def alone(folder):
    """The logprobs of one worker's answer."""
    params = SamplingParams(**{key: BODY[key] for key in BODY.keys() - {"prompt"}})
    [output] = LLM(str(folder)).generate([PROMPT], params)
    return [each.logprob for each in output.logprobs]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With two workers of two cores each."""
    with Cluster(spec_of("cpu"), tmp_path_factory.mktemp("pods")) as cluster:
        cluster.workers = [cluster.add_worker() for _ in range(2)]
        yield cluster


def deploy(cluster, overlay, folder, **changes):
    """Returns the replicas, as /status has them."""
    cluster.dashboard.delete("/serve/applications/").raise_for_status()
    eventually(lambda: not cluster.dashboard.get("/serve/applications/").json()["applications"])
    config = yaml.safe_load(spec_of(overlay)["serveConfigV2"])
    small = {"max_model_len": 4096, "kv_cache_tokens": 8192, "kv_store_memory": "64MiB"}
    config["applications"][0]["args"] |= {"model": str(folder), "device": "cpu"} | small | changes
    cluster.deploy(yaml.safe_dump(config))
    eventually(cluster.is_running, seconds=300)
    return httpx.get(f"{cluster.url}/status").json()["replicas"]


def complete(cluster, **changes):
    reply = httpx.post(f"{cluster.url}/v1/completions", json=BODY | changes, timeout=120)
    return reply.raise_for_status().json()["choices"][0]


def logprobs(cluster, **changes):
    return complete(cluster, **changes)["logprobs"]["token_logprobs"]


def test_two_stages_on_two_hosts_give_the_bits_of_one(cluster, folder, alone):
    [replica] = deploy(cluster, "pipeline", folder, tp=1, threads=2)
    assert len({rank["node"] for rank in replica["ranks"]}) == 2
    assert logprobs(cluster) == alone


def test_a_stages_ranks_share_a_host_and_match_transformers(cluster, folder):
    [replica] = deploy(cluster, "pipeline", folder, tp=2, threads=1)
    nodes = [rank["node"] for rank in replica["ranks"]]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    choice = complete(cluster, prompt_logprobs=0, return_token_ids=True)
    scored = zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True)
    ours = [each[str(token)]["logprob"] for token, each in scored]
    ours = torch.tensor(ours + choice["logprobs"]["token_logprobs"])
    tokens = PROMPT + choice["token_ids"]
    theirs = reference_logits(folder, tokens[:-1]).log_softmax(-1)[range(len(ours)), tokens[1:]]
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0.005)


def test_split_prefill_crosses_hosts_and_outlives_its_prefill_pod(cluster, folder, alone):
    deploy(cluster, "split-prefill", folder, threads=2)

    def by_role():
        replicas = httpx.get(f"{cluster.url}/status").json()["replicas"]
        return len(replicas) == 2 and {each["role"]: each for each in replicas}

    roles = eventually(by_role)
    assert roles["prefill"]["ranks"][0]["node"] != roles["decode"]["ranks"][0]["node"]
    assert logprobs(cluster) == alone
    eventually(lambda: by_role()["decode"]["remote_prefills"] == 1)

    [prefiller] = cluster.application()["deployments"]["PrefillReplica"]["replicas"]
    next(pod for pod in cluster.workers if pod.address == prefiller["node_ip"]).kill()
    assert logprobs(cluster, cache_salt="afresh") == alone
