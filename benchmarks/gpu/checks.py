"""The stages that ask whether results are right."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gpu.shapes import Setup
from shoal import LLM, SamplingParams, ShoalError
from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.checks.kernel_checks import check_kernels
from shoal.kernels import choose_kernels
from shoal.kernels.graphs import GraphRecorder
from shoal.tools import doctor
from shoal.tools.cuda_stack import CudaStack


def machine(setup: Setup) -> Iterator[Finding]:
    yield doctor.describe_software()
    yield from CudaStack.detect().findings()
    try:
        platform = setup.platform
        if not platform.is_accelerator:
            choose_kernels(setup.config(), platform, torch.bfloat16)  # it needs the interpreter
    except ShoalError as error:
        yield Finding("Device", "FAILED", str(error))
        return
    yield doctor.describe_platform(platform)
    chosen = choose_kernels(setup.config(), platform, torch.bfloat16)
    yield Finding("Kernels", "", chosen.name)
    yield from doctor.describe_ceilings(chosen)


def kernels(setup: Setup, type_name: str, exact: str = "") -> Iterator[Finding]:
    config = setup.config(dtype=type_name, exact=bool(exact))
    dtype = getattr(torch, config.dtype)
    chosen = choose_kernels(config, setup.platform, dtype)
    for finding in check_kernels(chosen, dtype, setup.shape.kernel_sizes):
        yield replace(finding, name=f"{f'{type_name} {exact}'.strip()}: {finding.name}")


def accuracy(setup: Setup) -> Iterator[Finding]:
    """A checkpoint streamed from disk, against transformers in fp32."""
    from transformers import AutoModelForCausalLM

    prompt = _prompts(setup, 1)[0]

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(setup.platform.device)
        with torch.no_grad():
            return model(torch.tensor([prompt], device=model.device)).logits[0].float().cpu()

    def error(logits: torch.Tensor, truth: torch.Tensor) -> float:
        return float(((logits - truth).norm(dim=1) / truth.norm(dim=1)).quantile(0.9))

    def check(dtype: str) -> tuple[Verdict, str]:
        truth = theirs(torch.float32)
        with small_llm(setup, folder, dtype=dtype, enforce_eager=True) as llm:
            ours = error(llm.logits(prompt), truth)
        # No engine reaches 0.5% in bf16, which has eight bits.
        allowed = max(0.005, error(theirs(torch.bfloat16), truth)) if dtype == "bf16" else 0.005
        return verdict(ours <= allowed), f"error {ours:.2%}, allowed {allowed:.2%}"

    with _checkpoint(setup) as folder:
        for dtype in ("fp16", "bf16"):
            yield Finding.of(f"logits against transformers, {dtype}", partial(check, dtype))


def replay(setup: Setup) -> Iterator[Finding]:
    """Padded graphs with overlapped steps, against eager steps taken one at a time."""
    if not GraphRecorder.is_supported(setup.platform):
        yield Finding("graph replay", "skipped", "this device has no graphs")
        return
    prompts = _prompts(setup, max(setup.shape.batches) // 5 + 3)
    common = {"logprobs": 2, "top_k": 50, "top_p": 0.9, "frequency_penalty": 0.5}
    common |= {"logit_bias": {7: 1}}
    params = [SamplingParams(max_tokens=3 + i, seed=i, **common) for i in range(len(prompts))]

    def answers(llm: LLM, chosen: slice = slice(None)) -> list[Any]:
        return [result.logprobs for result in llm.generate(prompts[chosen], params[chosen])]

    def against_eager() -> tuple[Verdict, str]:
        graphs, eager = (small(exact=True, enforce_eager=flag) for flag in (False, True))
        return same_bits(answers(graphs), answers(eager))

    def alone() -> tuple[Verdict, str]:
        cramped = small(exact=True, enforce_eager=True, max_num_batched_tokens=7)
        return same_bits(answers(small(exact=True))[-1:], answers(cramped, slice(-1, None)))

    def with_cublas() -> tuple[Verdict, str]:
        # Rounding follows the batch here, so score the replayed tokens again by eager prefill.
        replayed, scorer = answers(small()), small(enforce_eager=True)
        texts = [
            p + [e.token_id for e in answer] for p, answer in zip(prompts, replayed, strict=True)
        ]
        scored = scorer.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        worst = max(
            abs(ours.logprob - theirs.logprob)
            for answer, result in zip(replayed, scored, strict=True)
            for ours, theirs in zip(answer, result.prompt_logprobs[-len(answer) :], strict=True)
        )
        return verdict(worst <= 0.02), f"logprobs differ by {worst:.4f} at most, allowed 0.02"

    def no_stray_waits() -> tuple[Verdict, str]:
        llm, scored = small(), SamplingParams(max_tokens=2, prompt_logprobs=1)
        return never_waits(setup, lambda: (answers(llm), llm.generate(prompts[0], scored)))

    with _checkpoint(setup) as folder:
        small = partial(small_llm, setup, folder, dtype="fp16")
        yield Finding.of("graph replay against eager, exact", against_eager)
        yield Finding.of("graph replay against eager, cuBLAS", with_cublas)
        yield Finding.of("in a batch against alone, exact", alone)
        yield Finding.of("no stray synchronisation", no_stray_waits)


def same_bits(ours: list[Any], theirs: list[Any]) -> tuple[Verdict, str]:
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    return verdict(same == len(ours)), f"{same} of {len(ours)} answers have the same bits"


def never_waits(setup: Setup, work: Callable[[], object]) -> tuple[Verdict, str]:
    """But for events, by which the engine waits for a step's tokens."""
    if setup.platform.device_type != "cuda":
        return "skipped", "torch can only watch CUDA for this"
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
        try:
            torch.zeros(1, device="cuda").item()
        except RuntimeError:
            return "ok", "torch was set to raise on any, and raised only on a planted one"
        return "FAILED", "torch didn't notice a planted synchronisation"
    finally:
        torch.cuda.set_sync_debug_mode("default")


def small_llm(setup: Setup, folder: str, **changes: Any) -> LLM:
    pool = setup.shape.context_tokens * 128
    share = 0.4  # other stages run beside this one
    return LLM(
        folder, **setup.options(kv_cache_tokens=pool, gpu_memory_utilization=share, **changes)
    )


def _prompts(setup: Setup, count: int) -> list[list[int]]:
    draw, longest = random.Random(0), setup.shape.context_tokens
    lengths = [longest, *(draw.randint(1, longest) for _ in range(count - 1))]
    return [draw.choices(range(100), k=length) for length in lengths]


@contextmanager
def _checkpoint(setup: Setup) -> Iterator[str]:
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    config = AutoConfig.for_model(**setup.shape.model | setup.shape.shrunk, eos_token_id=None)
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_config(config).bfloat16()
        model.save_pretrained(folder, max_shard_size="80MB")
        yield folder
