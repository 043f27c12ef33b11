"""Keeps a check's verdict on disk, for later starts on the same hardware and software."""

import hashlib
import json
import logging
import os
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from pydantic import TypeAdapter

import shoal.kernels
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.messages import StartupCheck
from shoal.kernels.fallbacks import GRAPHS, OPERATIONS, next_choices

logger = logging.getLogger(__name__)

_SOURCES = (Path(shoal.kernels.__file__).parent, Path(__file__).parent)
_DRIVER_FILES = (
    "/proc/driver/nvidia/version",
    "/sys/module/amdgpu/version",
    "/usr/local/Ascend/driver/version.info",
)


class VerdictCache:
    """One verdict's file. A file that can't be read or written is as if there were none."""

    def __init__(self, spec: EngineSpec, checked: object) -> None:
        """`checked` is whatever else the verdict depends on, and counts by its `repr`."""
        import triton

        self._kernels = kernels = spec.kernels
        versions = (_driver(), torch.__version__, triton.__version__)
        files = (file for folder in _SOURCES for file in sorted(folder.rglob("*.py")))
        parts = (kernels.arithmetic, spec.source.dtype, versions, checked)
        digest = hashlib.sha256(repr(parts).encode() + b"".join(map(Path.read_bytes, files)))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        self._path = cache / "shoal" / "startup_checks" / f"{digest.hexdigest()[:32]}.json"

    def read(self) -> StartupCheck | None:
        try:
            found = TypeAdapter(StartupCheck).validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        is_sound = found.verdict != "skipped" and all(
            name in (*OPERATIONS, GRAPHS) and choice in next_choices(self._kernels, name)
            for name, choice in found.fallbacks.items()
        )
        return replace(found, is_cached=True) if is_sound else None

    def write(self, found: StartupCheck) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                json.dump(asdict(found), file)
            os.replace(file.name, self._path)  # other workers may be reading it
        except OSError as error:
            logger.info("Couldn't keep the start-up check's verdict: %s", error)


def _driver() -> list[str]:
    found = []
    for name in _DRIVER_FILES:
        with suppress(OSError):
            found.append(Path(name).read_text())
    with suppress(OSError):  # a sandbox may lack those files, but the library's name has it too
        found += re.findall(r"libcuda\.so[\d.]*", Path("/proc/self/maps").read_text())[:1]
    return found
