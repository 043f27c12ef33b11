"""Matmuls and look-ups on GGUF's types, against the `gguf` package's own decoder."""

from dataclasses import replace

import gguf
import pytest
import torch
from torch.testing import assert_close

from shoal.engine.checks.kernel_cases import with_few_digits
from shoal.kernels.reference import ReferenceKernels
from shoal.models.quantization.gguf_blocks import GGUF_PACKINGS, decode
from tests.kernels.conftest import interpreted
from tests.models.gguf_files import quantised

OWN_TYPES = [name for name, packing in GGUF_PACKINGS.items() if packing.gguf]


def stored(kind, rows, inputs):
    """Rows of that type, and what they mean."""
    octets = quantised(torch.randn(rows, inputs).numpy() / 16, kind)
    meant = gguf.dequantize(octets, gguf.GGMLQuantizationType[kind])
    return decode(GGUF_PACKINGS[kind], torch.tensor(octets)), torch.tensor(meant)


@pytest.mark.parametrize("kind", GGUF_PACKINGS)
def test_every_weight_keeps_its_value(kind):
    rows, meant = stored(kind, 5, 512)
    assert torch.equal(rows.values(), meant)


@pytest.mark.parametrize("kind", OWN_TYPES)
def test_a_weight_in_memory_keeps_its_value(kernels, kind):
    rows, meant = stored(kind, 37, 512)
    for each in (kernels, ReferenceKernels()):
        weight = each.new_weight(37, 512, rows.packing)
        each.write_weight(weight, 0, rows)
        assert torch.equal(each.embed(torch.arange(37, dtype=torch.int32), weight), meant)


@pytest.mark.parametrize("kind", OWN_TYPES)
def test_linear_in_any_batch(kernels, kind):
    inputs = 512 if "K" in kind else 160
    (rows, meant), bias = stored(kind, 37, inputs), torch.randn(37)
    x, weight = (
        with_few_digits(torch.randn(61, inputs)),
        kernels.new_weight(37, inputs, rows.packing),
    )
    kernels.write_weight(weight, 0, rows)
    together = kernels.linear(x, weight, bias)
    assert_close(together, (x.double() @ meant.double().T + bias).float())
    for size in (1, 2, 3, 4, 5, 6, 7):
        assert torch.equal(kernels.linear(x[-size:], weight, bias), together[-size:])


@pytest.mark.parametrize("kind", OWN_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_triton_multiplies_by_each_weight_rounded_once(kind, dtype):
    """In a rank's share, which begins within a group, and ends within a block."""
    (rows, meant), columns, kernels = stored(kind, 5, 512), slice(48, 192), interpreted(dtype)
    packing = replace(rows.packing, group=16, super_block=rows.packing.super_block and 16)
    weight = kernels.new_weight(5, 144, packing)
    kernels.write_weight(weight, 0, rows.crop(slice(None), columns, packing))
    multiplied = kernels.logits(torch.eye(144, dtype=dtype), weight)
    assert torch.equal(multiplied.T, meant[:, columns].to(dtype).float())


@pytest.mark.parametrize("kind", OWN_TYPES)
def test_triton_looks_up_a_share_of_the_tokens(kind):
    inputs, kernels = 1280 if "K" in kind else 1056, interpreted(torch.bfloat16)
    rows, meant = stored(kind, 3, inputs)
    weight = kernels.new_weight(3, inputs, rows.packing)
    kernels.write_weight(weight, 0, rows)
    found = kernels.embed(torch.tensor([9, 12, 10, 13], dtype=torch.int32), weight, 2, first=10)
    assert torch.equal(found, meant[[0, 2, 0, 0]] * torch.tensor([[0], [2], [2], [0]]))


@pytest.mark.parametrize("kind", GGUF_PACKINGS)
def test_memory_is_within_3_percent_of_the_file(kind):
    inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert 1 <= GGUF_PACKINGS[kind].row_bytes(1024) / (1024 // inputs * size) < 1.03
    kernels = ReferenceKernels()  # whose layout is Triton's
    held = kernels.matrix_memory(kernels.new_weight(1, 1024, GGUF_PACKINGS[kind]), 0)
    assert sum(part.nbytes for part in held) == GGUF_PACKINGS[kind].row_bytes(1024)
