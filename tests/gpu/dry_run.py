"""Usage: python -m tests.gpu.dry_run TARGET. Prints a JSON report.

Runs the engine on the meta device. Triton specialises and compiles each launch for the target, and
skips only the launch itself.
"""

import json
import os
import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
import triton

from shoal import SamplingParams
from shoal.engine.spec_decode.spec_decoder import StepCosts
from shoal.engine.worker.model_runner import ModelRunner
from shoal.kernels import (
    Activation,
    AttendedRows,
    AttentionPattern,
    Batch,
    HeadNorm,
    LatentKeys,
    LatentLayer,
    NgramHash,
    Packing,
    Recurrence,
    Rotation,
    Routing,
    RowPages,
    StatePages,
    StreamRule,
)
from shoal.kernels.triton.kernels import Chip, TritonKernels
from shoal.kernels.weights import MXFP4, NVFP4
from shoal.models.quantization.gguf_blocks import GGUF_PACKINGS
from tests.gpu.binaries import describe
from tests.gpu.meta_device import Customs, imitate, imitation, start
from tests.published import DEEPSEEK_V3, LLAMA_8B, QWEN3_30B_A3B, first_layers, text_config

LLAMA, MIXTURE = first_layers(LLAMA_8B, 1), first_layers(QWEN3_30B_A3B, 1)
DEEPSEEK = first_layers(DEEPSEEK_V3, 2) | {"first_k_dense_replace": 1}
HYBRID = first_layers(text_config("Qwen3.5-35B-A3B"), 4)
INDEXED = first_layers(text_config("DeepSeek-V3.2"), 2) | {"first_k_dense_replace": 1}
COMPRESSED = first_layers(text_config("DeepSeek-V4-Flash-0731"), 4)
IS_EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))
SMALL_STEPS = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
# Each model, and its options.
RUNS = [(LLAMA, {}), (LLAMA, {"exact": True})]
RUNS += [(first_layers(text_config("gpt-oss-20b"), 2), {})]
SPECULATIVE_RUNS = [(LLAMA, {"draft": LLAMA, **SMALL_STEPS})]
SPECULATIVE_RUNS += [(DEEPSEEK, {"exact": True, "speculate": "mtp", **SMALL_STEPS})]
if IS_EXHAUSTIVE:
    RUNS += [(DEEPSEEK, {"exact": True}), (DEEPSEEK, {}), (MIXTURE, {}), (HYBRID, {})]
    RUNS += [(INDEXED, {}), (COMPRESSED, {})]
    SPECULATIVE_RUNS += [(HYBRID, {"speculate": name}) for name in ("mtp", "ngram")]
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


def serve_with_drafts(llm):
    """Every token comes back as 0, so drafts are accepted."""
    for count in (1, 3, 4):
        params = [SamplingParams(max_tokens=20 + 9 * i, **SETTINGS[i % 2]) for i in range(count)]
        llm.generate([[0] * (2 + i) for i in range(count)], params)


def observe(llm, serve):
    ready, forward = len(compiled), ModelRunner._forward
    with (
        llm,
        Customs() as customs,
        mock.patch.object(StepCosts, "rate", 0),  # so that every draft is worth its time
        mock.patch.object(ModelRunner, "_forward", autospec=True, side_effect=forward) as eager,
    ):
        serve(llm)
        stats = llm.stats()
    events = Counter(event for event, _ in imitation.log)
    counts = {"late": len(compiled) - ready, "eager": eager.call_count, "steps": stats.steps}
    return {**counts, "accepted": stats.accepted_tokens, "events": customs.crossings + events}


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def if_exhaustive(*cases):
    """Further sizes or types, for a kernel that is compiled anyway."""
    return cases if IS_EXHAUSTIVE else ()


def launch_other_attention(kernels, shapes):
    """QK-norm, a window and other heads, which Llama doesn't have."""
    batch = Batch(empty(99), empty(99), empty(99), empty(4), empty(3, 2048), decodes=2)
    for heads, kv_heads, head_dim in shapes:
        pages = kernels.new_pages(99, kv_heads, 16, head_dim)
        qkv = empty(99, (heads + 2 * kv_heads) * head_dim, dtype=kernels.dtype)
        rope = empty(99, head_dim, dtype=torch.float32)
        queries = kernels.rope_and_store(qkv, rope, pages, batch, HeadNorm(rope[:2], 1e-6), rope[0])
        owners = [head * kv_heads // heads for head in range(heads)]
        kernels.attention(queries, pages, AttentionPattern.of(owners, 1, "meta", 4096), batch)


def launch_other_matmuls(kernels, forms):
    """In both tiles: with a bias, and as Qwen3-30B-A3B's experts."""
    for form in forms:
        few, many = (empty(rows, 2048, dtype=kernels.dtype) for rows in (8, 32_768))
        kernels.linear(few, kernels.new_weight(4096, 2048, form), empty(4096, dtype=kernels.dtype))
        kernels.grouped_linear(many, kernels.new_weight(1536, 2048, form, 128), empty(129))
    kernels.geglu(empty(8, 4096, dtype=kernels.dtype))
    kernels.route(empty(8, 128, dtype=torch.float32), Routing(8))
    kernels.look_up(empty(8, 8), empty(128, 12))


def launch_hybrids(kernels):
    """At the sizes of Qwen3.5, Kimi Linear, Nemotron, Qwen4, gpt-oss and Gemma 4."""

    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    def heads(count, width):
        return empty(99, count, width, dtype=kernels.dtype)

    batch = Batch(empty(99), empty(99), empty(99), empty(4), empty(3, 2048), decodes=2)
    state, rule = StatePages(floats(2, 99, 4096), 64), Recurrence(empty(32), floats(32), floats(32))
    kernels.short_conv(heads(1, 8192)[:, 0], floats(4, 8192), floats(8192), state, batch)
    for rates in (1, 128):
        kernels.scan([heads(32, 128)] * 3, heads(32, rates), heads(32, 1), rule, state, batch)
    for wide in if_exhaustive([floats(99, 32, 128)] * 3 + [floats(99, 32, 1)] * 2):
        kernels.scan(wide[:3], *wide[3:], rule, state, batch)
    inputs, rule = [heads(8, 128), heads(8, 128), heads(32, 64)], replace(rule, skips=floats(32))
    kernels.scan(inputs, heads(32, 1), None, rule, state, batch)
    kernels.scan([heads(2, 256)] * 2 + inputs[2:], heads(32, 1), None, rule, state, batch)
    kernels.hash_ngrams(empty(99), NgramHash(empty(3).long(), empty(17).long(), 7), state, batch)
    for function in Activation:
        kernels.activate(heads(4, 1), function, times=heads(1, 2560), plus=floats(2560))
    kernels.clamped_swiglu(heads(1, 5760)[:, 0], 1.702, 7)

    norm, rope = HeadNorm(floats(2, 128), 1e-6), floats(99, 64)
    pages = kernels.with_index_keys(kernels.new_pages(99, 2, 16, 256), 128)
    queries = kernels.rotate_and_store([heads(4, 128)], rope, pages, batch, norm)
    kernels.store_index_keys(heads(1, 128), norm, rope, pages, batch, 4)
    blocks = kernels.select_blocks(queries, pages, batch, 4, 512)
    pattern = replace(AttentionPattern.of([0] * 12 + [1] * 12, 1, "meta"), block_size=4)
    kernels.attention(heads(24, 256).half(), pages, pattern, batch, blocks)

    pattern = AttentionPattern.of([head // 8 for head in range(16)], 1, "meta")
    pattern = replace(pattern, sinks=floats(16), soft_cap=50)
    for dtype, dim in ((torch.float16, 512), (torch.uint8, 64), *if_exhaustive((torch.int8, 256))):
        kernels.kv_dtype, norm = dtype, HeadNorm(floats(2, dim), 1e-6, normalises_values=True)
        pages, inputs = kernels.new_pages(99, 2, 16, dim), [heads(n, dim) for n in (16, 2, 2)]
        queries = kernels.rotate_and_store(inputs, rope, pages, batch, norm)
        kernels.attention(queries, pages, pattern, batch)
    pages, keys = kernels.new_latent_pages(99, 16, 512, 64), LatentKeys(floats(512), 1e-6, True)
    inputs = (heads(16, 192), heads(16, 512), heads(1, 576)[:, 0])
    queries = kernels.store_latent(*inputs, keys, rope, pages, batch)
    kernels.attention(queries, pages, AttentionPattern.of([0] * 16, 1, "meta"), batch)


def launch_latent_prefills(kernels):
    """At the sizes of GLM-4.7-Flash, and of DeepSeek-V3 on one of eight ranks."""
    batch = Batch(empty(999), empty(999), empty(999), empty(4), empty(3, 2048), decodes=2)
    rope = empty(99, 64, dtype=torch.float32)
    keys, dtype = LatentKeys(empty(512, dtype=torch.float32), 1e-6, True), kernels.dtype
    for heads, plain, value, kernels.kv_dtype in (
        (20, 192, 256, torch.float16),
        *if_exhaustive((16, 128, 128, torch.int8)),
    ):
        ups = (kernels.new_weight(*shape, dtype, heads) for shape in ((512, plain), (value, 512)))
        layer = LatentLayer(*ups, keys, rope, AttentionPattern.of([0] * heads, 1, "meta"))
        inputs = (empty(999, heads, plain + 64, dtype=dtype), empty(999, 576, dtype=dtype))
        kernels.latent_attention(*inputs, layer, kernels.new_latent_pages(99, 16, 512, 64), batch)


def launch_indexed(kernels, heads, index_heads, kv_dtype=torch.float16):
    """At the sizes of DeepSeek-V3.2 and GLM-5, with room for a million positions."""
    batch = Batch(empty(99), empty(99), empty(99), empty(4), empty(3, 1 << 16), decodes=2)
    kernels.kv_dtype, norm = kv_dtype, empty(128, dtype=torch.float32)
    pages = kernels.with_index_keys(kernels.new_latent_pages(99, 16, 512, 64), 128)
    rotation = Rotation(empty(99, 64, dtype=torch.float32), gains=norm, biases=norm)
    keys = kernels.rotate(empty(99, 1, 128, dtype=kernels.dtype), rotation, batch.positions)
    kernels.store_rows(keys[:, 0], pages.index_rows, batch)
    asking = empty(99, index_heads, 128, dtype=kernels.dtype)
    weights = empty(99, index_heads, dtype=torch.float32)
    selected = kernels.select_rows(asking, weights, pages.index_rows, batch, 2048)
    caches = [AttendedRows(pages.latent_rows, batch, selected)]
    kernels.sparse_attention(empty(99, heads, 576, dtype=torch.float16), caches, 512, 1)


def launch_compressed(kernels, heads, ratio):
    """At the sizes of DeepSeek-V4-Pro."""

    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    def attended(ratio, **which):
        return AttendedRows(
            RowPages(empty(99, 16, 512, dtype=torch.half), 16, ratio), batch, **which
        )

    batch = Batch(empty(99), empty(99), empty(99), empty(4), empty(3, 1 << 16), decodes=2)
    series, dtype = 1 + (ratio == 4), kernels.dtype
    inputs = (empty(99, 2, series, 512, dtype=dtype), floats(ratio, series, 512))
    kernels.compress(*inputs, StatePages(floats(1, 99, 4096)), batch)
    rotation = Rotation(floats(99, 64), 448, is_interleaved=True, gains=floats(512))
    queries = kernels.rotate(empty(99, heads, 512, dtype=dtype), rotation, batch.positions)
    selected = empty(99, 1024) if ratio == 4 else None
    caches = [attended(1, window=128), attended(ratio, selected=selected)]
    kernels.sparse_attention(queries, caches, 512, 1, floats(heads))

    rule = StreamRule(floats(24, 4 * 7168), floats(3), floats(24), 1e-6, 1e-6, 20)
    _, mixes = kernels.collapse_streams(floats(99, 4, 7168), rule)
    kernels.expand_streams(floats(99, 4, 7168), empty(99, 7168, dtype=dtype), mixes)
    kernels.limited_swiglu(empty(99, 6144, dtype=dtype), 10)
    routing = Routing(6, is_root_softplus=True)
    kernels.route_by_token(floats(99, 384), routing, batch.token_ids, empty(129_280, 6))


def launch_sparse(kernels):
    """`kernels` makes a set. The heads are a whole model's, or one rank's share of them."""
    launch_indexed(kernels(torch.bfloat16, False), 128, 64)
    launch_compressed(kernels(torch.bfloat16, False), 16, 4)
    if not IS_EXHAUSTIVE:
        return
    for exact, heads in product((False, True), (16, 64)):
        for kv_dtype in (torch.float16, torch.uint8):
            launch_indexed(kernels(torch.bfloat16, exact), heads, 32, kv_dtype)
        launch_compressed(kernels(torch.bfloat16, exact), heads, 128)
    launch_indexed(kernels(torch.float32, True), 16, 64, torch.int8)
    launch_compressed(kernels(torch.float32, True), 128, 4)


def launch_gguf(kernels):
    """Q5_K needs the most registers."""
    names = GGUF_PACKINGS if IS_EXHAUSTIVE else ["Q5_K"]
    packings = [GGUF_PACKINGS[name] for name in names if GGUF_PACKINGS[name].gguf]
    launch_other_matmuls(kernels, packings)
    for packing in packings:
        kernels.embed(empty(8), kernels.new_weight(151_936, 2560, packing))


def launch_lora(kernels):
    """Llama 8B's QKV and down projections, and the keys' up-projection of DeepSeek-V3."""
    for slots, rank, inputs, widths in (
        (8, 16, 4096, [4096, 1024, 1024]),
        (64, 100, 14_336, [4096]),
        (1, 8, 128, [512] * 16),
    ):
        stack = kernels.new_lora(slots, rank, inputs, widths, kernels.dtype)
        x, out = (empty(99, width, dtype=kernels.dtype) for width in (inputs, sum(widths)))
        kernels.add_lora(x[:, None].expand(-1, len(widths), -1), stack, empty(99), out)


def launch_encoder(kernels):
    """At the sizes of MiniLM and XLM-RoBERTa."""
    for heads, dim in ((12, 32), (16, 64)):
        qkv, width = empty(99, 3, heads, dim, dtype=kernels.dtype), heads * dim
        mixed = kernels.encoder_attention(qkv, empty(4), 0.1)
        residual, weights = (empty(rows, width, dtype=torch.float32) for rows in (99, 2))
        kernels.add_layer_norm(residual, mixed, weights, 1e-5)


def launch_the_rest(platform):
    def kernels(dtype, exact):
        return TritonKernels(platform, Chip.of(platform), dtype, exact=exact, graphs=False)

    packings = [
        Packing("int4", 128, is_reordered=True),
        Packing("int8"),
        Packing("w8a8"),
        Packing("fp8"),
        Packing("fp8", 128),
        MXFP4,
        NVFP4,
    ]
    launch_other_matmuls(kernels(torch.float16, True), [torch.float16, *packings])
    launch_gguf(kernels(torch.float16, True))
    launch_other_matmuls(kernels(torch.float32, True), [torch.float32])
    launch_other_attention(kernels(torch.float16, False), [(9, 3, 64)])
    launch_other_attention(kernels(torch.float32, True), [(32, 4, 128)])
    launch_hybrids(kernels(torch.bfloat16, False))
    launch_latent_prefills(kernels(torch.bfloat16, False))
    launch_sparse(kernels)
    for dtype in (torch.float16, torch.float32):
        launch_encoder(kernels(dtype, True))
    for dtype in (torch.bfloat16, *if_exhaustive(torch.float32)):
        launch_lora(kernels(dtype, True))
    # DeepSeek-V2-Lite, whose decode takes a smaller tile.
    fast, batch = (
        kernels(torch.bfloat16, False),
        Batch(*[empty(1)] * 3, empty(2), empty(1, 2048), 1),
    )
    pages, pattern = fast.new_latent_pages(9, 16, 512, 64), AttentionPattern.of([0] * 16, 1, "meta")
    fast.attention(empty(1, 16, 576, dtype=torch.float16), pages, pattern, batch)
    fast.linear_by_head(
        empty(9, 16, 192, dtype=fast.dtype), fast.new_weight(512, 128, fast.dtype, 16)
    )


def main(target):
    platform = imitate(target, compile_only)
    runs = [observe(start(platform, model, **own), serve_traffic) for model, own in RUNS]
    speculative = [
        observe(start(platform, model, **own), serve_with_drafts) for model, own in SPECULATIVE_RUNS
    ]
    launch_the_rest(platform)
    kernels = list(map(describe, compiled.values()))
    print(json.dumps({"kernels": kernels, "runs": runs, "speculative": speculative}))


if __name__ == "__main__":
    main(sys.argv[1])
