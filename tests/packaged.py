"""Test data that other Python packages ship. It is others' work, so it is only downloaded."""

import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal-tests"


def packaged_files(requirement, pattern):
    """A folder with that package's files whose paths end as the pattern does."""
    if not (folder := CACHE / requirement).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            download = ["download", "--quiet", "--no-deps", "--dest", scratch, requirement]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            [archive] = Path(scratch).iterdir()
            (found := Path(scratch, "found")).mkdir()
            for name, content in _files(archive, lambda name: PurePosixPath(name).match(pattern)):
                (found / PurePosixPath(name).name).write_bytes(content)
            with suppress(OSError):  # another test process was quicker
                found.replace(folder)
    return folder


def _files(archive, is_wanted):
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            yield from ((name, wheel.read(name)) for name in filter(is_wanted, wheel.namelist()))
    else:
        with tarfile.open(archive) as source:
            members = (member for member in source if is_wanted(member.name))
            yield from ((member.name, source.extractfile(member).read()) for member in members)
