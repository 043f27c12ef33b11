"""Tile searches in the interpreter, with made-up timings. The start-up check's tests have more."""

import importlib
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shoal.config import EngineConfig
from shoal.engine.checks.check_process import CannotCheck, Outcome
from shoal.engine.checks.findings import Finding
from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.engine.checks.model_checks import checks_for
from shoal.engine.engine_spec import EngineSpec
from shoal.kernels import KV_DTYPES, Packing
from tests.kernels.conftest import HOPPER, interpreted
from tests.models.zoo import build, save

pytest.importorskip("triton")
search, tuner, workloads = (
    importlib.import_module(f"shoal.engine.tuning.{name}")
    for name in ("search", "tuner", "workloads")
)

LINEAR = Check("linear", Sizes(64, 70, batches=(1, 20)), {"packing": None})
HEADS = Sizes(heads=2, kv_heads=1, head_dim=16, rows=2, context=4, rotary=4)


@pytest.fixture(autouse=True)
def _one_thread():
    """The interpreter needs it, and here passes for another chip."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def winner(monkeypatch, cost, *, exact=False, spoil=lambda tile, result: result):
    kernels = interpreted(torch.float16, exact, **HOPPER)
    linear = type(kernels).linear

    def spoilt(self, *arguments):
        return spoil(next(iter(self.tuned_tiles.values()), None), linear(self, *arguments))

    monkeypatch.setattr(type(kernels), "linear", spoilt)
    monkeypatch.setattr(search, "_seconds", lambda _, __, tiles: list(map(cost, tiles)))
    assert search.TileSearch(LINEAR, 1).run(kernels, torch.float16).verdict == "ok"
    return list(kernels.tuned_tiles.values())


def test_it_climbs_while_the_gain_is_more_than_noise(monkeypatch):
    [tile] = winner(monkeypatch, lambda tile: max(tile.stages, 3) if tile else 9)
    assert tile.stages == 3
    assert winner(monkeypatch, lambda tile: 100 + (tile.stages if tile else 9)) == []


def test_torch_may_win_unless_exact(monkeypatch):
    assert winner(monkeypatch, lambda tile: 2 if tile else 1) == [None]
    assert winner(monkeypatch, lambda tile: 2 if tile else 1, exact=True) == []


@pytest.mark.parametrize(
    ("exact", "fault"),
    [
        (False, lambda x: x * 1.05),
        (False, lambda x: x * torch.nan),
        (False, lambda x: 1 / 0),
        (True, lambda x: (x.view(torch.int16) ^ (torch.arange(70) == 69)).view(x.dtype)),
    ],
    ids=["wrong", "nan", "raises", "one bit"],
)
def test_a_faster_tile_that_is_wrong_never_wins(monkeypatch, exact, fault):
    def spoil(tile, result):
        return fault(result) if tile and tile.stages == 2 else result

    [tile] = winner(monkeypatch, lambda tile: tile.stages if tile else 9, exact=exact, spoil=spoil)
    assert tile.stages == 3


@pytest.mark.parametrize(
    ("check", "tokens"),
    [
        (replace(LINEAR, name="logits", options={"packing": Packing("int4", 32)}), 20),
        (replace(LINEAR, name="experts", options={"packing": None, "count": 3, "chosen": 2}), 2),
        (Check("attention", HEADS, kv_dtype=KV_DTYPES["fp8"]), 1),
        (Check("attention", HEADS), 40),
        (Check("latent attention", HEADS), 1),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_workload_runs_the_tile_of_its_name(check, tokens):
    kernels = interpreted(torch.float16, exact=False, **HOPPER | {"multiprocessors": 1})
    workload = search.TileSearch(check, tokens, routed=7).workload(kernels)
    expected = [workload.calls[0](kernels)]
    assert search._is_right(kernels, workload, expected, workload.neighbours(workload.usual)[0])
    assert not search._is_right(kernels, workload, expected, workload.usual._replace(rows=24))
    del workload.calls[1:]
    assert len(search._seconds(kernels, workload, [workload.usual])) == 1


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("is_prefill", [False, True])
def test_each_attention_tile_matches_the_reference(is_prefill, exact):
    """Those one change from the usual tile, or with EXHAUSTIVE all."""
    kernels = interpreted(torch.float16, exact, **HOPPER | {"multiprocessors": 2})
    check = Check("attention", replace(HEADS, context=140))
    workload = workloads.AttentionWorkload(kernels, replace(check, sizes=HEADS), 1 + is_prefill)
    found = [workload.usual, *workload.neighbours(workload.usual)]
    for tile in found if os.environ.get("EXHAUSTIVE") else []:
        found += [near for near in workload.neighbours(tile) if near not in found]
    alike = {tile._replace(warps=4, stages=2) for tile in found}  # to the interpreter
    assert len(alike) >= 3
    assert (len({(tile.rows, tile.positions, tile.warps) for tile in found}) == 1) == exact
    for tile in alike:
        finding = check.run(kernels.with_tiles({workload.name: tile}), torch.float16)
        assert finding.verdict == "ok", (tile, finding)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = save("gpt_oss", build("gpt_oss"), tmp_path_factory.mktemp("model"))
    options = {"max_num_seqs": 24, "max_num_batched_tokens": 100, "kernels": "reference"}
    return EngineSpec.resolve(EngineConfig(model=str(folder), **options))


def test_the_plan_has_each_size_once_and_the_commonest_first(spec):
    planned = tuner.plan_searches(spec, checks_for(spec))

    def tokens(name):
        first = next(each.check for operation, each in planned if operation == name)
        return [each.tokens for _, each in planned if each.check == first]

    assert tokens("linear") == [1, 100, 31, 63]
    assert tokens("experts") == [1, 15, 100, 2, 3, 7, 31, 63]
    assert [each.tokens for name, each in planned if name == "attention"] == [1, 100]


@pytest.fixture
def tuned(spec, monkeypatch, tmp_path):
    """`run(seconds)` gives the numbers of the searches that won. Each takes 10 s, by its clock."""
    checks = {"linear": checks_for(spec)["linear"]}
    names = [each.name for _, each in tuner.plan_searches(spec, checks)]
    state = SimpleNamespace(clock=0, searched=[], fates={})

    def run_job(_, job, fallbacks, tiles, deadline):
        assert fallbacks == {"graphs": "eager"}
        fate = None
        if isinstance(job, search.TileSearch):
            state.searched.append(number := names.index(job.name))
            state.clock, fate = state.clock + 10, state.fates.get(number)
        if fate == "memory":
            raise CannotCheck("out of memory")
        return Outcome(
            Finding(job.name, "FAILED" if fate else "ok", ""), not fate, {job.name: None}
        )

    def run(seconds):
        own = replace(spec, config=spec.config.model_copy(update={"tuning_seconds": seconds}))
        return list(map(names.index, tuner.tune(own, checks, {"graphs": "eager"})))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner.CheckProcess, "run", run_job)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: state.clock))
    state.run = run
    return state


def test_it_stops_at_the_limit_and_goes_on_when_given_longer(tuned):
    assert [tuned.run(seconds) for seconds in (25, 25, 5, 40)] == [[0, 1]] * 3 + [[0, 1, 2]]
    assert tuned.searched == [0, 1, 2, 2, 3]  # the limit cuts one short each time


@pytest.mark.parametrize(("fate", "later"), [("memory", [0, 2]), ("killed", [0, 1, 2])])
def test_a_search_that_fails_loses_no_other_and_the_hosts_trouble_is_not_kept(tuned, fate, later):
    tuned.fates = {1: fate}
    assert tuned.run(35) == [0, 2]
    tuned.fates = {}
    assert tuned.run(35) == later
