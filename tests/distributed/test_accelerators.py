"""Workers on the imitation accelerator, as real processes over Gloo."""

import gc
import importlib
import inspect
import logging
import os
from collections import defaultdict
from functools import cache
from itertools import chain
from unittest import mock

import pytest
import torch

from shoal import LLM
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.executor.peer_devices import own_device, show_peers
from shoal.engine.messages import Request, Sampling
from shoal.engine.worker.model_runner import ModelRunner
from shoal.engine.worker.worker import Worker
from shoal.models.layers.expert_map import ExpertMap
from tests.gpu.plugins import PLUGIN
from tests.gpu.workers import running_workers
from tests.models.packers import quantise_checkpoint
from tests.models.zoo import build, save
from tests.tiny import logit_error, random_tokens

FIVE_HEADS = {"num_attention_heads": 5, "num_key_value_heads": 5, "v_head_dim": 16}
DEVICES = "6257"
PROMPT = random_tokens(11)
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_tokens": 512, "threads": 1}


@pytest.fixture(scope="module")
def worker_calls():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PLUGIN)
        yield importlib.import_module("worker_calls")


@pytest.fixture(scope="module")
def executor(worker_calls):
    with running_workers(4, lambda index: {"CUDA_VISIBLE_DEVICES": DEVICES[index]}) as running:
        gc.freeze()  # the imitation looks at every object, each time it counts its memory
        yield running
        gc.unfreeze()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(name, form=None, **changes):
        changes |= FIVE_HEADS if name == "deepseek_v3" else {}
        folder = save(name, build(name, **changes), tmp_path_factory.mktemp("model"))
        if form:
            quantise_checkpoint(folder, form)
        return folder

    return write


@pytest.fixture(scope="module")
def start(executor):
    def start(folder, tp, **options):
        options = SMALL | {"device": "imitation", "kernels": "cpu"} | options
        ep = 4 - tp * options.get("pp", 1)
        config = EngineConfig(model=str(folder), tp=tp, ep=ep, **options)
        return Engine(executor.resolve(config), executor=executor)

    return start


def error(engine, folder):
    return logit_error(engine.logits(PROMPT), LLM(folder, device="cpu").logits(PROMPT))


def test_each_worker_sees_its_own_device_first_and_then_its_peers(executor, worker_calls):
    seen = executor.collective_rpc(worker_calls.visible_devices)
    assert seen == ["6,2,5,7", "2,6,5,7", "5,6,2,7", "7,6,2,5"]


@pytest.mark.parametrize(("before", "after"), [("3", "3,1"), ("3,4", "3,4"), ("", "")])
def test_devices_of_other_hosts_stay_hidden(before, after):
    with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": before}):
        near, far = ({"CUDA_VISIBLE_DEVICES": name} for name in "12")
        show_peers(2, ["a", "b", "a"], [near, far, own_device()])
        assert os.environ["CUDA_VISIBLE_DEVICES"] == after


@pytest.mark.parametrize(
    ("name", "form", "tp", "kernels"),
    [
        *(("deepseek_v3", None, tp, "reference") for tp in (4, 2)),
        ("deepseek_v3", "w8a8", 4, "cpu"),  # its shared expert can't be split by input
        ("qwen3_next", None, 4, "cpu"),  # its shared expert has a gate
        *(("nemotron_h, latent experts", None, tp, "cpu") for tp in (4, 1)),
    ],
)
def test_logits_match_a_single_rank(start, folder_of, name, form, tp, kernels):
    folder = folder_of(name, form)
    assert error(start(folder, tp, kernels=kernels, dtype="float32"), folder) < 0.005


@pytest.mark.parametrize(("tp", "calls"), [(4, {"one shot", "two shots"}), (2, {"one shot"})])
def test_steps_of_every_size_give_the_same_bits(start, folder_of, tp, calls):
    """A long step's sums go in two shots, and its expert actors' rows are gathered."""
    import imitation_peers

    folder, prompt = folder_of("glm4_moe", hidden_size=600), random_tokens(250)
    engine = start(folder, tp, max_num_batched_tokens=256)
    imitation_peers.calls.clear()
    long, short = engine.logits(prompt), engine.logits(prompt[:9])
    assert set(imitation_peers.calls) >= calls
    assert torch.equal(long[:9], short)
    assert logit_error(long, LLM(folder, device="cpu").logits(prompt)) < 0.005


@pytest.fixture
def padded(executor, worker_calls):
    executor.collective_rpc(worker_calls.pad_steps, True)
    yield
    executor.collective_rpc(worker_calls.pad_steps, False)


def answers(engine, count=5):
    for index in range(count):
        sampling = Sampling(seed=index, temperature=1, presence_penalty=index % 2)
        engine.add(Request(str(index), random_tokens(3 + 5 * index, index), 6, sampling))
    tokens = defaultdict(list)
    for update in chain.from_iterable(engine.run()):
        tokens[update.request_id] += update.token_ids
    return tokens


@pytest.mark.parametrize(
    ("name", "tp", "options"),
    [
        ("qwen3_next", 2, {"pp": 2, "dp_attention": True}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("deepseek_v3", 2, {"pp": 2}),
                ("deepseek_v3", 1, {"pp": 2}),  # each stage has an expert actor
                ("gemma3", 1, {"pp": 4}),
                ("deepseek_v3", 4, {"dp_attention": True}),
                ("deepseek_v3", 2, {"dp_attention": True, "speculate": "ngram"}),
                ("qwen3_next", 4, {"dp_attention": True, "speculate": "ngram"}),
                ("deepseek_v4", 2, {"pp": 2, "dp_attention": True}),
            ]
        ),
    ],
    ids=str,
)
def test_stages_and_data_parallel_ranks_replay_graphs(start, folder_of, padded, name, tp, options):
    folder = folder_of(name, **{"num_hidden_layers": 4} if name == "gemma3" else {})
    expected = answers(LLM(folder, device="cpu", dtype="float32")._engine)
    engine = start(folder, tp, max_num_seqs=4, dtype="float32", kv_cache_tokens=4096, **options)
    with mock.patch.object(ModelRunner, "_run_once", side_effect=AssertionError("an eager step")):
        assert answers(engine) == expected
    assert error(engine, folder) < 0.005


def test_redundant_experts_move_and_no_bit_changes(start, executor, folder_of):
    folder = folder_of("mixtral")
    engine = start(folder, 2, redundant_experts=2)
    before = engine.logits(PROMPT)
    executor.collective_rpc(Worker.move_experts, 0, ExpertMap(((4, 2, 0, 3), (1, 0, 2))))
    assert torch.equal(engine.logits(PROMPT), before)
    assert engine.fingerprint != start(folder, 2).fingerprint


def test_a_hook_on_a_shared_expert_sees_its_whole_result(start, executor, worker_calls, folder_of):
    folder, point = folder_of("glm4_moe"), "model.layers.1.mlp.shared_experts.down_proj"
    engine, single = start(folder, 4), LLM(folder, device="cpu")
    plain = single.logits(PROMPT)
    single.hooks.register(point, lambda _, x: x.abs() * 9)
    expected = single.logits(PROMPT)
    executor.collective_rpc(worker_calls.hook, point)
    assert logit_error(engine.logits(PROMPT), expected) < 0.005 < logit_error(plain, expected)


@pytest.fixture(scope="module")
def with_symmetric_memory(start, folder_of):
    engine = start(folder_of("mixtral"), 3)
    assert [w.collectives for w in engine.workers] == ["gloo and symmetric memory"] * 3 + ["gloo"]
    return engine.logits(PROMPT)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("allocation", "rank 2: the driver said no"),
        ("rendezvous", "rank 2: the driver said no"),
        ("order", "rank 2: a sum of 262144 bytes was wrong"),
        *((fault, None) for fault in ("switch", "no link", "no access", "hidden")),
    ],
)
def test_all_ranks_do_without_symmetric_memory_if_one_must(
    start,
    executor,
    worker_calls,
    folder_of,
    with_symmetric_memory,
    monkeypatch,
    caplog,
    fault,
    warning,
):
    monkeypatch.setenv("SHOAL_STARTUP_CHECK", "1")
    executor.collective_rpc(worker_calls.spoil, DEVICES[2], fault)
    try:
        engine = start(folder_of("mixtral"), 3)
    finally:
        executor.collective_rpc(worker_calls.spoil, DEVICES[2], None)
    assert {worker.collectives for worker in engine.workers} == {"gloo"}
    assert torch.equal(engine.logits(PROMPT), with_symmetric_memory)
    warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert [warning in each for each in warnings] == [True] * bool(warning)


def test_torch_has_the_private_functions_that_the_imitation_replaces():
    from torch.distributed import _symmetric_memory

    inspect.signature(_symmetric_memory.empty).bind(1, dtype=torch.uint8, device="cuda:0")
    assert list(inspect.signature(_symmetric_memory.rendezvous).parameters) == ["tensor", "group"]
    native = torch._C._distributed_c10d
    assert "DeviceType" in native._detect_dma_connectivity.__doc__
    assert hasattr(native._DMAConnectivity, "matrix")
