"""Has a model describe pictures, and compares its logprobs with those of transformers in fp32."""

import argparse
import time
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from shoal import LLM, SamplingParams

QUESTIONS = ("Describe this picture.", "What colours does it have?")


def chat_about(picture: Image.Image, question: str, kind: str) -> list[dict[str, object]]:
    parts = [{"type": kind, kind: picture}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=48)
    options = parser.parse_args()

    llm, params = LLM(options.model), {"max_tokens": options.max_tokens, "temperature": 0}
    processor = AutoProcessor.from_pretrained(options.model)
    reference = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    print("| Picture | Tokens | Worst logprob | Seconds | Asked again: cached, seconds | Answer |")
    print("|---|---|---|---|---|---|")
    for path in options.pictures:
        picture, results, seconds = Image.open(path), [], []
        for question in QUESTIONS:
            began = time.perf_counter()
            chat = chat_about(picture, question, "image_pil")
            results += llm.chat(chat, SamplingParams(**params, logprobs=0))
            seconds.append(time.perf_counter() - began)
        first, second = results
        upright = ImageOps.exif_transpose(picture).convert("RGB")
        inputs = processor.apply_chat_template(
            chat_about(upright, QUESTIONS[0], "image"),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        assert inputs["input_ids"][0].tolist() == first.prompt_token_ids
        ids, count = torch.tensor([first.prompt_token_ids + first.token_ids]), len(first.token_ids)
        pixels = {key: value for key, value in inputs.items() if key.startswith("pixel")}
        with torch.no_grad():
            theirs = reference(ids, **pixels).logits[0, -count - 1 : -1].log_softmax(1)
        ours = torch.tensor([each.logprob for each in first.logprobs])
        error = (ours - theirs[range(count), first.token_ids]).abs().max()
        cells = [path.name, len(first.prompt_token_ids), f"{error:.4f}", f"{seconds[0]:.1f}"]
        cells += [f"{second.cached_tokens}, {seconds[1]:.1f}", " ".join(first.text.split())]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
