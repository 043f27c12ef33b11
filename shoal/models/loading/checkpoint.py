"""A folder's weights."""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import torch

from shoal.errors import ShoalError
from shoal.host import usable_cores
from shoal.kernels.platforms import Platform
from shoal.kernels.transfers import streaming_to
from shoal.models.loading.digests import file_digest
from shoal.models.loading.gguf_tensors import tensor_files
from shoal.models.loading.spelling import Spelling
from shoal.models.loading.tensor_files import Header, TensorFile, forget_pickles
from shoal.models.quantization.schemes import UNUSED_TENSORS
from shoal.models.weight_slots import FLOATS, Slot, Spec, Window, row_pieces

Progress = Callable[[float], None]  # is told the share that has been loaded, from 0 to 1

# Copies that exporters leave in: a tied head, and frequencies that follow from the config.
_REDUNDANT = ("lm_head.weight", "rotary_emb.inv_freq")

_SAMPLED_BLOCKS, _BLOCK_BYTES = 1024, 4096

_OLD_NORM = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")


class _FileWithOldNorms(TensorFile):
    """Gives a LayerNorm's `gamma` and `beta`, as in early BERT checkpoints, today's names."""

    def __init__(self, file: TensorFile) -> None:
        self._file, self.path, self.paths = file, file.path, file.paths
        self._stored = {
            _OLD_NORM.sub(lambda old: "weight" if old[0] == "gamma" else "bias", name): name
            for name in file.headers
        }
        if len(self._stored) < len(file.headers):
            raise ShoalError(f"{file.path} has a LayerNorm under both its old and its new names")
        self.headers = {name: file.headers[stored] for name, stored in self._stored.items()}

    def read(self, name: str, window: Window | None = None) -> torch.Tensor:
        return self._file.read(self._stored[name], window)


class Checkpoint:
    """The weight files of one folder, which it checks against a model and loads into it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, TensorFile] = {}  # by the name of each tensor, in stored order
        with self.reading():
            for stored in tensor_files(folder):
                is_old = any(map(_OLD_NORM.search, stored.headers))
                file = _FileWithOldNorms(stored) if is_old else stored
                for name in file.headers:
                    if name in self.files:
                        both = f"{self.files[name].path.name} and {file.path.name}"
                        raise ShoalError(f"{folder}: {name} is in both {both}")
                    self.files[name] = file

    @property
    def dtype(self) -> torch.dtype:
        """The type that most of the floating-point weights have."""
        elements: Counter[object] = Counter()
        for name, file in self.files.items():
            if "scale" not in name:
                header = file.headers[name]
                elements[header.decoded_dtype or header.dtype] += math.prod(header.shape)
        return max(FLOATS, key=elements.__getitem__)

    @cached_property
    def digest(self) -> str:
        """Of every byte of the files, wherever they lie."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            paths = {path for file in self.files.values() for path in file.paths}
            each = pool.map(file_digest, sorted(paths))
            return hashlib.sha256("".join(each).encode()).hexdigest()

    def sample(self) -> bytes:
        """A digest of 4 MiB from all through the files, by which older batch jobs name a model."""
        digest, paths = hashlib.sha256(), sorted({file.path for file in self.files.values()})
        blocks = max(_SAMPLED_BLOCKS // len(paths), 8)
        for path in paths:
            with path.open("rb", buffering=0) as file:
                size = path.stat().st_size
                for offset in range(0, size, max(size // blocks, _BLOCK_BYTES)):
                    digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
        return digest.digest()

    def has_a_head_of_its_own(self, spell: Spelling) -> bool:
        """Fine-tuning may untie a head and leave the config saying otherwise."""
        names = (spell("model.embed_tokens.weight"), spell("lm_head.weight"))
        if not all(name in self.files for name in names):
            return False
        first, second = (self.files[name].headers[name] for name in names)
        with self.reading():
            return first != second or any(
                not torch.equal(*(self.files[name].read(name, rows) for name in names))
                for rows in row_pieces(tuple(map(range, first.shape)))
            )

    def check(self, slots: list[Slot], unused: tuple[str, ...], is_quantised: bool) -> None:
        """Raise unless the tensors here are those of `slots`, or have an `unused` prefix."""
        specs = {name: spec for slot in slots for name, spec in slot.tensors.items()}
        check_names(str(self._folder), self.files, specs, unused, is_quantised)
        for name, spec in specs.items():
            check_header(f"{self.files[name].path}: {name}", self.files[name].headers[name], spec)

    def check_part(self, slots: list[Slot]) -> None:
        """As `check`, but any other tensors may be here too."""
        self.check(slots, unused=("",), is_quantised=False)

    def load(self, slots: list[Slot], platform: Platform, progress: Progress) -> None:
        """Fill the slots, reading each file from front to back."""
        place_of = {name: place for place, name in enumerate(self.files)}
        total, done = sum(slot.elements for slot in slots), 0
        with self.reading(), streaming_to(platform) as send:
            # By each one's first tensor, and stably, which keeps the order that `Slot` promises.
            for slot in sorted(
                slots, key=lambda slot: min(map(place_of.__getitem__, slot.tensors))
            ):
                for first_row, windows in slot.pieces():
                    piece = [self.files[name].read(name, part) for name, part in windows.items()]
                    send(piece, partial(slot.write, first_row))
                    done += sum(tensor.numel() for tensor in piece)
                    progress(done / total)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A pickle stays open from one read to the next, until this ends."""
        try:
            yield
        finally:
            forget_pickles()


def check_names(
    origin: str,
    names: Collection[str],
    wanted: Collection[str],
    unused: tuple[str, ...],
    is_quantised: bool,
) -> None:
    if missing := [name for name in wanted if name not in names]:
        raise ShoalError(f"{origin}: the checkpoint lacks {_some(missing)}")
    endings = _REDUNDANT + (UNUSED_TENSORS if is_quantised else ())
    others = (name for name in names if name not in wanted)
    if spare := [n for n in others if not n.endswith(endings) and not n.startswith(unused)]:
        raise ShoalError(f"{origin}: config.json has no place for {_some(spare)}")


def check_header(where: str, stored: Header, spec: Spec) -> None:
    is_one_scale = spec.shape == (1, 1) and math.prod(stored.shape) == 1
    if stored.shape != spec.shape and not is_one_scale:
        raise ShoalError(
            f"{where} has shape {list(stored.shape)}, but config.json implies {list(spec.shape)}"
        )
    if stored.dtype not in spec.dtypes:
        found, *wanted = (str(t).removeprefix("torch.") for t in (stored.dtype, *spec.dtypes))
        raise ShoalError(f"{where} has type {found}, not {' or '.join(wanted)}")


def _some(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
