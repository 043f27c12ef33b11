"""`shoal convert`: a checkpoint as safetensors, if asked in a layout of compressed-tensors."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.errors import ShoalError
from shoal.kernels import Packing
from shoal.kernels.weights import INT8_COMPUTE_KINDS
from shoal.models.config import Experts
from shoal.models.files import TEMPLATES_FOLDER, read_json
from shoal.models.hub import pin_revisions
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.quantization.layouts import Scaled
from shoal.models.quantization.quantise import quantise
from shoal.models.quantization.schemes import INT8_COMPUTE_KEY, GgufScheme
from shoal.models.weight_slots import FLOATS
from shoal.models.wrappers import BOUNDS
from shoal.terminal import progress_bar
from shoal.tools.int4_calibration import Rescaling, calibrate

SHARD_BYTES = 2 << 30
# Tensors that keep their own type. Those from `hc_` on are DeepSeek-V4's.
_PRECISE = re.compile(r"scale|e_score|A_log|dt_bias|hc_(attn|ffn|head)|\.ape$|attn_sink|gate\.bias")
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".index.json")


def convert(
    config: EngineConfig, folder: Path, calibration: Path | None = None, encoding: str | None = None
) -> int:
    """Write `config.model` to a new folder, which appears only when whole. Returns its bytes."""
    if calibration and config.quantization != "int4":
        raise ShoalError("calibration is only for --quantization int4")
    if config.input_scales:
        raise ShoalError("a checkpoint has no place for input_scales: for int4, use calibration")
    spec = EngineSpec.resolve(pin_revisions(config))
    if isinstance(spec.source.scheme, GgufScheme):
        raise ShoalError(f"{config.model} can't be converted: serve it as it is")
    if calibration and "generate" not in spec.tasks:
        raise ShoalError("calibration is only for a model that generates text")
    folder = folder.expanduser().resolve()
    if folder.is_relative_to(spec.folder.resolve()):
        raise ShoalError(f"{folder} is the model's own folder, or inside it: name another")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ShoalError(f"{folder} already exists: remove it, or name another")
    rounded = _tensors_to_round(spec)
    with _atomic_folder(folder) as staging:
        rescaling = calibrate(spec, calibration, encoding) if calibration else Rescaling()
        size = _write_shards(_tensors(spec, rounded, rescaling), staging)
        for file in spec.folder.iterdir():
            if file.is_file() and not file.name.endswith(_WEIGHT_ENDINGS):
                shutil.copyfile(file, staging / file.name)
        for pattern in (f"{TEMPLATES_FOLDER}/*.jinja", "*_Pooling/config.json"):
            for file in spec.folder.glob(pattern):
                (staging / file.parent.name).mkdir(exist_ok=True)
                shutil.copyfile(file, staging / file.parent.name / file.name)
        (staging / "config.json").write_text(json.dumps(_config(spec, rounded), indent=2) + "\n")
    return size


def _tensors_to_round(spec: EngineSpec) -> set[str]:
    if not (packing := spec.source.packing):
        return set()
    sizes = spec.meta_model.quantisable
    # Other engines need whole groups.
    if names := {name for name, inputs in sizes.items() if not inputs % (packing.group or 1)}:
        return names
    raise ShoalError(f"no matrix of this model has a multiple of {packing.group} inputs")


def _layout(packing: Packing) -> Scaled:
    # Readers take plain int8 rows to mean that activations are rounded too.
    is_in_words = packing.kind in ("int4", "int8")
    return Scaled(packing, is_in_words=is_in_words, has_zeros=packing.kind == "int4")


def _tensors(
    spec: EngineSpec, rounded: set[str], rescaling: Rescaling
) -> Iterator[dict[str, Tensor]]:
    checkpoint, source = spec.weights, spec.source
    assert isinstance(checkpoint, Checkpoint)
    used = {name for slot in spec.meta_model.slots for name in slot.tensors}
    with checkpoint.reading(), progress_bar("Converting") as progress:
        for done, (name, file) in enumerate(checkpoint.files.items()):
            progress(done / len(checkpoint.files))
            if name == source.spell("lm_head.weight") and name not in used:
                continue  # a copy of the embedding
            tensor = rescaling.apply(name, file.read(name))
            if tensor.dtype in FLOATS and not (_PRECISE.search(name) or name.endswith(BOUNDS)):
                tensor = tensor.to(source.dtype)
                if not tensor.isfinite().all():
                    raise ShoalError(f"{name} has values that aren't finite in {source.dtype}")
            for part, matrix in _unstacked(spec, name, tensor).items():
                if name in rounded and source.packing:
                    yield _encode(part.removesuffix(".weight"), matrix, source.packing)
                else:
                    yield {part: matrix.clone()}  # a pickle's tensors may share memory


def _unstacked(spec: EngineSpec, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A quantised checkpoint has a module for each projection of each expert."""
    if not spec.source.packing or tensor.ndim < 3 or name not in spec.meta_model.quantisable:
        return {name: tensor}
    experts = spec.model.experts
    assert experts
    block, stack = re.split(r"\.(?=experts\.|\w+_linear)", name)
    is_down = stack in (experts.stacked[1], Experts.stacked[1])
    projections = experts.projections[-1:] if is_down else experts.projections[:-1]
    return {
        f"{block}.experts.{index}.{projection}.weight": matrix
        for index, fused in enumerate(tensor)
        for projection, matrix in zip(projections, fused.chunk(len(projections)), strict=True)
    }


def _encode(module: str, matrix: Tensor, packing: Packing) -> dict[str, Tensor]:
    stored = _layout(packing).encode(quantise(matrix, packing))
    stored["weight_scale"] = stored["weight_scale"].to(matrix.dtype)
    return {f"{module}.{part}": value.contiguous() for part, value in stored.items()}


def _write_shards(modules: Iterator[dict[str, Tensor]], folder: Path) -> int:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = pending_bytes = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for tensors in modules:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if pending and pending_bytes + size > SHARD_BYTES:
            flush()
            pending_bytes = 0
        pending |= tensors
        total, pending_bytes = total + size, pending_bytes + size
    flush()

    file_of: dict[str, str] = {}
    for index, names in enumerate(shards):
        part = f"-{index + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / str(index)).rename(folder / f"model{part}.safetensors")
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
        file_of |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        content = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(content, indent=2) + "\n")
    return total


def _config(spec: EngineSpec, rounded: set[str]) -> dict[str, Any]:
    config, packing = read_json(spec.folder / "config.json"), spec.source.packing
    for key in config.keys() & {"dtype", "torch_dtype"} or {"dtype"}:
        config[key] = str(spec.source.dtype).removeprefix("torch.")
    if not packing:
        return config
    layout = _layout(packing)
    weights = {
        "type": "float" if packing.kind == "fp8" else "int",
        "num_bits": packing.bits,
        "symmetric": not layout.has_zeros,
        "strategy": "group" if packing.group else "channel",
        "group_size": packing.group,
        "dynamic": False,
    }
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    inputs = int8 | {"strategy": "token", "dynamic": True} if packing.kind == "w8a8" else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    assert isinstance(spec.weights, Checkpoint)
    embedding = spec.source.spell("model.embed_tokens.weight")
    plain = (
        part.removesuffix(".weight")
        for name, file in spec.weights.files.items()
        if len(file.headers[name].shape) > 1 and name not in rounded and name != embedding
        for part in _unstacked(spec, name, torch.empty(file.headers[name].shape, device="meta"))
    )
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": f"{'pack' if layout.is_in_words else weights['type']}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": sorted({spec.source.spell("lm_head"), *plain}),
    }
    if spec.config.int8_compute is not False and packing.kind in INT8_COMPUTE_KINDS:
        config["quantization_config"][INT8_COMPUTE_KEY] = True
    return config


@contextmanager
def _atomic_folder(folder: Path) -> Iterator[Path]:
    try:
        if not folder.parent.exists():
            folder.parent.mkdir(parents=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            (staging := Path(scratch, "draft")).mkdir()
            yield staging
            for file in filter(Path.is_file, staging.rglob("*")):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            staging.rename(folder)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ShoalError(f"can't write {folder}: {reason}") from None
