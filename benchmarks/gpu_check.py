"""Checks the GPU path and times it, in half an hour at most, and prints one table.

It runs from a bare checkout with no network, and needs only torch, triton, transformers and
pydantic. docs/gpu.md explains the rows.
"""

import argparse
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from gpu.results import Results

from shoal.engine.checks.findings import Finding, Verdict

# Groups of stages that run side by side, most valuable first, with each group's share of the time.
# A stage has a process of its own, since a fault on a GPU ruins the process that it happens in.
SCHEDULE = [
    (["machine"], 30),
    (["accuracy", "kernels bf16", "replay"], 130),
    (["speed"], 130),
    (["replay mtp", "replay draft", "replay ngram"], 90),
    (["kernels bf16 exact", "kernels fp16 exact", "kernels fp32 exact", "ranks"], 130),
    (["sparse DeepSeek-V3.2", "sparse DeepSeek-V4-Flash"], 180),
    (["speed operations"], 70),
    (["speed exact"], 120),
    (["speed fp8"], 120),
    (["speed Qwen3-30B-A3B"], 150),
    (["speed cold tier"], 60),
    (["speed int4"], 120),
    (["speed gpt-oss-20b"], 120),
    (["speed Qwen3.5-0.8B"], 120),
    (["speed transformers"], 40),
]
GRACE_SECONDS = 1  # in which a late stage prints its stack


class Stage:
    """A child process, with whatever processes and temporary files it makes."""

    def __init__(self, name: str, seconds: float, stack: ExitStack) -> None:
        self.name, self._seconds, self._deadline = name, seconds, time.monotonic() + seconds
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._file = Path(folder, "findings.jsonl")
        self._file.touch()
        own = ["--seconds", str(seconds), "--stage", name, str(self._file)]
        self._process = subprocess.Popen(
            [sys.executable, __file__, *sys.argv[1:], *own],
            env=os.environ | {"TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            process_group=0,
        )
        stack.callback(self._kill)

    def poll(self) -> list[Finding] | None:
        """None while it runs. Findings from before a crash or the time limit are kept."""
        status, now = self._process.poll(), time.monotonic()
        if status is None and now < self._deadline + GRACE_SECONDS:
            return None
        self._kill()
        whole_lines = self._file.read_text().split("\n")[:-1]
        findings = [Finding(**json.loads(line)) for line in whole_lines]
        if status == 0:
            return findings
        late = f"it ran out of time after {self._seconds:.0f} s"
        trouble = late if now >= self._deadline else f"its process ended with status {status}"
        return [*findings, Finding(self.name, "FAILED", trouble)]

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a driver may hold on to it
            self._process.wait(GRACE_SECONDS)


def run_side_by_side(names: list[str], seconds: float) -> Iterator[tuple[str, list[Finding]]]:
    """Each stage's findings, as it ends."""
    with ExitStack() as stack:
        running = [Stage(name, seconds, stack) for name in names]
        while running:
            time.sleep(0.1)
            for stage in running.copy():
                if (findings := stage.poll()) is not None:
                    running.remove(stage)
                    yield stage.name, findings


def run_schedule(names: list[str], seconds: float, results: Results) -> None:
    """The time that a group doesn't use is shared among the later ones."""
    began = time.monotonic()
    groups = [([name for name in group if name in names], share) for group, share in SCHEDULE]
    groups = [(group, share) for group, share in groups if group]
    for index, (group, share) in enumerate(groups):
        left = seconds - (time.monotonic() - began)
        limit = max(left * share / sum(share for _, share in groups[index:]) - GRACE_SECONDS, 0.1)
        for name, findings in run_side_by_side(group, limit):
            results.add(name, findings)
            failed = sum(row.has_failed for row in findings)
            progress = f"{name}: {failed} of {len(findings)} rows failed"
            print(f"[{time.monotonic() - began:3.0f} s] {progress}", file=sys.stderr)
            if any(row.name == "Device" and row.has_failed for row in findings):
                return  # no stage can run without one


def be_stage(stage: str, path: str, options: argparse.Namespace) -> None:
    """In the child process."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.seconds, exit=True)
    tracebacks = logging.getLogger(Finding.__module__)
    tracebacks.addHandler(logging.StreamHandler())
    tracebacks.setLevel(logging.DEBUG)

    def write(finding: Finding) -> None:
        with open(path, "a") as file:
            print(json.dumps(asdict(finding)), file=file)

    def run() -> tuple[Verdict, str]:
        from gpu import (
            checks,
            cold_tier,
            interpreter,
            operations,
            ranks,
            shapes,
            sparse,
            speculation,
            speed,
        )

        interpreter.allow_new_numpy()
        name, *words = stage.split()
        if name in ("accuracy", "replay", "sparse"):  # they are checks, and start many engines
            os.environ.setdefault("SHOAL_STARTUP_CHECK", "0")
        shape = shapes.TOY if options.toy else shapes.LLAMA_8B
        setup = shapes.Setup(options.device, shape, 0 if options.toy else options.tuning_seconds)
        kinds = {
            "machine": checks.machine,
            "kernels": checks.kernels,
            "accuracy": checks.accuracy,
            "replay": speculation.replay if words else checks.replay,
            "ranks": ranks.measure,
            "sparse": sparse.check,
            "speed": speed.measure,
        }
        own = {"speed operations": operations.measure, "speed cold tier": cold_tier.measure}
        for finding in own[stage](setup) if stage in own else kinds[name](setup, *words):
            write(finding)
        return "ok", ""

    if (whole := Finding.of(stage, run)).has_failed:
        write(whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--toy",
        action="store_true",
        default=os.environ.get("TRITON_INTERPRET") == "1",
        help="tiny sizes; on in Triton's interpreter",
    )
    parser.add_argument("--only", default="", help="run the stages whose names begin so")
    parser.add_argument("--seconds", type=float, default=1800, help="the limit for the whole run")
    parser.add_argument("--tuning-seconds", type=float, default=30, help="for each timed model")
    parser.add_argument("--results", type=Path, default="gpu_check.json", help="the results file")
    parser.add_argument("--resume", action="store_true", help="skip the stages that have passed")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        return be_stage(*options.stage, options)

    chosen = [name for group, _ in SCHEDULE for name in group if name.startswith(options.only)]
    if not chosen:
        parser.error(f"no stage begins with {options.only!r}")
    try:
        settings = {"device": options.device, "toy": options.toy}
        results = Results(options.results, settings, must_match=options.resume)
        to_run = [name for name in chosen if not (options.resume and results.has_passed(name))]
        results.forget(to_run)
    except (OSError, ValueError) as error:
        parser.error(f"can't use {options.results}: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_schedule(to_run, options.seconds, results)
    except KeyboardInterrupt:
        print("Stopped. Add --resume to continue from here.", file=sys.stderr)
        return sys.exit(130)

    checked = results.findings([name for name in chosen if not name.startswith("speed")])
    timed = results.findings([name for name in chosen if name.startswith("speed")])
    table = checked + sorted(timed, key=lambda row: row.name.split(":")[0])
    if options.json:
        print(json.dumps([asdict(row) for row in table]))
    else:
        print(*(row.row(max(len(each.name) for each in table)) for row in table), sep="\n")
    return sys.exit(any(row.has_failed for row in table))


if __name__ == "__main__":
    main()
