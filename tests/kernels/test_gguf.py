"""Matmuls and look-ups on GGUF's types, against the `gguf` package's own decoder."""

import gguf
import pytest
import torch
from torch.testing import assert_close

from shoal.engine.checks.kernel_cases import with_few_digits
from shoal.kernels.reference import ReferenceKernels
from shoal.models.quantization.gguf_blocks import GGUF_PACKINGS, decode
from tests.models.gguf_files import quantised

OWN_TYPES = [name for name, packing in GGUF_PACKINGS.items() if packing.gguf]


def stored(kind, rows, inputs):
    """Rows of that type, and what they mean."""
    octets = quantised(torch.randn(rows, inputs).numpy() / 16, kind)
    meant = gguf.dequantize(octets, gguf.GGMLQuantizationType[kind])
    return decode(GGUF_PACKINGS[kind], torch.tensor(octets)), torch.tensor(meant)


@pytest.fixture
def on_the_cpu(kernels):
    if "triton" in kernels.name:
        pytest.skip("GGUF's types are widened for Triton")
    return kernels


@pytest.mark.parametrize("kind", GGUF_PACKINGS)
def test_every_weight_keeps_its_value(kind):
    rows, meant = stored(kind, 5, 512)
    assert torch.equal(rows.values(), meant)


@pytest.mark.parametrize("kind", OWN_TYPES)
def test_a_weight_in_memory_keeps_its_value(on_the_cpu, kind):
    rows, meant = stored(kind, 37, 512)
    for kernels in (on_the_cpu, ReferenceKernels()):
        weight = kernels.new_weight(37, 512, rows.packing)
        kernels.write_weight(weight, 0, rows)
        assert torch.equal(kernels.embed(torch.arange(37, dtype=torch.int32), weight), meant)


@pytest.mark.parametrize("kind", OWN_TYPES)
def test_linear_in_any_batch(on_the_cpu, kind):
    inputs = 512 if "K" in kind else 160
    (rows, meant), bias = stored(kind, 37, inputs), torch.randn(37)
    x, weight = (
        with_few_digits(torch.randn(61, inputs)),
        on_the_cpu.new_weight(37, inputs, rows.packing),
    )
    on_the_cpu.write_weight(weight, 0, rows)
    together = on_the_cpu.linear(x, weight, bias)
    assert_close(together, (x.double() @ meant.double().T + bias).float())
    for size in (1, 2, 3, 4, 5, 6, 7):
        assert torch.equal(on_the_cpu.linear(x[-size:], weight, bias), together[-size:])


@pytest.mark.parametrize("kind", GGUF_PACKINGS)
def test_memory_is_within_3_percent_of_the_file(kind):
    inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert 1 <= GGUF_PACKINGS[kind].row_bytes(1024) / (1024 // inputs * size) < 1.03
