"""Threads, recordings, and the choice of a kernel set."""

import ctypes
import mmap
import sys

import pytest
import torch

from shoal import ShoalError
from shoal.config import EngineConfig
from shoal.kernels import choose_kernels
from shoal.kernels.cpu.kernels import CpuKernels, instruction_sets
from shoal.kernels.platforms import CPU
from tests.kernels.test_dense import load


def cpu_kernels(threads):
    return CpuKernels(instruction_sets()[0], threads)


def test_any_number_of_threads_gives_the_same_bits():
    x, matrix = torch.randn(19, 64), torch.randn(999, 64).bfloat16()
    alone = cpu_kernels(1)
    expected = alone.linear(x, load(alone, matrix))
    for threads in (2, 5, 33):
        kernels = cpu_kernels(threads)
        weight = load(kernels, matrix)
        # Many short jobs back to back, with more threads than cores, provoke late workers.
        assert all(torch.equal(kernels.linear(x, weight), expected) for _ in range(1000))


def test_a_recording_reads_its_inputs_anew_and_reuses_buffers():
    kernels = cpu_kernels(2)
    x, weight = torch.randn(3, 20), load(kernels, torch.randn(40, 20) / 4)
    addresses = set()

    def step():
        y = kept = kernels.swiglu(kernels.linear(x, weight))
        for _ in range(10):
            y = kernels.swiglu(kernels.linear(y, weight))
            addresses.add(y.data_ptr())
        return kernels.add_rms_norm(y, kept, x[0], 1e-5)

    replay = kernels.record(step)
    assert len(addresses) == 2
    for _ in range(3):
        x.normal_()
        assert torch.equal(replay(), step())


@pytest.mark.parametrize("threads", [2, 33])
def test_prefetching_changes_no_bit(threads):
    kernels, x = cpu_kernels(threads), torch.randn(1, 64)
    for _ in range(20):
        # The second has no scales, and fewer tasks than there are threads.
        matrices = [torch.randn(999, 64).bfloat16(), torch.randn(3, 999)]
        wide, narrow = (load(kernels, matrix) for matrix in matrices)

        def step(wide=wide, narrow=narrow):
            return kernels.linear(kernels.linear(x, wide), narrow)

        assert torch.equal(kernels.run(step), step())


def resident_share(array):
    start = array.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    flags = (ctypes.c_uint8 * ((array.data_ptr() + array.nbytes - start) // mmap.PAGESIZE))()
    size = ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), size, flags) == 0
    return sum(flag & 1 for flag in flags) / len(flags)


def skip_unless_memory_can_be_populated():
    try:
        mmap.mmap(-1, mmap.PAGESIZE).madvise(23)
    except OSError:
        pytest.skip("this system has no MADV_POPULATE_WRITE")


def test_only_the_rows_that_are_asked_for_are_populated_and_they_keep_their_bytes():
    skip_unless_memory_can_be_populated()
    kernels = cpu_kernels(3)
    parts = kernels.new_pages(64, 8, 16, 4096).parts  # a page of each is 1 MiB
    parts[0][20, :5] = 7
    kernels.populator(parts)(16, 40)
    for part in parts:
        assert [resident_share(rows) for rows in (part[3:13], part[16:40], part[43:61])] == [
            0,
            1,
            0,
        ]
    assert parts[0][20, :6].tolist() == [7] * 5 + [0]


def test_writing_a_weight_populates_all_weights_but_no_kv_page():
    skip_unless_memory_can_be_populated()
    kernels = cpu_kernels(2)
    first, pages = kernels.new_weight(64, 64, torch.float32), kernels.new_pages(16, 8, 16, 4096)
    second = kernels.new_weight(2048, 2048, torch.bfloat16)
    kernels.write_weight(first, 0, torch.ones(64, 64))
    assert (resident_share(second.data), resident_share(pages.keys[3:])) == (1, 0)


def test_only_auto_falls_back_when_the_extension_is_missing(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "shoal.kernels.cpu.kernels", None)
    assert choose_kernels(EngineConfig(model="m"), CPU, torch.float32).name == "reference"
    assert "C++ kernels are missing" in caplog.text
    for options in ({"kernels": "cpu"}, {"exact": True}):
        with pytest.raises(ShoalError, match="compiler"):
            choose_kernels(EngineConfig(model="m", **options), CPU, torch.float32)
