"""Pipelines of real Ray actors give the bits of a single stage."""

import os
import re
import signal
import time
from collections import defaultdict
from functools import cache, partial
from unittest import mock

import psutil
import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError
from shoal.actors.ray_workers import bundle_of_each_worker
from shoal.cluster.app import assemble
from shoal.cluster.placement import group_bundles
from shoal.config import EngineConfig, ServeConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import Request
from shoal.errors import GroupError
from tests.adapters import write_adapter
from tests.cluster.helpers import eventually, survivors
from tests.distributed.probes import pool_bytes, sleep_on_later_stages
from tests.encoders import write_base_model, write_modules
from tests.engine.test_model_runner import bits, varied_requests
from tests.models import vision_zoo
from tests.models.settings import FAMILIES, VARIANTS
from tests.models.zoo import build, nearest_reference, save
from tests.tiny import logit_error, random_tokens, write_fine_tune, write_llama

PROMPT = random_tokens(45)
CHUNKED = {"max_num_batched_tokens": 16, "kv_cache_tokens": 8192}
# Its last two layers read the two before them, so a stage can begin only before those.
LONGER_GEMMA = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
USUAL = ("gemma4", "qwen4_moe", "nemotron_h", "deepseek_v4")


def some(names, usual):
    return [n if n in usual else pytest.param(n, marks=pytest.mark.exhaustive) for n in names]


def single(folder, **options):
    return LLM(folder, **{"kv_cache_tokens": 8192, "threads": 1} | options)


def check_footprints(llm):
    """The pools that the workers really have are the planned ones."""
    found = llm._engine._call(lambda engine: engine.executor.collective_rpc(pool_bytes))
    assert found == pytest.approx([member.kv_pool_bytes for member in llm.members], rel=0.01)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(name, **changes):
        changes |= LONGER_GEMMA if name == "gemma4" else {}
        return save(name, build(name, **changes), tmp_path_factory.mktemp("model"))

    return write


@pytest.mark.parametrize("name", some(FAMILIES | VARIANTS, USUAL))
def test_two_stages_give_the_bits_of_one(spread, folder_of, name):
    one, two = single(folder_of(name)), spread(folder_of(name), pp=2, **CHUNKED)
    requests = varied_requests(9, longest=40)
    expected = bits(one.generate(*requests))
    assert bits(two.generate(*requests)) == expected
    assert bits(two.generate(*requests)) == expected  # from the cache
    assert torch.equal(two.logits(PROMPT), one.logits(PROMPT))
    check_footprints(two)
    if load := one.expert_load():
        assert [each.layer for each in two.expert_load().layers] == [e.layer for e in load.layers]
        assert len({sum(layer.tokens) for layer in two.expert_load().layers}) == 1


@pytest.mark.parametrize(
    "options", [{"kv_cache_tokens": 45, "page_size": 3}, {"kv_cache": "static"}], ids=str
)
def test_a_full_cache_changes_no_bit(spread, folder_of, options):
    folder, requests = folder_of("qwen3_moe"), varied_requests(24)
    llm = spread(folder, pp=2, max_num_batched_tokens=8, **options)
    assert bits(llm.generate(*requests)) == bits(single(folder).generate(*requests))
    assert (llm.stats().preemptions > 0, llm.stats().kv_pages_used) == ("page_size" in options, 0)


def test_each_stage_holds_its_own_layers_and_their_cache(spread, tmp_path):
    folder = write_llama(tmp_path, num_hidden_layers=4)
    [whole] = single(folder, kv_cache_tokens=1024).members
    first, last = spread(folder, pp=2, pp_layers="3,1").members
    assert (first.name, last.name, last.collectives) == ("stage 0", "stage 1", "shared memory")
    assert first.weight_bytes + last.weight_bytes == whole.weight_bytes
    assert (first.kv_pool_bytes, last.kv_pool_bytes) == tuple(
        whole.kv_pool_bytes * layers // 4 for layers in (3, 1)
    )


def steps_in_flight(engine, requests):
    """After each step that was started: its chunks' lengths, and how many steps were in flight."""
    seen, execute = [], engine.executor.execute

    def note(plan, sampled):
        seen.append((plan.counts, len(engine._started) + 1))
        return execute(plan, sampled)

    engine.executor.execute = note
    for request in requests:
        engine.add(request)
    list(engine.run())
    del engine.executor.execute
    return seen


def test_both_stages_always_have_a_step(spread, folder_of):
    engine = spread(folder_of("mistral"), pp=2, **CHUNKED)._engine
    long = [Request("long", random_tokens(80), 1)]
    assert engine._call(partial(steps_in_flight, requests=long)) == [([16], 1)] + [([16], 2)] * 4
    streams = [Request(str(index), [index], 10) for index in range(7)]
    seen = engine._call(partial(steps_in_flight, requests=streams))
    assert [(len(counts), depth) for counts, depth in seen[3:-2]] == [(4, 2), (3, 2)] * 7 + [(4, 2)]


def test_an_abandoned_stream_leaves_nothing_in_the_pipeline(spread, folder_of):
    def abandon(engine):
        engine.add(Request("left", random_tokens(80, seed=1), 1))
        engine.step()
        engine.abort("left")
        return engine.logits(PROMPT)

    llm = spread(folder_of("mistral"), pp=2, **CHUNKED)
    assert torch.equal(llm._engine._call(abandon), single(folder_of("mistral")).logits(PROMPT))


@pytest.mark.parametrize("name", some(sorted(vision_zoo.MODELS.keys() - {"gemma4"}), ["qwen3_5"]))
def test_images(spread, tmp_path, name):
    vision_zoo.save(name, tmp_path)
    prompt, images = vision_zoo.prompt_with_images(name)
    logits = partial(Engine.logits, prompt=prompt, images=images)
    ours = spread(tmp_path, pp=2, **CHUNKED)._engine._call(logits)
    assert torch.equal(ours, logits(single(tmp_path)._engine))


@pytest.mark.parametrize("ep", some([0, 2], [0]))
def test_adapters_and_a_weight_update(spread, tmp_path, ep):
    folder = save("qwen3_moe", model := build("qwen3_moe"), tmp_path / "model")
    write_adapter(model, tmp_path / "all", target_modules="all-linear")
    write_adapter(model, tmp_path / "last", target_modules=["layers.1.self_attn.q_proj"])
    options = {"lora_modules": {name: tmp_path / name for name in ("all", "last")}}
    one, two = single(folder, **options), spread(folder, pp=2, ep=ep, **options)
    before = two.logits(PROMPT)
    for llm in (one, two):
        llm.update_weights(write_fine_tune(folder, tmp_path / f"new {llm is one}"))
    found = [two.logits(PROMPT, lora=name) for name in (None, "all", "last")]
    assert not any(map(torch.equal, found, [before, found[0], found[0]]))
    assert all(map(torch.equal, found, (one.logits(PROMPT, lora=n) for n in (None, "all", "last"))))


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_embeddings(spread, tmp_path, model_type):
    write_base_model(tmp_path, model_type)
    write_modules(tmp_path, {"pooling_mode": "mean" if model_type == "bert" else "lasttoken"})
    inputs = [random_tokens(count) for count in (40, 1, 9, 30)]
    llm = spread(tmp_path, pp=2, max_num_batched_tokens=16)
    assert torch.equal(llm.embed(inputs), single(tmp_path).embed(inputs))


@pytest.mark.parametrize("name", some(["mistral", "qwen3_next"], ["mistral"]))
def test_speculation_serves_a_lone_stream(spread, folder_of, name):
    folder, params = folder_of(name), SamplingParams(max_tokens=40, seed=1, logprobs=1)
    speculate = str(folder) if name == "mistral" else "ngram"  # a draft model can't be a hybrid
    llm, one = spread(folder, pp=2, speculate=speculate, **CHUNKED), single(folder)
    if speculate == "ngram":
        params = params.model_copy(update={"allowed_token_ids": [5, 6]})  # so that they recur
    for prompts in ([PROMPT], [PROMPT, PROMPT[5:]]):
        assert bits(llm.generate(prompts, params)) == bits(one.generate(prompts, params))
    assert llm.stats().accepted_tokens > 0


def test_a_grammar(spread, tagged_folder):
    params = SamplingParams(max_tokens=12, seed=1, n=3, logprobs=1, regex="[a-f]{9}")
    results = spread(tagged_folder, pp=2).generate("Hello", params)
    assert bits(results) == bits(single(tagged_folder).generate("Hello", params))
    assert all(re.fullmatch("[a-f]{9}", result.text) for result in results)


def test_hooks_see_every_stage(spread, folder_of):
    seen = defaultdict(list)
    for llm in (single(folder_of("mistral")), spread(folder_of("mistral"), pp=2)):
        with llm.hooks.register("*", lambda name, x: seen[name].append(x.clone())):
            llm.logits(PROMPT)
    assert {"model.layers.0", "model.layers.1.mlp", "model.norm", "lm_head"} < seen.keys()
    assert all(torch.equal(*pair) for pair in seen.values())


@pytest.mark.exhaustive
def test_the_real_smollm_follows_a_grammar(spread, smollm, smollm_folder):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    params = SamplingParams(max_tokens=12, seed=1, n=2, logprobs=1, json_schema=schema)
    results = spread(smollm_folder, pp=2).generate("A capital, in JSON: ", params)
    assert bits(results) == bits(smollm.generate("A capital, in JSON: ", params))
    assert all('"city"' in result.text for result in results)


def frozen_within(engine, pid):
    """The error for a stage that sleeps for long, and then for one that is stopped."""
    engine.executor.broadcast(sleep_on_later_stages)
    time.sleep(1.4)
    busy = engine.executor.find_frozen(1)
    os.kill(pid, signal.SIGSTOP)
    return busy, eventually(lambda: engine.executor.find_frozen(1), seconds=5)


def test_a_frozen_stage_is_told_from_a_busy_one_and_blamed(spread, folder_of):
    with spread(folder_of("mistral"), pp=2, collective_timeout=3) as llm:
        group = [psutil.Process(member.pid) for member in llm.members]
        busy, frozen = llm._engine._call(partial(frozen_within, pid=group[1].pid))
        assert (busy, str(frozen)) == (None, "stage 1 froze: no heartbeat for 1 s")
        with pytest.raises(GroupError, match=r"stage 1 hung: .*timed out"):
            llm.logits([5])
        eventually(lambda: not survivors(group))


@pytest.mark.exhaustive
def test_a_dead_stage_is_blamed(spread, folder_of):
    with spread(folder_of("mistral"), pp=2) as llm:
        group = [psutil.Process(member.pid) for member in llm.members]
        group[1].kill()
        with pytest.raises(GroupError, match="stage 1 died"):
            llm.logits(PROMPT)
        eventually(lambda: not survivors(group))


@pytest.mark.parametrize(
    ("gpus", "sizes", "places"),
    [
        ([3, 3], [2, 2, 1, 1], [0, 0, 1, 1, 2, 3]),  # which packing alone would divide 3 and 1
        ([1] * 6, [1] * 6, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_stages_ranks_share_a_bundle_if_nodes_have_room(cluster, gpus, sizes, places):
    config, nodes = EngineConfig(model="any", pp=2, tp=2, ep=2), [{"GPU": n} for n in gpus]
    nodes = dict(enumerate(nodes))
    with mock.patch("shoal.ray_compat.total_resources_per_node", return_value=nodes):
        bundles = group_bundles(config, [{"GPU": 1}] * 6)
    assert [bundle["GPU"] for bundle in bundles] == sizes
    assert bundle_of_each_worker(config, bundles, "abcdef"[: len(bundles)]) == places


@pytest.mark.parametrize(("replicas", "sizes"), [(1, [2, 2]), (2, [1] * 4)])
def test_a_servers_stages_get_a_bundle_each_if_all_its_replicas_fit_so(cluster, replicas, sizes):
    config = ServeConfig(model="any", pp=2, tp=2, replicas=replicas)
    nodes = dict(enumerate({"CPU": n} for n in (3, 3, 1, 1)))
    with mock.patch("shoal.ray_compat.total_resources_per_node", return_value=nodes):
        application = assemble([config], [[{"CPU": 1}] * 4], listen=False)
    options = application._bound_deployment.init_args[-1]._bound_deployment._replica_config
    assert [bundle["CPU"] for bundle in options.placement_group_bundles] == sizes
    assert options.ray_actor_options["num_cpus"] == 1


def test_scattered_bundles_go_to_the_stages_node_by_node():
    config = EngineConfig(model="any", pp=2, tp=2)
    assert bundle_of_each_worker(config, [{"GPU": 1}] * 4, "abba") == [0, 3, 1, 2]


@pytest.mark.parametrize(
    "shape",
    [
        {"hosts": 2, "pp": 2, "tp": 2},
        {"hosts": 2, "pp": 2, "ep": 2},  # on the same actors
        *(
            pytest.param(shape, marks=pytest.mark.exhaustive)
            for shape in [
                {"pp": 2, "tp": 2},
                {"pp": 2, "ep": 2},
                {"pp": 4},
                {"hosts": 2, "pp": 3},
                {"pp": 2, "tp": 2, "ep": 4},
            ]
        ),
    ],
    ids=str,
)
def test_other_shapes_match_transformers(spread, tmp_path, shape):
    folder = save("qwen3_moe", model := build("qwen3_moe", num_hidden_layers=4), tmp_path)
    llm, requests = spread(folder, **shape, **CHUNKED), varied_requests(8)
    ours = llm.logits(PROMPT)
    assert logit_error(ours, nearest_reference(model, PROMPT, ours)) < 0.005
    alone = [llm.reset_cache() or llm.generate(*pair)[0] for pair in zip(*requests, strict=True)]
    assert bits(llm.generate(*requests)) == bits(alone)
    assert len({member.node for member in llm.members}) == shape.get("hosts", 1)


@pytest.mark.exhaustive
def test_a_long_pipeline_that_is_full_can_wait_and_answer_calls(spread, tmp_path):
    def pause(engine):
        engine.add(Request("long", random_tokens(90), 1))
        for _ in range(4):
            engine.step()
        time.sleep(4)
        routed = [sum(layer.tokens) for layer in engine.expert_load().layers]
        return routed, [token for news in engine.run() for each in news for token in each.token_ids]

    folder = save("qwen3_moe", build("qwen3_moe", num_hidden_layers=4), tmp_path)
    ours = spread(folder, pp=4, collective_timeout=3, **CHUNKED)._engine._call(pause)
    assert ours == pause(single(folder, **CHUNKED)._engine)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mistral", {"pp": 3}, "pp is 3, but the model has only 2 layers"),
        ("mistral", {"pp_layers": "1,1"}, "pp_layers has 2 stages, but pp is 1"),
        ("mistral", {"pp": 2, "pp_layers": "1,2"}, "adds up to 3, but the model has 2 layers"),
        ("mixtral", {"pp": 2, "ep": 1}, "ep is 1, but must be a multiple of pp"),
        ("mixtral", {"pp": 2, "redundant_experts": 1}, "redundant_experts can't be used with pp"),
        ("gemma4", {"pp": 4}, "at most 3 stages, since some layers use an earlier layer's cache"),
        ("gemma4", {"pp": 2, "pp_layers": "3,3"}, "layer 4 uses the cache of layer 2; .* 0, 1, 2"),
        ("glm_moe_dsa", {"pp": 2, "pp_layers": "1,3"}, "a stage may begin at 0, 2"),
    ],
)
def test_pipelines_that_cannot_be(folder_of, name, options, message):
    with pytest.raises(ShoalError, match=message):
        EngineSpec.resolve(EngineConfig(model=str(folder_of(name)), **options))
