"""Faulty kernels on an imitation of an accelerator, which a start must catch."""

import json
import sys
from contextlib import ExitStack
from functools import wraps

import pytest
import torch

from shoal import LLM, SamplingParams, ShoalError
from shoal.config import EngineConfig
from shoal.distributed.torch_collectives import DistributedCollectives
from shoal.engine.checks import check_process, device_cache
from shoal.engine.checks.choosing import choose
from shoal.engine.checks.model_checks import checks_for
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import StartupCheck
from shoal.engine.worker.worker import Worker
from shoal.errors import GroupError
from shoal.kernels.fallbacks import OPERATIONS
from shoal.kernels.reference import ReferenceKernels
from shoal.models.sharding import Shard
from shoal.tools.doctor import run_checks
from tests.gpu.plugins import needs_triton
from tests.gpu.workers import running_workers
from tests.models.settings import FAMILIES
from tests.models.zoo import build, save
from tests.tiny import VOCABULARY, logit_error, random_tokens, reference_logits, write_llama

pytestmark = needs_triton

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 24, "tuning_seconds": 0}
PROMPT = random_tokens(5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
    return write_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **heads)


@pytest.fixture
def spoil(imitation, monkeypatch, tmp_path):
    """Turns the check on. `spoil(method=fault)` spoils kernels, here and in any child."""
    from tests.gpu import faults

    package = tmp_path / "site/faults-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: faults\nVersion: 1.0\n")
    points = "[shoal.platforms]\nfaults = tests.gpu.faults:PLATFORM\n"
    (package / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("SHOAL_STARTUP_CHECK", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def spoil(**chosen):
        monkeypatch.setenv(faults.VARIABLE, json.dumps(chosen))
        for name, fault in chosen.items():
            monkeypatch.setattr(faults.TritonKernels, name, faults.spoilt(name, fault))

    return spoil


@pytest.fixture
def only(monkeypatch):
    """Leaves out the other operations' checks, which are slow in the interpreter."""

    def only(*names):
        for module in ("checks.choosing", "startup_check"):
            monkeypatch.setattr(
                f"shoal.engine.{module}.checks_for",
                lambda spec: {name: own for name, own in checks_for(spec).items() if name in names},
            )

    return only


@pytest.fixture
def start_workers():
    """Returns an executor whose rank 0 is this process."""
    with ExitStack() as stack:
        yield lambda count: stack.enter_context(running_workers(count))


def spec_of(folder, index=0, **options):
    return EngineSpec.resolve(EngineConfig(model=str(folder), **SMALL | options), index)


def assert_answers_rightly(llm, folder):
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=0)
    [result] = llm.generate(PROMPT, params)
    expected = reference_logits(folder, PROMPT + result.token_ids)[-3:-1].log_softmax(1).max(1)
    assert result.token_ids == expected.indices.tolist()
    assert [each.logprob for each in result.logprobs] == pytest.approx(expected.values, abs=2e-3)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_each_kind_of_fault_is_caught_and_then_remembered(
    spoil, folder, imitation, caplog, monkeypatch
):
    spoil(
        swiglu="nan",
        log_softmax="slightly_wrong",
        sample="no_compile",
        add_rms_norm="crash",
        embed="sticky",
        linear="wrong_unless_exact",
    )
    llm = LLM(folder, threads=8, **SMALL)  # enough threads for two children
    found = llm.members[0].startup_check
    moved = dict.fromkeys(["activation", "logprobs", "sample", "norm", "embed"], "reference")
    # In fp32, the logits are a call of `linear`, so they may be found wrong first.
    assert found.fallbacks | {"logits": "triton"} == moved | {
        "linear": "triton",
        "logits": "triton",
    }
    [warning] = warnings(caplog)
    for cause in ("error nan", "error 1.0e-03", "no such instruction", "Segmentation", "illegal"):
        assert cause in warning
    assert_answers_rightly(llm, folder)
    assert ("replay", "main") in imitation.log

    monkeypatch.delattr(check_process.CheckProcess, "_start")
    again = LLM(folder, **SMALL)
    assert again.members[0].startup_check == StartupCheck(**vars(found) | {"is_cached": True})
    assert warnings(caplog) == [warning] * 2
    assert again._engine.fingerprint == llm._engine.fingerprint
    assert llm._engine.fingerprint != spec_of(folder).fingerprint(llm.max_model_len)


def test_a_hang_falls_back_to_eager_reference_attention_and_is_not_remembered(
    spoil, only, folder, imitation, monkeypatch, tmp_path
):
    spoil(rotate_and_store="hang")
    only("attention", "graphs")
    monkeypatch.setattr(check_process, "CHECK_SECONDS", 3)
    llm = LLM(folder, **SMALL)
    found = llm.members[0].startup_check
    assert found.fallbacks == {"attention": "reference", "graphs": "eager"}
    assert found.failures == {"attention": "attention: no result in 3 s"}
    assert_answers_rightly(llm, folder)
    assert ("replay", "main") not in imitation.log
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("options", "fault", "refusal"),
    [
        ({"kernels": "triton"}, "nan", r"error nan.*only kernels='auto' falls back"),
        ({"exact": True}, "varies_with_the_batch", r"the same bits in 0 of 3.*exact has no other"),
    ],
)
def test_a_named_set_and_exact_refuse(spoil, only, folder, options, fault, refusal):
    spoil(linear=fault)
    only("linear")
    with pytest.raises(ShoalError, match=f"the linear kernel failed.*{refusal}"):
        LLM(folder, **SMALL | options)


def test_a_graph_that_differs_is_turned_off(spoil, only, folder, imitation, monkeypatch, caplog):
    only()
    replay = imitation.CUDAGraph.replay

    def lose_a_kernel(graph):
        graph.operations = graph.operations[:-1]
        replay(graph)

    monkeypatch.setattr(imitation.CUDAGraph, "replay", lose_a_kernel)
    llm = LLM(folder, **SMALL)
    assert llm.members[0].startup_check.fallbacks == {"graphs": "eager"}
    [warning] = warnings(caplog)
    assert "graphs are off (a replayed step" in warning
    assert_answers_rightly(llm, folder)


def test_workers_agree_on_what_one_finds_and_refuse_a_wrong_sum(
    spoil, only, start_workers, tmp_path, monkeypatch, caplog
):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    folder = save("mixtral", build("mixtral", **sizes), tmp_path / "model")
    shard = Shard.aligned(VOCABULARY, 2, 1)
    assert shard.size != VOCABULARY / 2
    monkeypatch.setenv("FAULTY_WIDTH", str(shard.size))
    spoil(logits="wrong_in_one_shard")
    only("logits")
    executor, config = start_workers(3), EngineConfig(model=str(folder), tp=2, ep=1, **SMALL)
    engine = Engine(executor.resolve(config), executor=executor)
    for worker in engine.workers:
        assert worker.startup_check.fallbacks == {"logits": "reference", "graphs": "eager"}
    [warning] = warnings(caplog)
    assert f"logits, {shard.size} x 32" in warning
    assert logit_error(engine.logits(PROMPT), reference_logits(folder, PROMPT)) < 0.005

    all_reduce = DistributedCollectives.all_reduce
    monkeypatch.setattr(
        DistributedCollectives, "all_reduce", lambda self, x: all_reduce(self, x) or x.add_(1)
    )
    monkeypatch.setattr(Worker, "load", lambda *_: pytest.fail("it went on to load the weights"))
    with pytest.raises(GroupError, match="gloo's all-reduce gave a wrong result"):
        Engine(executor.resolve(config), executor=executor)


def test_a_shard_of_the_experts_is_checked_with_choices_that_are_elsewhere(
    imitation, tmp_path, monkeypatch
):
    folder = save("mixtral", build("mixtral", num_hidden_layers=1), tmp_path)
    spec = spec_of(folder, tp=2)
    check = next(each for each in checks_for(spec)["experts"] if each.options.get("is_shard"))
    assert not check.run(spec.kernels, torch.float32).has_failed

    def add_all(sent, *rest):
        return spec.kernels.combine(sent.rows.nan_to_num() + 1, sent.places, *rest)

    monkeypatch.setattr(spec.kernels, "combine_held", add_all)
    assert check.run(spec.kernels, torch.float32).has_failed


@pytest.mark.parametrize("trouble", ["memory", "process"])
def test_a_check_that_cannot_run_condemns_nothing(
    spoil, only, folder, caplog, monkeypatch, tmp_path, trouble
):
    spoil(embed="out_of_memory", rotate_and_store="hang")  # that one's child is then killed
    only("embed", "attention")
    if trouble == "process":
        monkeypatch.setattr(sys, "executable", "false")
    assert choose(spec_of(folder, threads=8), {}) == StartupCheck("skipped")
    assert "didn't finish" in caplog.text
    assert not (tmp_path / "cache").exists()


def test_the_cache_misses_when_anything_changes_or_it_is_spoilt(
    spoil, folder, imitation, monkeypatch, tmp_path
):
    def cache(**options):
        return device_cache.DeviceCache(
            spec := spec_of(folder, **options), "checks", StartupCheck, checks_for(spec)
        )

    cache().write(StartupCheck("passed"))
    assert cache().read() == StartupCheck("passed")
    for options in ({"exact": True}, {"quantization": "int4"}, {"kv_cache_dtype": "fp8"}):
        assert cache(**options).read() is None
    (tmp_path / "kernel.py").write_text("changed")
    for change in (
        (torch, "__version__", "9.9.9"),
        ("triton.__version__", "0"),
        (device_cache, "_DRIVER_FILES", [tmp_path / "kernel.py"]),
        (device_cache, "_SOURCES", [*device_cache._SOURCES, tmp_path]),
        (imitation, "get_device_properties", lambda _: type("Device", (), {"name": "Other"})),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert cache().read() is None

    [file] = (tmp_path / "cache").rglob("*.json")
    for content in (b"\xff{", b'{"verdict": "good"}'):
        file.write_bytes(content)
        assert cache().read() is None
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # no folder can be made within a file
    cache().write(StartupCheck("passed"))
    assert cache().read() is None


def test_doctor_checks_afresh(spoil, only, folder):
    only("activation")
    spec = spec_of(folder)
    inputs = ({"activation": checks_for(spec)["activation"]}, [], "auto")
    cache = device_cache.DeviceCache(spec, "startup_checks", StartupCheck, inputs)
    for unsound in (StartupCheck(), StartupCheck("passed", {"norm": "triton"})):
        cache.write(unsound)
        assert not choose(spec, {}).is_cached
    assert choose(spec, {}).is_cached
    spoil(swiglu="nan")
    row = next(each for each in run_checks(spec.config, True) if each.name == "Start-up check")
    assert (row.verdict, row.detail[:34]) == ("FAILED", "activation falls back to reference")
    assert choose(spec, {}).fallbacks == {"activation": "reference"}


def test_tuned_tiles_are_used_and_remembered(spoil, only, folder, monkeypatch):
    monkeypatch.setenv("WIDEST_TILE_WINS", "1")
    only("linear", "logits")
    llm = LLM(folder, **SMALL | {"tuning_seconds": 600})
    tiles = llm._engine.spec.kernels.tuned_tiles
    assert [tile.outputs for tile in tiles.values()] == [256] * 5
    assert llm.members[0].startup_check.tuned_tiles == 5
    with monkeypatch.context() as patch:
        patch.delattr("torch.nn.functional.linear")  # the usual choice here
        llm.logits(PROMPT)
    assert_answers_rightly(llm, folder)

    monkeypatch.delattr(check_process.CheckProcess, "_start")
    assert LLM(folder, **SMALL | {"tuning_seconds": 900})._engine.spec.kernels.tuned_tiles == tiles


def test_rank_0_tunes_at_every_workers_sizes(spoil, only, start_workers, folder, monkeypatch):
    only("logits")
    asked, tiles = [], {"a tile": None}
    monkeypatch.setattr("shoal.engine.tuning.tuner.tune", lambda *a: asked.append(a[1]) or tiles)
    config = EngineConfig(model=str(folder), tp=2, **SMALL | {"tuning_seconds": 1})
    executor = start_workers(2)
    engine = Engine(executor.resolve(config), executor=executor)
    assert [worker.startup_check.tuned_tiles for worker in engine.workers] == [1, 1]
    [checks] = asked
    shards = [Shard.aligned(VOCABULARY, 2, rank).size for rank in range(2)]
    assert [check.sizes.intermediate for check in checks["logits"]] == shards


def test_tuning_survives_a_crash_and_drops_a_tile_that_fails_its_check(
    spoil, folder, monkeypatch, caplog
):
    from shoal.engine.tuning.tuner import tune

    monkeypatch.setenv("WIDEST_TILE_WINS", "1")
    spoil(logits="crash_if_tuned", linear="slightly_wrong_if_tuned")
    spec = spec_of(folder, tuning_seconds=600)
    plan = checks_for(spec)
    assert tune(spec, {"logits": plan["logits"], "linear": plan["linear"][:1]}, {}) == {}
    [warning] = warnings(caplog)
    assert "A tuned tile failed its check" in warning
    assert "error 1.0e-03" in warning


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_checks_call_the_kernels_that_it_calls_and_pass(tmp_path, monkeypatch, name):
    folder, called = save(name, build(name), tmp_path), set()

    def noted(method):
        return wraps(method)(lambda *a, **k: called.add(method.__name__) or method(*a, **k))

    for each in (method for operation in OPERATIONS.values() for method in operation.methods):
        monkeypatch.setattr(ReferenceKernels, each, noted(getattr(ReferenceKernels, each)))
    llm = LLM(folder, kernels="reference", **SMALL)
    llm.generate(PROMPT, SamplingParams(max_tokens=2, logprobs=1, presence_penalty=1))
    by_model, spec = called.copy(), llm._engine.spec
    called.clear()
    for checks in checks_for(spec).values():
        assert not [each for each in checks if each.run(spec.kernels, torch.float32).has_failed]
    assert called - {"look_up"} == by_model  # it shares a case with `tally`
