"""GGUF files against transformers, which dequantises each itself. docs/gguf.md has the results."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from shoal import LLM
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.hub import find_model

MB = 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--original", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "CONTRIBUTING.md")
    parser.add_argument("--tokens", type=int, default=512, help="whose logits are compared")
    options = parser.parse_args()
    text = options.text.read_text()
    tokens = Tokenizer.load(find_model(options.original, weights=False)).encode(text)
    prompt = tokens[: options.tokens]

    print("| File | Size | Weights in memory | Worst logit error | Same tokens |")
    print("|---|---|---|---|---|")
    for file in options.files:
        reference = AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32
        )
        with torch.no_grad(), LLM(file) as llm:
            theirs, ours = reference(torch.tensor([prompt])).logits[0], llm.logits(prompt)
            is_same = Tokenizer.load(llm.folder).encode(text) == tokens
        error = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
        held = EngineSpec.resolve(EngineConfig(model=str(file))).weight_bytes
        sizes = f"{file.stat().st_size / MB:.1f} MB | {held / MB:.1f} MB"
        print(
            f"| {file.name} | {sizes} | {error:.2%} | {is_same}, of {len(tokens):,} |", flush=True
        )


if __name__ == "__main__":
    main()
