"""The imitation's symmetric memory: torch's own operators, with their limits, run over Gloo."""

import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

from shoal.distributed import symmetric_memory

calls = []  # the operators that have run
_groups = {}  # by the address of each buffer that has had its rendezvous


def empty(size, *, dtype, device):
    return torch.empty(size, dtype=dtype, device=device)


def rendezvous(tensor, group):
    assert os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] == "1"
    _groups[tensor.data_ptr()] = group.group_name


def add_up(parts):
    return sum(parts[1:], start=parts[0])


def _reduce(name, buffer, operation, group_name, out):
    assert (_groups[buffer.data_ptr()], operation) == (group_name, "sum")
    assert buffer.dtype in (torch.bfloat16, torch.float32)
    assert (out.dtype, out.shape, out.is_contiguous()) == (buffer.dtype, buffer.shape, True)
    group = _resolve_process_group(group_name)
    assert name == "one shot" or group.size() in (2, 4, 8)
    parts = [torch.empty_like(buffer) for _ in range(group.size())]
    dist.all_gather(parts, buffer, group)
    calls.append(name)
    return out.copy_(add_up(parts))


_operators = torch.library.Library("symm_mem", "IMPL")
for operator, function in {
    "one_shot_all_reduce_out": lambda *rest: _reduce("one shot", *rest),
    "one_shot_all_reduce_copy_out": lambda to, x, *rest: _reduce("one shot", to.copy_(x), *rest),
    "two_shot_all_reduce_out": lambda *rest: _reduce("two shots", *rest),
}.items():
    _operators.impl(operator, function, "CPU")
symmetric_memory._library = lambda: SimpleNamespace(empty=empty, rendezvous=rendezvous)
symmetric_memory.nvlinks = lambda: [[18] * 8] * 8
