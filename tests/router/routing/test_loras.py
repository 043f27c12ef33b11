"""LoRA adapters over HTTP, while replicas and gateways come and go."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from shoal import LLM, SamplingParams
from tests.adapters import write_adapter
from tests.cluster.helpers import eventually
from tests.router.routing.test_weight_update import refusal
from tests.tiny import edit_json, random_tokens

PROMPT = random_tokens(40)
BODY = {"prompt": PROMPT, "max_tokens": 30, "ignore_eos": True, "seed": 3, "return_token_ids": True}


@pytest.fixture(scope="module")
def modules(folder, tmp_path_factory):
    model, parent = AutoModelForCausalLM.from_pretrained(folder), tmp_path_factory.mktemp("lora")
    for seed, name in enumerate("ab"):
        write_adapter(model, parent / name, seed)
    return {name: str(parent / name) for name in "ab"}


@pytest.fixture(scope="module")
def expected(folder, modules):
    params, names = SamplingParams(max_tokens=30, ignore_eos=True, seed=3), [None, "a", "b"]
    with LLM(folder, lora_modules=modules) as llm:
        found = [each.token_ids for each in llm.generate([PROMPT] * 3, params, lora=names)]
    assert found[0] != found[1] != found[2]
    return dict(zip(names, found, strict=True))


def complete(http, model):
    reply = http.post("/v1/completions", json=BODY | {"model": model}).raise_for_status().json()
    assert reply["model"] == model
    return reply["choices"][0]["token_ids"]


def load(http, name, path, **more):
    return http.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | more
    )


def unload(http, name):
    return http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def listed(http):
    return {each["id"]: each["parent"] for each in http.get("/v1/models").json()["data"]}


def test_model_chooses_an_adapter(cluster, modules, expected):
    cluster.start(1, lora_modules=modules, served_model_name="base")
    assert listed(cluster.http) == {"base": None, "a": "base", "b": "base"}
    assert cluster.http.get("/v1/models/a").json()["parent"] == "base"
    assert [complete(cluster.http, name) for name in ("base", "a", "b")] == [*expected.values()]
    missing = cluster.http.post("/v1/completions", json=BODY | {"model": "c"})
    assert refusal(missing) == (404, "model: 'c' is not served here; use 'base', 'a', 'b'")
    assert refusal(load(cluster.http, "c", modules["a"]))[1].endswith("--enable-admin")
    assert refusal(unload(cluster.http, "a"))[0] == 404


def test_it_does_in_every_protocol(cluster, tagged_folder, tmp_path):
    write_adapter(AutoModelForCausalLM.from_pretrained(tagged_folder), tmp_path)
    [replica] = cluster.start(1, model=str(tagged_folder), lora_modules={"b": tmp_path})
    messages = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    bodies = {"chat/completions": messages, "messages": messages}
    for route, body in (bodies | {"responses": {"input": "Hi", "max_output_tokens": 16}}).items():
        reply = cluster.http.post(f"/v1/{route}", json=body | {"model": "b", "store": False})
        assert reply.json()["model"] == replica._last_request.lora.name == "b"


def test_each_adapter_stays_on_its_replica(cluster, modules):
    cluster.start(2, lora_modules=modules, max_loras=1)
    for name in "abbaabaabb":
        complete(cluster.http, name)
        assert [name] in cluster.states("loras").values()
    assert sorted(cluster.states("served").values()) == [5, 5]
    assert sorted(cluster.states("loras").values()) == [["a"], ["b"]]
    for _ in range(4):
        complete(cluster.http, "a")
    assert sorted(cluster.states("served").values()) == [5, 9]


def test_loading_and_unloading_reach_every_gateway(cluster, modules, expected):
    cluster.start(2, lora_modules={"a": modules["a"]}, enable_admin=True, served_model_name="base")
    first, second = cluster.http, cluster.add_gateway()
    assert load(first, "org/new one", modules["b"]).json()["digest"].startswith("sha256:")
    assert complete(second, "org/new one") == expected["b"]
    assert "set load_inplace" in refusal(load(second, "a", modules["b"]))[1]
    load(second, "a", modules["b"], load_inplace=True).raise_for_status()
    assert complete(second, "a") == expected["b"]
    eventually(lambda: complete(first, "a") == expected["b"], 20)

    for name in ("a", "org/new one"):
        unload(first, name).raise_for_status()
        assert first.post("/v1/completions", json=BODY | {"model": name}).status_code == 404
    assert listed(second) == listed(cluster.add_gateway()) == {"base": None}
    assert refusal(unload(second, "a")) == (404, "lora_name: no adapter is called 'a'")


def test_a_stream_goes_on_with_its_adapter_on_a_replica_that_is_new(cluster, modules, expected):
    [replica] = cluster.start(1, max_loras=2, enable_admin=True)
    load(cluster.http, "a", modules["a"]).raise_for_status()
    complete(cluster.http, "a")
    cluster.add_replica()
    eventually(lambda: len(cluster.states("id")) == 2, 20)
    replica.die_at(55)
    assert complete(cluster.http, "a") == expected["a"]
    assert cluster.states("loras") == {"r1": ["a"]}


def test_a_new_replica_never_answers_from_files_that_have_changed(cluster, modules, tmp_path):
    [replica] = cluster.start(1, max_loras=2, enable_admin=True)
    load(cluster.http, "a", shutil.copytree(modules["a"], tmp_path / "a")).raise_for_status()
    shutil.copytree(modules["b"], tmp_path / "a", dirs_exist_ok=True)
    replica.die()
    cluster.add_replica()
    status, message = refusal(cluster.http.post("/v1/completions", json=BODY | {"model": "a"}))
    assert (status, "have changed since it was loaded" in message) == (500, True)
    assert cluster.http.post("/v1/completions", json=BODY).status_code == 200


def test_requests_go_where_the_configured_files_are_as_they_were(
    cluster, modules, expected, tmp_path
):
    live = shutil.copytree(modules["a"], tmp_path / "a")
    cluster.start(1, lora_modules={"a": live}, routing="round_robin")
    shutil.copytree(modules["b"], live, dirs_exist_ok=True)
    cluster.add_replica()
    eventually(lambda: len(cluster.states("id")) == 2, 20)
    assert [complete(cluster.http, "a") for _ in range(2)] == [expected["a"]] * 2


def test_a_new_path_in_the_config_prevails_over_an_old_change(cluster, modules, expected):
    [old] = cluster.start(1, lora_modules={"a": modules["a"]}, enable_admin=True)
    unload(cluster.http, "a").raise_for_status()
    old.die()
    cluster.add_replica(lora_modules={"a": modules["b"]})
    eventually(lambda: "a" in listed(cluster.http), 20)
    assert complete(cluster.http, "a") == expected["b"]
    assert cluster.registries[0].lora_changes("another revision") == []


def test_a_bad_load_is_a_400_that_names_the_cause(cluster, folder, modules, tmp_path):
    cluster.start(1, max_loras=1, max_lora_rank=8, enable_admin=True, served_model_name="base")
    dora = shutil.copytree(modules["a"], tmp_path / "dora")
    edit_json(dora / "adapter_config.json", use_dora=True)
    write_adapter(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "wide", r=9)
    causes = {
        ("x", dora): "DoRA is not supported",
        ("x", tmp_path / "wide"): "has rank 9, but max_lora_rank is 8",
        ("x", tmp_path / "gone"): "is missing on",
        ("x", folder): "adapter_config.json",
        ("x", "/" + "a" * 300): "name too long",
        ("x", "relative"): "absolute path",
        ("base", modules["a"]): "is a model's name",
        ("", modules["a"]): "lora_name",
        ("a\nb", modules["a"]): "must be printable",
    }
    for arguments, cause in causes.items():
        status, message = refusal(load(cluster.http, *arguments))
        assert (status, cause in message) == (400, True), message
    assert listed(cluster.http) == {"base": None}
    body = {"lora_name": "x", "lora_path": modules["a"]}
    origin = {"origin": str(cluster.http.base_url).rstrip("/")}
    assert cluster.http.post("/v1/load_lora_adapter", json=body, headers=origin).status_code == 403


def test_a_model_without_slots_says_what_it_needs(cluster, modules):
    cluster.start(1, enable_admin=True)
    assert refusal(load(cluster.http, "a", modules["a"]))[1].endswith("give it --max-loras")
