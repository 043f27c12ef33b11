"""What `input_scales` does for each model's accuracy, as docs/models.md gives."""

import argparse
import math
from pathlib import Path

import torch
from perplexity import WINDOW_TOKENS, WINDOWS
from torch import Tensor

from shoal import LLM


def logprobs(llm: LLM, window: list[int]) -> Tensor:
    return llm.logits(window)[:-1].log_softmax(dim=1)


def measure(model: str, quantization: str, text: str) -> list[str]:
    """Perplexity unquantised, quantised, and with the scales; and the last two's divergence."""
    scaled = [LLM(model, quantization=quantization, input_scales=on) for on in (False, True)]
    llms = [LLM(model), *scaled]
    tokens = llms[0].encode(text[: WINDOWS * WINDOW_TOKENS * 6])
    losses, divergences = torch.zeros(3), torch.zeros(3)
    for first in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS):
        window = tokens[first : first + WINDOW_TOKENS]
        truth, *others = (logprobs(llm, window) for llm in llms)
        for index, own in enumerate([truth, *others]):
            losses[index] -= own.gather(1, torch.tensor(window)[1:, None]).mean() / WINDOWS
            divergences[index] += (truth.exp() * (truth - own)).sum(dim=1).mean() / WINDOWS
    for llm in llms:
        llm.close()
    return [f"{math.exp(each):.2f}" for each in losses] + [f"{d:.3f}" for d in divergences[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="its start is scored")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--quantization", default="int4")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    print("| Model | Perplexity unquantised | Without | With | Divergence without | With |")
    print("|---" * 6 + "|")
    for model in options.models:
        print(f"| {' | '.join([model, *measure(model, options.quantization, text)])} |", flush=True)


if __name__ == "__main__":
    main()
