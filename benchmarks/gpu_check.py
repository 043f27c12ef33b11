"""Checks the GPU path and times it, in under eight minutes, and prints one table.

It runs from a bare checkout, with no network, no Ray and no built extension. Beside torch, triton
and transformers, it needs llguidance, pydantic and psutil. docs/gpu.md explains the rows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from shoal.tools.findings import Finding

# Each stage, and when it must be over. A stage's sections run side by side, each in a process of
# its own, since a fault on a GPU ruins the process that it happens in.
STAGES = [
    (["machine"], 70),
    (["kernels bf16", "kernels bf16 exact", "kernels fp16 exact", "kernels fp32 exact"], 175),
    (["accuracy", "replay", "ranks"], 250),
    (["speed"], 310),
    (["speed exact"], 360),
    (["speed int4"], 415),
    (["speed transformers"], 465),
]


def run_section(section: str, deadline: float) -> list[Finding]:
    """A section's findings, including those from before a crash or the deadline."""
    with tempfile.NamedTemporaryFile("r") as results:
        command = [sys.executable, __file__, *sys.argv[1:], "--section", section, results.name]
        try:
            status = subprocess.run(command, timeout=deadline - time.monotonic()).returncode
            trouble = status and f"its process ended with status {status}"
        except subprocess.TimeoutExpired:
            trouble = "it ran out of time"
        findings = [Finding(**json.loads(line)) for line in results]
    print(f"{section}: {trouble or 'done'}", file=sys.stderr)
    return [*findings, Finding(section, "FAILED", trouble)] if trouble else findings


def write_section(section: str, path: str, options: argparse.Namespace) -> None:
    from gpu import checks, ranks, shapes, speed

    name, *words = section.split()
    setup = shapes.Setup(options.device, shapes.TOY if options.toy else shapes.LLAMA_8B)
    sections = {
        "machine": checks.machine,
        "kernels": checks.kernels,
        "accuracy": checks.accuracy,
        "replay": checks.replay,
        "ranks": ranks.measure,
        "speed": speed.measure,
    }
    with open(path, "w") as results:
        for finding in sections[name](setup, *words):
            print(json.dumps(asdict(finding)), file=results, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for Triton's interpreter")
    parser.add_argument("--only", default="", help="run the sections whose names begin so")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--section", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.section:
        return write_section(*options.section, options)

    patience = 2 if options.toy else 1  # the interpreter is slow, and may share its cores
    began, checked, timed = time.monotonic(), [], []
    for sections, seconds in STAGES:
        chosen = [section for section in sections if section.startswith(options.only)]
        with ThreadPoolExecutor() as threads:
            results = threads.map(partial(run_section, deadline=began + seconds * patience), chosen)
        for section, findings in zip(chosen, results, strict=True):
            (timed if section.startswith("speed") else checked).extend(findings)
        if "machine" in chosen and any(row.name == "Set-up" for row in checked):
            break  # there is no device to go on with

    table = checked + sorted(timed, key=lambda row: row.name.split(":")[0])
    if not table:
        parser.error(f"no section begins with {options.only!r}")
    if options.json:
        print(json.dumps([asdict(row) for row in table]))
    else:
        print(*(row.row(max(len(each.name) for each in table)) for row in table), sep="\n")
    return sys.exit(any(row.has_failed for row in table))


if __name__ == "__main__":
    main()
