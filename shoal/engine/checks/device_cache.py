"""Keeps what a start found on disk, for later starts on the same hardware and software."""

import hashlib
import logging
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import torch
from pydantic import TypeAdapter

import shoal.kernels
from shoal.engine.engine_spec import EngineSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HERE = Path(__file__).parent
_SOURCES = (Path(shoal.kernels.__file__).parent, _HERE, _HERE.with_name("tuning"))
_DRIVER_FILES = (
    "/proc/driver/nvidia/version",
    "/sys/module/amdgpu/version",
    "/usr/local/Ascend/driver/version.info",
)


class DeviceCache(Generic[T]):
    """One result's file. A file that can't be read or written is as if there were none."""

    def __init__(self, spec: EngineSpec, folder: str, kind: type[T], inputs: object) -> None:
        """`inputs` is whatever else the result depends on, and counts by its `repr`."""
        import triton

        self._adapter = TypeAdapter(kind)
        versions = (_driver(), torch.__version__, triton.__version__)
        files = (file for folder in _SOURCES for file in sorted(folder.rglob("*.py")))
        parts = (spec.kernels.arithmetic, spec.source.dtype, versions, inputs)
        digest = hashlib.sha256(repr(parts).encode() + b"".join(map(Path.read_bytes, files)))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        self._path = cache / "shoal" / folder / f"{digest.hexdigest()[:32]}.json"

    def read(self) -> T | None:
        try:
            return self._adapter.validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, found: T) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as file:
                file.write(self._adapter.dump_json(found))
            os.replace(file.name, self._path)  # other workers may be reading it
        except OSError as error:
            logger.info("Couldn't write %s: %s", self._path, error)


def _driver() -> list[str]:
    found = []
    for name in _DRIVER_FILES:
        with suppress(OSError):
            found.append(Path(name).read_text())
    with suppress(OSError):  # a sandbox may lack those files, but the library's name has it too
        found += re.findall(r"libcuda\.so[\d.]*", Path("/proc/self/maps").read_text())[:1]
    return found
