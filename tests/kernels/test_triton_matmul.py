"""Every tile that Triton's matmul can choose, tuned or not, in the interpreter."""

import importlib
import os
import random
from dataclasses import replace

import pytest
import torch

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.kernels import Packing, Weight
from shoal.kernels.weights import MXFP4, NVFP4
from shoal.models.quantization.gguf_blocks import GGUF_PACKINGS
from tests.kernels.conftest import HOPPER, interpreted

pytest.importorskip("triton")
tiles = importlib.import_module("shoal.kernels.triton.tiles")
tile_search = importlib.import_module("shoal.kernels.triton.tile_search")

FP8 = Packing("fp8", fp8_activations=True)
PACKINGS = [None, Packing("int4", 32), Packing("int8"), Packing("w8a8"), MXFP4, NVFP4]
PACKINGS += [FP8, replace(FP8, group=128), replace(MXFP4, group=None), Packing("fp8", 48)]
PACKINGS += [
    pytest.param(packing, marks=[] if name == "Q5_K" else pytest.mark.exhaustive)
    for name, packing in GGUF_PACKINGS.items()
    if packing.gguf
]
# Outputs, inputs and matrices: a router, Llama-8B's layers, and Qwen3-30B-A3B's experts.
SHAPES = [(128, 2048, 1), (4096, 4096, 1), (6144, 4096, 1), (28_672, 4096, 1), (1536, 2048, 128)]
AMPERE = HOPPER | {"arch": "80", "multiprocessors": 108, "shared_bytes": 163 << 10}
ON_AMPERE = [None, Packing("int4", 32), Packing("fp8", 48)]  # Hopper's cases cover every format


def reachable(chip, weight, rows, *, exact=False):
    """The usual tile, and then all that tuning can come to from it."""
    product = (chip, weight, rows, torch.float16)
    found = {tiles.matmul_tile(*product, may_split=not exact): None}
    for tile in (waiting := list(found)):
        for near in tile_search.matmul_neighbours(*product, tile, exact=exact):
            waiting += [near] * (near not in found)
            found[near] = None
    return waiting


def products(packing):
    weights = [Weight(torch.empty(0), *shape, packing) for shape in SHAPES]
    return [(weight, 1 << power) for weight in weights for power in range(18)]


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
@pytest.mark.parametrize("chip", [HOPPER, AMPERE], ids=["Hopper", "Ampere"])
def test_each_tile_matches_the_reference(monkeypatch, chip, packing):
    """The usual tiles and a few tuned ones, or with EXHAUSTIVE all."""
    if chip is AMPERE and packing not in ON_AMPERE and not os.environ.get("EXHAUSTIVE"):
        pytest.skip("slow: set EXHAUSTIVE=1")
    kernels, alike, tuned = interpreted(torch.float16, **chip), set(), set()
    for weight, rows in products(packing):
        product = (kernels.chip, weight, rows)
        if os.environ.get("EXHAUSTIVE"):
            found = reachable(*product)
        else:
            found = [tiles.matmul_tile(*product, torch.float16, may_split=True)]
            found += tile_search.matmul_neighbours(*product, torch.float16, found[0], exact=False)
        # The interpreter has no warps or stages, and any split runs the same code.
        usual, *others = (
            (tile._replace(warps=4, stages=2, splits=min(tile.splits, 3)), weight.count > 1)
            for tile in found
        )
        alike.add(usual)
        tuned.update(others)
    assert len(alike) >= 5
    others = sorted(tuned - alike)
    alike.update(others if os.environ.get("EXHAUSTIVE") else random.Random(0).sample(others, 4))
    for tile, is_grouped in sorted(alike):
        monkeypatch.setattr(
            "shoal.kernels.triton.kernels.matmul_tile", lambda *_, own=tile, **__: own
        )
        # A little over a tile each way. Rows of 16 bytes suit descriptors, and other rows don't.
        is_whole = tile.has_descriptors or (packing and packing.gguf)
        inputs = tile.inputs * tile.splits + (32 if is_whole else 24)
        sizes = Sizes(inputs, tile.outputs + 3, rows=5, batches=(tile.rows + 1,))
        options = {"packing": packing} | ({"count": 2, "chosen": 1} if is_grouped else {})
        finding = Check("experts" if is_grouped else "linear", sizes, options).run(
            kernels, torch.float16
        )
        assert finding.verdict == "ok", (tile, finding)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_tuning_an_exact_tile_never_splits_a_sum_or_changes_its_step(packing):
    chip, splits = interpreted(**HOPPER).chip, set()
    for weight, rows in products(packing)[::3]:
        usual, *others = reachable(chip, weight, rows, exact=True)
        assert {(tile.inputs, tile.splits) for tile in others} == {(usual.inputs, 1)}
        splits.add(tiles.matmul_tile(chip, weight, rows, torch.float16, may_split=True).splits)
    assert max(splits) > 1


@pytest.mark.parametrize(
    ("chip", "dtype", "group", "rounds"),
    [
        (HOPPER, torch.bfloat16, None, True),
        (HOPPER, torch.float16, 128, True),
        (HOPPER, torch.float16, 48, False),
        (HOPPER, torch.float32, None, False),
        (AMPERE, torch.bfloat16, None, False),
    ],
)
def test_activations_are_rounded_only_for_fp8_tensor_cores(chip, dtype, group, rounds):
    weight = interpreted(dtype, **chip).new_weight(4, 384, Packing("fp8", group))
    assert weight.packing.fp8_activations == rounds


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_fp8_passes_on_what_is_not_finite_and_survives_a_row_of_zeros(bad):
    kernels, x = interpreted(torch.float16, **HOPPER), torch.zeros(2, 40, dtype=torch.float16)
    weight, x[1, 20] = kernels.new_weight(3, 40, Packing("fp8")), bad
    weight.data.fill_(0x38)
    weight.scales.view(torch.float32).fill_(1)
    out = kernels.linear(x, weight)
    assert (out[0] == 0).all()
    assert out[1].isnan().all()
