"""Reads the metadata and the list of tensors from a GGUF model's parts. It imports `gguf`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField

from shoal.errors import ShoalError, first_line
from shoal.models.gguf_index import Stored
from shoal.models.keys import Keys

FLOAT_TYPES = ("F32", "F16", "BF16")
TYPES = (*FLOAT_TYPES, "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4")
_MOST_ITEMS = 1 << 22  # in an array. The longest real ones, of merges, have an eighth of that


@dataclass(frozen=True)
class GgufModel:
    """What the headers of a model's parts say."""

    parts: list[Path]
    metadata: Keys
    tensors: dict[str, Stored]

    @classmethod
    def read(cls, parts: list[Path]) -> Self:
        first, tensors = parts[0], dict[str, Stored]()
        for number, path in enumerate(parts):
            metadata, own = _read_part(path, number)
            if not number:
                _check_kind(keys := Keys(metadata, str(first)), first)
            place = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if place != (number, len(parts)):
                raise ShoalError(
                    f"{path} is part {place[0] + 1} of {place[1]}, but isn't named so: the parts' "
                    f"names must end as in -00001-of-{place[1]:05}.gguf"
                )
            if repeated := tensors.keys() & own.keys():
                raise ShoalError(f"{path}: {min(repeated)} is in an earlier part too")
            tensors |= own
        if (count := keys.read("split.tensors.count", int, len(tensors))) != len(tensors):
            raise ShoalError(f"{first} should have {count} tensors in all, but has {len(tensors)}")
        return cls(parts, keys, tensors)

    @property
    def path(self) -> Path:
        return self.parts[0]

    def check_types(self) -> None:
        others = {each.type: name for name, each in self.tensors.items() if each.type not in TYPES}
        if others:
            found = ", ".join(f"{kind} (as in {name})" for kind, name in sorted(others.items()))
            raise ShoalError(
                f"{self.path}: the type {found} is not supported; only {', '.join(TYPES)}"
            )

    def floats(self, name: str) -> list[float]:
        """The values of a small tensor in F32."""
        stored = self.tensors[name]
        if stored.type != "F32":
            raise ShoalError(f"{self.path}: {name} has type {stored.type}, not F32")
        values = np.fromfile(self.parts[stored.part], "<f4", stored.shape[-1], offset=stored.offset)
        return list(map(float, values))


class _Reader(GGUFReader):
    """The package's own reader takes the end of a file for empty values, and may never stop."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        is_array = int(raw_type) == GGUFValueType.ARRAY
        if is_array and (count := self._get(orig_offs + 4, np.uint64)[0]) > _MOST_ITEMS:
            raise ValueError(f"an array in its metadata claims {count} items")
        return super()._get_field_parts(orig_offs, raw_type)


def _read_part(path: Path, number: int) -> tuple[dict[str, Any], dict[str, Stored]]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        if start[:4] != b"GGUF":
            raise ShoalError(f"{path} is not a GGUF file: it begins with {start!r}")
        if start[4:6] == b"\0\0" and any(start[6:]):
            raise ShoalError(f"{path} is big-endian, which is not supported")
        reader = _Reader(path)
        metadata = {name: _value(field) for name, field in reader.fields.items()}
    except ShoalError:
        raise
    except EOFError:
        size = path.stat().st_size
        raise ShoalError(
            f"{path} is truncated: its header describes more than its {size:,} bytes"
        ) from None
    except OSError as error:
        raise ShoalError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ShoalError(f"{path} is corrupt, or of a newer format: {first_line(error)}") from None
    tensors = {}
    for tensor in reader.tensors:
        kind, shape = tensor.tensor_type.name, tuple(map(int, tensor.shape[::-1]))
        shape = shape if kind in FLOAT_TYPES else tensor.data.shape
        if not shape or not all(shape):
            raise ShoalError(f"{path} is corrupt: {tensor.name} is empty")
        tensors[tensor.name] = Stored(number, int(tensor.data_offset), kind, shape)
    return metadata, tensors


def _value(field: ReaderField) -> Any:
    """An fp32 reads as the shortest decimal that rounds to it: 0.7, and not 0.699999988."""
    value = field.contents()
    return float(str(np.float32(value))) if field.types == [GGUFValueType.FLOAT32] else value


def _check_kind(metadata: Keys, path: Path) -> None:
    kind = metadata.read("general.type", str, "model")
    if kind == "mmproj" or metadata.raw.get("general.architecture") == "clip":
        raise ShoalError(f"{path} is a multimodal projector (mmproj): name the model's own file")
    if kind == "adapter":
        raise ShoalError(f"{path} is a LoRA adapter: merge it into its model, and name that file")
    metadata.choose("general.type", ("model",), "model")
