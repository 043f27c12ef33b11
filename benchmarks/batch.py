"""A batch job against `LLM.generate`, and against itself at ten times the rows.

docs/batch.md has the results.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from shoal import LLM, SamplingParams


def make_prompts(count: int, options: argparse.Namespace) -> list[list[int]]:
    draw, token_ids = random.Random(0), range(options.vocab_size // 30, options.vocab_size)
    return [draw.choices(token_ids, k=options.prompt_tokens) for _ in range(count)]


def time_generate(prompts: list[list[int]], options: argparse.Namespace) -> float:
    params = SamplingParams(max_tokens=options.new_tokens, temperature=0, ignore_eos=True)
    with LLM(options.model) as llm:
        began = time.perf_counter()
        llm.generate(prompts, params)
        return time.perf_counter() - began


def time_job(prompts: list[list[int]], options: argparse.Namespace) -> tuple[float, float, int]:
    """The seconds to start, the seconds after that, and the driver's peak memory in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        source, peak = Path(folder, "in.jsonl"), 0
        with source.open("w") as file:
            for index, prompt in enumerate(prompts):
                row = {
                    "custom_id": f"r{index}",
                    "url": "/v1/completions",
                    "body": {"prompt": prompt},
                }
                print(json.dumps(row), file=file)
        command = [sys.executable, "-m", "shoal", "batch", options.model, "--json"]
        command += ["--input", str(source), "--output", f"{folder}/out.jsonl"]
        command += [f"--max-tokens={options.new_tokens}", "--temperature=0", "--ignore-eos"]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as driver:
            while driver.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, driver.memory_info().rss)
                time.sleep(0.2)
            summary = json.load(driver.stdout)
    assert summary["completion_tokens"] == len(prompts) * options.new_tokens, summary
    return summary["startup_seconds"], summary["seconds"], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--vocab-size", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-tenfold", action="store_true")
    options = parser.parse_args()

    prompts, jobs, shares = make_prompts(options.rows, options), [], []
    for _ in range(options.rounds):
        alone = time_generate(prompts, options)
        jobs.append(time_job(prompts, options))
        shares.append(alone / jobs[-1][1])
        print(f"LLM.generate {alone:.1f} s, the job {jobs[-1][1]:.1f} s", flush=True)
    spread = f"{min(shares):.0%} to {max(shares):.0%}"
    print(f"The job has {statistics.median(shares):.0%} of the throughput ({spread})", flush=True)
    if options.no_tenfold:
        return

    small = [statistics.median(figures) for figures in zip(*jobs, strict=True)]
    large = time_job(make_prompts(10 * options.rows, options), options)
    print("| Rows | Start-up | Time after that | The driver's peak memory |\n|---|---|---|---|")
    for rows, (startup, seconds, peak) in {options.rows: small, 10 * options.rows: large}.items():
        print(f"| {rows:,} | {startup:.0f} s | {seconds:.1f} s | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
