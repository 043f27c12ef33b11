"""The folder that stands for a GGUF model, which is made once on each machine."""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from shoal import __version__
from shoal.errors import ShoalError
from shoal.host import host_name

PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_FORMAT = 3  # of the folder. Raise it when a file would be translated differently
_SAMPLED_BYTES = 1 << 20


def is_gguf(path: Path) -> bool:
    """By its name, or else by its first bytes, since Ollama's files are named for their digests."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    try:
        return path.is_file() and _start_of(path, 4) == b"GGUF"
    except ShoalError:
        return False


def part_names(name: str) -> list[str]:
    """Of all the parts of the model that this file is one of."""
    if not (part := PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]


def gguf_folder(path: Path) -> Path:
    """It has the model's config and tokenizer as Hugging Face's files, and an index of tensors."""
    parts = [path.absolute().with_name(name) for name in part_names(path.name)]
    for number, part in enumerate(parts, 1):
        if not part.is_file():
            what = (
                f"part {number} of {len(parts)} of the model," if parts[1:] else "the model's file"
            )
            raise ShoalError(f"{what} {part}{',' * bool(parts[1:])} is missing on {host_name()}")
    key = hashlib.sha256(repr([__version__, _FORMAT, *map(_state, parts)]).encode()).hexdigest()
    name = f"{parts[0].stem[:100]}-{key[:24]}"
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shoal", "gguf")
    try:
        return _made(root / name, parts)
    except OSError:  # the cache may be read-only
        return _made(_temporary_root() / name, parts)


def _made(folder: Path, parts: list[Path]) -> Path:
    """It appears only when whole, since several workers may make it at once."""
    if folder.is_dir():
        return folder
    from shoal.models.gguf.translation import translate  # it needs the gguf package

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as staging:
        for name, content in translate(parts).items():
            (file := Path(staging, folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        try:
            Path(staging, folder.name).rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder


def _state(path: Path) -> tuple[object, ...]:
    """A file that is written twice within a tick of the clock may keep its times."""
    stat, start = path.stat(), hashlib.sha256(_start_of(path, _SAMPLED_BYTES)).digest()
    return str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, start


def _start_of(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ShoalError(f"can't read {path}: {error.strerror}") from None


@cache
def _temporary_root() -> Path:
    root = tempfile.mkdtemp(prefix="shoal-gguf-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
