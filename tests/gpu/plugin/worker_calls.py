"""Calls that a test makes on every worker. To import `tests` would hide its devices."""

import os
from contextlib import ExitStack
from unittest import mock

import imitation
import imitation_peers as peers

from shoal.distributed import symmetric_memory

_patches = ExitStack()


def visible_devices(_):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def spoil(_, device, fault):
    """The worker whose own device this is. No fault mends it."""

    def refuse(*_, **__):
        raise RuntimeError("the driver said no")

    faults = {
        "allocation": mock.patch.object(peers, "empty", refuse),
        "rendezvous": mock.patch.object(peers, "rendezvous", refuse),
        "order": mock.patch.object(peers, "add_up", lambda parts: sum(reversed(parts))),
        "switch": mock.patch.dict(os.environ, {symmetric_memory.SWITCH: "0"}),
        "no link": mock.patch.object(symmetric_memory, "nvlinks", return_value=[[0] * 8] * 8),
        "no access": mock.patch.object(imitation, "can_device_access_peer", return_value=False),
        "hidden": mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": device}),
    }
    _patches.close()
    if fault and visible_devices(None).startswith(device):
        _patches.enter_context(faults[fault])


def pad_steps(_, is_on):
    """Has the C++ kernels record padded steps at start, as a GPU's capture their graphs."""
    _patches.close()
    if is_on:
        name = "shoal.kernels.cpu.kernels.CpuKernels.captures_graphs"
        _patches.enter_context(mock.patch(name, True))


def hook(worker, point):
    worker.model.hooks.register(point, lambda _, x: x.abs() * 9)
