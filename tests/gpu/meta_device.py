"""Runs the real engine at real sizes on the meta device, where to read a tensor raises.

Triton must not be in its interpreter.
"""

import importlib
import json
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from shoal import LLM
from shoal.kernels import platforms
from tests.gpu.plugins import PLUGIN
from tests.gpu.targets import SHARED_BYTES, TARGETS

# Only for the import: on the path, its own platform would be found before the meta device.
with mock.patch.object(sys, "path", [*sys.path, str(PLUGIN)]):
    imitation = importlib.import_module("imitation")


class Customs(TorchDispatchMode):
    """Counts what crosses between host and device, which a GPU would have to wait for or refuse."""

    def __init__(self):
        super().__init__()
        self.crossings = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        places = {tensor.device.type for tensor in tensors if tensor.ndim or tensor.is_meta}
        if op is torch.ops.aten._to_copy.default and "device" in kwargs:
            destination = kwargs["device"].type
            if places != {destination}:
                manner = "queued" if kwargs.get("non_blocking") else "blocking"
                self.crossings[f"{manner} copy to {destination}"] += 1
                return torch.zeros(args[0].shape, dtype=args[0].dtype, device=destination)
        if len(places) > 1:
            self.crossings[f"{op} on mixed devices"] += 1
        return op(*args, **kwargs or {})


def imitate(target, launch, memory_bytes=80 << 30):
    """For the rest of this process. `launch` stands in for `JITFunction.run`. Gives a platform."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = launch
    imitation.total_bytes, imitation.shared_bytes = memory_bytes, SHARED_BYTES[target]
    name = "amd" if target.startswith("gfx") else "nvidia"
    return replace(imitation.PLATFORM, name=name, device_type="meta")


def start(platform, config, draft=None, **options):
    """An `LLM` for that config.json, with the config of any `draft` model."""
    imitation.reset()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if draft:
            Path(folder, "draft").mkdir()
            Path(folder, "draft/config.json").write_text(json.dumps(draft))
            options["speculate"] = f"{folder}/draft"
        with mock.patch.object(platforms, "_BUILT_IN", [platform]), Customs():
            llm = LLM(folder, load_format="dummy", **options)
    imitation.log.clear()
    return llm
