"""Usage: python -m tests.gpu.dry_run TARGET. Prints a JSON report.

Runs the real engine at real sizes with no GPU. Triton specialises and compiles each launch for the
target, and skips only the launch itself. Tensors are on the meta device, where to read one raises.
"""

import json
import random
import re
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

from shoal import LLM, SamplingParams
from shoal.kernels import AttentionPattern, Batch, HeadNorm, platforms
from tests.gpu.plugin import imitation
from tests.gpu.targets import SHARED_BYTES, TARGETS

LLAMA_8B_TWO_LAYERS = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
SETTINGS = [
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9, "logit_bias": {7: 1}},
    {"repetition_penalty": 1.1, "logprobs": 16},
    {"prompt_logprobs": 3, "logprobs": 0},
]

compiled = {}


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    assert min(grid) > 0
    assert max(grid[1:], default=1) < 1 << 16
    assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))
    binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
    compiled[binary.hash] = binary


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


def serve_traffic(llm):
    draw = random.Random(0)
    for lengths in (
        [1],
        [16],
        [5000],
        [9000] + [2] * 40,
        [3, 129, 64],
        *([draw.randint(1, 50)] * n for n in (17, 70, 260)),
    ):
        prompts = [draw.choices(range(1000), k=length) for length in lengths]
        params = [
            SamplingParams(max_tokens=draw.randint(2, 5), **draw.choice(SETTINGS[: 3 + (i < 4)]))
            for i in range(len(prompts))
        ]
        llm.generate(prompts, params)


def launch_other_shapes(kernels):
    """QK-norm, a window, a bias and other heads, which Llama doesn't have."""

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    batch = Batch(empty(99), empty(99), empty(99), empty(4), empty(3, 2048), decodes=2)
    for heads, kv_heads, head_dim in ((9, 3, 64), (32, 4, 128)):
        pages = kernels.new_pages(99, kv_heads, 16, head_dim)
        qkv = empty(99, (heads + 2 * kv_heads) * head_dim, dtype=kernels.dtype)
        rope = empty(99, head_dim, dtype=torch.float32)
        queries = kernels.rope_and_store(qkv, rope, pages, batch, HeadNorm(rope[:2], 1e-6))
        owners = [head * kv_heads // heads for head in range(heads)]
        kernels.attention(queries, pages, AttentionPattern.of(owners, 1, "meta", 4096), batch)
    kernels.linear(qkv, kernels.new_weight(1000, qkv.shape[1], kernels.dtype), qkv[0, :1000])


def describe(binary):
    assembly, source = binary.asm.get("ptx") or binary.asm["amdgcn"], binary.src
    constants = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
    # Each instruction with its depth along k, but not its width, which doesn't affect a sum.
    found = re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)|\b(v_mfma\w+)", assembly)
    instructions = sorted({"".join(parts) for parts in found})
    family = summation = None
    if binary.name == "_matmul":
        family, summation = f"matmul {source.signature['x']}", [instructions, constants["STEP"]]
    elif binary.name == "_attend" and not binary.metadata.enable_fp_fusion:
        layouts = re.findall(r"^#mma\d* = (.*)", binary.asm["ttgir"], re.M)
        family, summation = (
            f"attention {constants['DIM']} {source.signature['out']}",
            sorted(layouts),
        )
    return {
        "name": binary.name,
        "shared_bytes": binary.metadata.shared,
        "matrix_instructions": instructions,
        "exact_family": family,
        "summation": summation,
    }


def main(target, folder):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only
    name = "amd" if target.startswith("gfx") else "nvidia"
    hollow = replace(imitation.PLATFORM, name=name, device_type="meta")
    imitation.total_bytes, imitation.shared_bytes = 80 << 30, SHARED_BYTES[target]
    (folder / "config.json").write_text(json.dumps(LLAMA_8B_TWO_LAYERS))

    runs = []
    for dtype, exact in (("bf16", False), ("bf16", True), ("fp16", True), ("fp32", True)):
        with mock.patch.object(platforms, "_BUILT_IN", [hollow]):
            imitation.reset()
            with Customs():
                llm = LLM(folder, load_format="dummy", dtype=dtype, exact=exact)
        if dtype == "bf16":
            ready = len(compiled)
            imitation.log.clear()
            with Customs() as customs:
                serve_traffic(llm)
            events = Counter(event for event, _ in imitation.log)
            runs.append({"late": len(compiled) - ready, **customs.crossings, **events})
            launch_other_shapes(llm._engine._model.kernels)
        llm.close()
    print(json.dumps({"kernels": list(map(describe, compiled.values())), "runs": runs}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
