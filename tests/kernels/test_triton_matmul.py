"""Every tile that Triton's matmul can choose, in the interpreter."""

import importlib
from dataclasses import replace

import pytest
import torch

from shoal.engine.checks.kernel_cases import Sizes
from shoal.engine.checks.kernel_checks import Check
from shoal.kernels import Packing, Weight
from shoal.kernels.weights import MXFP4, NVFP4
from tests.kernels.conftest import HOPPER, interpreted

pytest.importorskip("triton")
tiles = importlib.import_module("shoal.kernels.triton.tiles")

FP8 = Packing("fp8", fp8_activations=True)
PACKINGS = [None, Packing("int4", 32), Packing("int8"), Packing("w8a8"), MXFP4, NVFP4]
PACKINGS += [FP8, replace(FP8, group=128), replace(MXFP4, group=None), Packing("fp8", 48)]
# Outputs, inputs and matrices: a router, Llama-8B's layers, and Qwen3-30B-A3B's experts.
SHAPES = [(128, 2048, 1), (4096, 4096, 1), (6144, 4096, 1), (28_672, 4096, 1), (1536, 2048, 128)]
AMPERE = HOPPER | {"arch": "80", "multiprocessors": 108, "shared_bytes": 163 << 10}


def chosen_tiles(chip, packing, *, may_split=True):
    """Each with whether it is for experts."""
    weights = [Weight(torch.empty(0), *shape, packing) for shape in SHAPES]
    return {
        (
            tiles.matmul_tile(chip, weight, 1 << power, torch.float16, may_split=may_split),
            weight.count > 1,
        )
        for weight in weights
        for power in range(18)
    }


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
@pytest.mark.parametrize("chip", [HOPPER, AMPERE], ids=["Hopper", "Ampere"])
def test_each_tile_matches_the_reference(monkeypatch, chip, packing):
    kernels = interpreted(torch.float16, **chip)
    # The interpreter has no warps or stages, and any split runs the same code.
    alike = {
        (tile._replace(warps=4, stages=2, splits=min(tile.splits, 3)), is_grouped)
        for tile, is_grouped in chosen_tiles(kernels._chip, packing)
    }
    assert len(alike) >= 5
    for tile, is_grouped in sorted(alike):
        monkeypatch.setattr(
            "shoal.kernels.triton.kernels.matmul_tile", lambda *_, own=tile, **__: own
        )
        # A little over a tile each way. Rows of 16 bytes suit descriptors, and other rows don't.
        inputs = tile.inputs * tile.splits + (32 if tile.has_descriptors else 24)
        sizes = Sizes(inputs, tile.outputs + 3, rows=5, batches=(tile.rows + 1,))
        options = {"packing": packing} | ({"count": 2, "chosen": 1} if is_grouped else {})
        finding = Check("experts" if is_grouped else "linear", sizes, options).run(
            kernels, torch.float16
        )
        assert finding.verdict == "ok", (tile, finding)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_exact_tiles_never_split_a_sum(packing):
    chip = interpreted(**HOPPER)._chip
    assert {tile.splits for tile, _ in chosen_tiles(chip, packing, may_split=False)} == {1}
    assert max(tile.splits for tile, _ in chosen_tiles(chip, packing)) > 1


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
