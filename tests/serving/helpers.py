import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil


def guarded_environment(log):
    log.touch()
    return os.environ | {
        "PYTHONPATH": str(Path(__file__).parent / "guard"),
        "OUTBOUND_LOG": str(log),
    }


def shoal(*arguments, **options):
    command = [sys.executable, "-m", "shoal", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def error_line(*arguments, **options):
    """Run a command that must fail, and say why in one line."""
    finished = shoal(*arguments, **options)
    assert finished.returncode == 1
    [line] = finished.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def replicas(url, **options):
    return httpx.get(f"{url}/status", **options).json()["replicas"]


def events(lines):
    """A stream's JSON events. It must end with [DONE]."""
    *data, last = [line.removeprefix("data: ") for line in lines if line]
    assert last == "[DONE]"
    return [json.loads(line, parse_constant=lambda name: 1 / 0) for line in data]


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def survivors(processes):
    return [p for p in psutil.wait_procs(processes, timeout=0)[1] if p.status() != "zombie"]
