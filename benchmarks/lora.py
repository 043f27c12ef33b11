"""A batch that mixes LoRA adapters, against the base model alone, in alternating rounds.

peft makes the adapters, with random weights on every projection. The base model runs in an engine
that has no slots for any.
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from shoal import LLM, SamplingParams

# Streams, and the tokens in each one's prompt and answer.
WORKLOADS = {"8 streams": (8, 32, 128), "32 streams": (32, 32, 128), "prompts": (16, 512, 1)}


def write_adapters(name: str, parent: Path, count: int, rank: int) -> dict[str, Path]:
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    for index in range(count):
        torch.manual_seed(index)
        for key, tensor in model.named_parameters():
            if ".lora_" in key:
                tensor.data.normal_(std=0.02)
        model.save_pretrained(str(parent / str(index)))
    return {str(index): parent / str(index) for index in range(count)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="by default, all")
    options = parser.parse_args()

    settings = {"quantization": options.quantization, "enable_prefix_caching": False}
    with tempfile.TemporaryDirectory() as parent:
        modules = write_adapters(options.model, Path(parent), options.adapters, options.rank)
        adapted = LLM(options.model, lora_modules=modules, max_loras=len(modules), **settings)
    base = LLM(options.model, **settings)
    print("| Workload | Base, tokens/s | Mixed, as a share of that (range) |\n|---|---|---|")
    for name in options.workload or WORKLOADS:
        streams, length, answer = WORKLOADS[name]
        params = SamplingParams(max_tokens=answer, ignore_eos=True, temperature=0)
        loras = [str(index % len(modules)) for index in range(streams)]
        seconds: dict[LLM, list[float]] = {base: [], adapted: []}
        for index in range(options.rounds + 1):  # the first warms up
            tokens, draw = range(base.model_config.vocab_size), random.Random(index)
            prompts = [draw.choices(tokens, k=length) for _ in range(streams)]
            for llm in (base, adapted)[:: -1 if index % 2 else 1]:
                began = time.perf_counter()
                llm.generate(prompts, params, lora=loras if llm is adapted else None)
                seconds[llm] += [time.perf_counter() - began] if index else []
        params = params.model_copy(update={"logprobs": 0})
        mixed = adapted.generate(prompts, params, lora=loras)
        for prompt, lora, result in list(zip(prompts, loras, mixed, strict=True))[: len(modules)]:
            assert adapted.generate([prompt], params, lora=lora)[0].logprobs == result.logprobs
        shares = [plain / own for plain, own in zip(*seconds.values(), strict=True)]
        rate = streams * (length + answer) / statistics.median(seconds[base])
        share = f"{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})"
        print(f"| {name} | {rate:,.0f} | {share} |", flush=True)


if __name__ == "__main__":
    main()
