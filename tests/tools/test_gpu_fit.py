"""Sizes for H100 and H200 nodes, from real releases' configs."""

import json
import math

import pytest

from shoal.config import EngineConfig
from shoal.engine.kv_cache_size import GIB
from shoal.engine.parallel_plan import ParallelPlan
from shoal.models.loading.tensor_files import _DTYPES
from shoal.tools.doctor import describe_workers, run_checks
from shoal.tools.gpu_fit import LayoutSize, describe_fit
from tests.models.test_releases import RELEASES, expand, write_config
from tests.published import first_layers, text_config

V4_FLASH = "DeepSeek-V4-Flash-0731"


def size_of(name, folder, **options):
    config = EngineConfig(model=str(write_config(name, folder)), **options)
    return LayoutSize.of(ParallelPlan.from_config(config))


@pytest.mark.parametrize(
    ("name", "index_total", "mtp", "token_bytes"),
    [
        (V4_FLASH, 166_878_536_440, "mtp.", 2 * (21 * 640 / 4 + 20 * 512 / 16)),
        ("DeepSeek-V4-Pro", 864_704_792_696, "mtp.", 2 * (30 * 640 / 4 + 31 * 512 / 16)),
        ("DeepSeek-V3.2", 689_471_107_200, "model.layers.61.", 2 * 61 * (576 + 128)),
        ("GLM-5.2-FP8", 755_617_140_416, "model.layers.78.", 2 * (78 * 576 + 21 * 128)),
    ],
)
def test_sizes_agree_with_a_releases_index(tmp_path, name, index_total, mtp, token_bytes):
    stored = {
        tensor: math.prod(shape) * _DTYPES[dtype].itemsize
        for pattern, (shape, dtype) in RELEASES[name]["tensors"].items()
        for tensor in expand(pattern)
    }
    assert sum(stored.values()) == index_total
    loaded = sum(size for tensor, size in stored.items() if not tensor.startswith(mtp))
    [whole] = (layout := size_of(name, tmp_path)).parts
    # In memory, FP8 has four bytes of scale for every 128 weights, and absorbed matrices are bf16.
    assert 1 < whole.weight_bytes / loaded < 1 + 4 / 128 + 0.002
    added = 1024 * len(layout.groups)  # tokens, which fill whole pages of the pool
    room = layout.pool_tokens((1 << 16) + added) - layout.pool_tokens(1 << 16)
    assert room * whole.token_bytes == added * token_bytes


def test_the_layouts_that_are_suggested_fit_and_smaller_ones_dont(tmp_path):
    """A seventh of the layers, in a small share of each GPU, since that is quicker."""
    (tmp_path / "config.json").write_text(json.dumps(first_layers(text_config(V4_FLASH), 6)))
    config = EngineConfig(model=str(tmp_path), gpu_memory_utilization=0.17)
    rows = [each.detail for each in describe_fit(LayoutSize.of(ParallelPlan.from_config(config)))]
    assert [row.partition(" fit")[0] for row in rows[1:]] == [
        *("doesn't", "--tp 4", "--tp 4 --dp-attention"),
        *("doesn't", "--tp 2", "--tp 2 --dp-attention"),
    ]
    found = {row.name: row.detail for row in describe_workers(config.model_copy(update={"tp": 2}))}
    assert found["On H100s"].startswith("doesn't fit on 2 GPUs in 1 node")
    assert f"--tp 2 {found['On H200s']}" in rows


def test_a_rank_of_v4_isnt_charged_for_what_leaves_its_windows(tmp_path):
    config = EngineConfig(model=str(write_config(V4_FLASH, tmp_path)), tp=2)
    assert next(describe_workers(config)).detail.endswith(
        "for 1,048,576 tokens (8.0 KiB each), 1 MiB of state for each sequence"
    )


def test_a_model_too_large_for_one_gpu_is_sized_with_no_layout_given(tmp_path):
    config = EngineConfig(model=str(write_config("gpt-oss-20b", tmp_path)), device="cpu")

    def names(**changes):
        findings = run_checks(config.model_copy(update=changes), has_model=True)
        return list(iter(lambda: next(findings).name, "Model"))

    assert "On H100s" not in names()
    assert "On H100s" in names(gpu_memory_utilization=0.2)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"kv_cache_tokens": 4096, "max_model_len": 8192}, "kv_cache_tokens doesn't hold"),
        ({"kv_cache_tokens": 1 << 16}, "sequences of 65,536 tokens"),
        ({"kv_cache_tokens": 1 << 40}, "lower kv_cache_tokens"),
        ({"speculate": "some/draft"}, "without the draft model"),
    ],
)
def test_options_that_bear_on_the_fit_are_named(tmp_path, options, said):
    (tmp_path / "config.json").write_text(json.dumps(first_layers(text_config("gpt-oss-20b"), 2)))
    plan = ParallelPlan.from_config(EngineConfig(model=str(tmp_path), **options))
    assert any(said in each.detail for each in describe_fit(LayoutSize.of(plan)))


@pytest.mark.exhaustive
def test_deepseek_v32_needs_two_nodes_of_h100s_or_one_of_h200s(tmp_path):
    layout = size_of("DeepSeek-V3.2", tmp_path, tp=8)
    rank, sequence = layout.parts[-1].weight_bytes, (1 << 17) * 2 * 61 * (576 + 128)
    sequences = int((0.9 * 139 * GIB - 4 * GIB - rank) // sequence)
    rows = [each.detail for each in describe_fit(layout)]
    assert rows[2].startswith("--tp 8 --pp 2 fits on 16 GPUs in 2 nodes")
    assert rows[-1] == f"fits on 8 GPUs in 1 node, with cache for {sequences} sequences"


def test_the_quick_sizes_are_those_of_the_model_that_is_loaded(tmp_path):
    config = first_layers(text_config("GLM-5.2-FP8"), 4) | {"n_routed_experts": 11}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = ParallelPlan.from_config(EngineConfig(model=str(tmp_path), tp=2, ep=3))
    assert LayoutSize.of(plan).parts == (parts := plan.footprints())
    fullest = LayoutSize.of(plan, only_fullest=True).parts
    assert [part.weight_bytes for part in fullest] == [
        max(part.weight_bytes for part in kind) for kind in (parts[:2], parts[2:])
    ]
