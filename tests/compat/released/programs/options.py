"""Every keyword of `LLM`, and what a loaded one says of itself."""

import os
import sys
import tempfile
from pathlib import Path

import torch

from shoal import LLM, SamplingParams
from shoal.config import EngineConfig
from shoal.tools.convert import convert

folder = Path(sys.argv[1], "plain")
params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
prompt = "cod cod cod cod cod cod"

llm = LLM(
    str(folder),
    tp=1,
    ep=0,
    redundant_experts=0,
    collective_timeout=60,
    device="cpu",
    devices=None,
    kernels="cpu",
    dtype="float32",
    quantization=None,
    kv_cache="paged",
    kv_cache_tokens=512,
    page_size=8,
    max_model_len=40,
    max_num_seqs=2,
    max_num_batched_tokens=10,
    gpu_memory_utilization=0.5,
    speculate=None,
    exact=True,
    enforce_eager=True,
    load_format="safetensors",
    trust_remote_code=False,
    threads=1,
    chat_template=None,
    tool_call_parser="auto",
    reasoning_parser="none",
)
assert (llm.max_model_len, llm.stats().kv_pages_total) == (40, 64)
assert (llm.folder, llm.config.page_size, llm.model_config.hidden_size) == (folder, 8, 32)
[member] = llm.members
assert (member.name, member.pid) == ("rank 0", os.getpid())
assert (member.device, member.kernels.split()[0]) == ("cpu", "cpu")
assert isinstance(member.node, str)
assert isinstance(member.collectives, str)
assert isinstance(member.log, str | None)
assert member.kv_pool_bytes == 512 * 2 * 2 * 16 * 2  # layers, keys and values, width, fp16
assert member.weight_bytes > 0
expected = llm.generate(prompt, params)[0].token_ids
# With no limit, an answer may run to the end of the context.
assert len(llm.generate(prompt, SamplingParams(ignore_eos=True))[0].token_ids) == 40 - len(prompt)
assert len(llm.generate(prompt)) == 1
llm.close()

for options in (
    {"tensor_parallel_size": 1, "block_size": 4},
    {"kv_cache": "static"},
    {"speculate": "ngram"},
    {"speculate": str(folder)},
):
    with LLM(folder, dtype=torch.float32, kv_cache_tokens=512, **options) as llm:
        assert llm.generate(prompt, params)[0].token_ids == expected, options

for kind in ("int8", "int4", "fp8", "w8a8"):
    with tempfile.TemporaryDirectory() as scratch:
        convert(EngineConfig(model=str(folder), quantization=kind), Path(scratch))
        with LLM(folder, quantization=kind) as llm, LLM(scratch) as converted:
            assert torch.equal(llm.logits(prompt), converted.logits(prompt)), kind
