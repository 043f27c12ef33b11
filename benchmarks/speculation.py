"""One stream with and without speculation, turn about. The answers must be the same."""

import argparse
import inspect
import json
import textwrap
import time
from pathlib import Path

from shoal import LLM, SamplingParams

CODE = inspect.getsource(textwrap.indent)
PROSE = " ".join(inspect.getdoc(textwrap.dedent).split())
EDITS = [
    f"Rename the variable prefix to margin in this code. Reply with the code.\n\n{CODE}",
    f"Add type hints to this function. Reply with the code.\n\n{CODE}",
    f"Correct the spelling in this text, and change nothing else.\n\n{PROSE.replace('mm', 'm')}",
    f"Quote the sentence of this text that is about tabs, word for word.\n\n{PROSE}",
]


def compare(plain: LLM, guessing: LLM, prompts: list[str], params: SamplingParams) -> str:
    seconds, ratios, before = {plain: 0.0, guessing: 0.0}, [], guessing.stats()
    for index, prompt in enumerate(prompts):
        answers, taken = [], {}
        for llm in (plain, guessing)[:: -1 if index % 2 else 1]:
            llm.reset_cache()
            began = time.perf_counter()
            answers.append(llm.chat([[{"role": "user", "content": prompt}]], params)[0].token_ids)
            taken[llm] = time.perf_counter() - began
            seconds[llm] += taken[llm]
        assert answers[0] == answers[1]
        ratios.append(taken[plain] / taken[guessing])
    guessed = guessing.stats().guessed_tokens - before.guessed_tokens
    accepted = guessing.stats().accepted_tokens - before.accepted_tokens
    speed_up = f"{seconds[plain] / seconds[guessing]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{len(prompts)} | {speed_up} | {accepted} of {guessed}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--every", type=int, default=5, help="take one question in so many")
    options = parser.parse_args()

    lines = options.questions.read_text().splitlines()[:: options.every]
    sets = {"Edits": (EDITS, 256), "MT-Bench": ([json.loads(x)["turns"][0] for x in lines], 96)}
    plain, guessing = LLM(options.model), LLM(options.model, speculate=options.speculate)
    print("| Prompts | Count | Speed-up (range) | Guesses that were right |\n|---|---|---|---|")
    for name, (prompts, length) in sets.items():
        params = SamplingParams(max_tokens=length, temperature=options.temperature, seed=0)
        print(f"| {name} | {compare(plain, guessing, prompts, params)} |", flush=True)


if __name__ == "__main__":
    main()
