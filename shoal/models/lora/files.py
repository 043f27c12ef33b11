"""A LoRA adapter's folder, as PEFT saves it. Reading one needs no torch."""

import hashlib
import math
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import FiniteFloat, PositiveInt
from safetensors import SafetensorError, safe_open

from shoal.errors import ShoalError, first_line
from shoal.models.files import read_json
from shoal.models.keys import Keys
from shoal.models.loading.digests import file_digest
from shoal.models.lora.names import is_in_experts

CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"

_READ = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_READ |= {"bias", "init_lora_weights", "target_parameters", "peft_version"}
# These are of training, or choose modules, which the tensors' names then tell.
_HARMLESS = {
    *("task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "ensure_weight_tying", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Any other key is refused too, unless it is null, false or empty.
_FEATURES = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training tokens' embeddings",
    "lora_bias": "a bias in lora_B",
    "layer_replication": "repeating layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, change the base model's weights.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_UNSUPPORTED_MODULES = {
    "embeddings": re.compile(r"\.(embed_tokens\w*|\w*embeddings)\.|\.lora_embedding_"),
    "the LM head": re.compile(r"\.lm_head\."),
}
_STACKS = ("gate_up_proj", "up_proj", "down_proj")  # of experts, in the order that PEFT wraps them
_FIRST_STACKED_VERSION = (0, 19, 1)  # before it, the layout of their A and B was another


class AdaptedModule(NamedTuple):
    """One projection's change, or that of a stack of experts. It is `scale` times B @ A."""

    a: str  # the name of a tensor of [count * rank, inputs]
    b: str  # and of one of [outputs, rank * count]
    rank: int
    shape: tuple[int, int, int]  # count, outputs, inputs
    scale: float


@dataclass(frozen=True)
class AdapterFiles:
    """What an adapter's config and its weights' header say."""

    folder: Path
    modules: dict[str, AdaptedModule]  # by transformers' names
    weights_digest: str

    @property
    def rank(self) -> int:
        """The highest."""
        return max(module.rank for module in self.modules.values())

    @property
    def has_experts(self) -> bool:
        """Whether it adapts routed experts."""
        return any(map(is_in_experts, self.modules))

    @property
    def digest(self) -> str:
        """Of the weights, and of all in the config that has an effect."""
        scales = sorted((name, module.scale) for name, module in self.modules.items())
        return hashlib.sha256(repr((self.weights_digest, scales)).encode()).hexdigest()

    @classmethod
    def read(cls, folder: Path) -> Self:
        keys = Keys(read_json(folder / CONFIG_NAME), str(folder / CONFIG_NAME))
        _refuse_variants(keys)
        path = folder / WEIGHTS_NAME
        shapes, modules = _read_shapes(path), {}
        rank_of = _ByPattern(keys, "r", "rank_pattern", PositiveInt)
        alpha_of = _ByPattern(keys, "lora_alpha", "alpha_pattern", FiniteFloat)
        is_rslora = keys.read("use_rslora", bool, False)
        parameters, pairs = keys.read("target_parameters", list[str], []), _pair_up(path, shapes)
        for wrapper, (a, b) in pairs.items():
            name = _wrapped(keys, wrapper, parameters, pairs)
            rank, (rows, inputs), (outputs, columns) = rank_of(name), shapes[a], shapes[b]
            count = rows // rank if name.rpartition(".")[0].endswith(".experts") else 1
            if not rows == columns == count * rank:
                raise ShoalError(
                    f"{path}: lora_A and lora_B of {name} have shapes {shapes[a]} and "
                    f"{shapes[b]}, but {CONFIG_NAME} gives them rank {rank}"
                )
            scale = alpha_of(name) / (math.sqrt(rank) if is_rslora else rank)
            module = AdaptedModule(a, b, rank, (count, outputs, inputs), scale)
            modules[name.removesuffix(".weight")] = module
        return cls(folder, modules, file_digest(path))


class _ByPattern:
    """A module's setting: that of the first pattern to match its name's end, or the usual one."""

    def __init__(self, keys: Keys, usual: str, patterns: str, kind: Any) -> None:
        self._usual = keys.read(usual, kind, 8)  # PEFT's default for both
        own = keys.read(patterns, dict[str, kind], {})
        try:
            self._own = [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in own.items()]
        except re.error as error:
            raise keys.error(patterns, f"a key is not a regular expression: {error.msg}") from None

    def __call__(self, module: str) -> Any:
        return next((value for key, value in self._own if key.match(module)), self._usual)


def _wrapped(keys: Keys, wrapper: str, parameters: list[str], wrappers: Container[str]) -> str:
    """The module or the parameter that is adapted.

    A parameter's tensors are named for its module. Of two in a module, the second wraps the first.
    """

    def is_targeted(name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in parameters)

    module = wrapper.removesuffix(".base_layer")
    if not module.endswith(".experts"):
        return f"{wrapper}.weight" if is_targeted(f"{wrapper}.weight") else wrapper
    version = keys.read("peft_version", str, "unknown")
    if tuple(map(int, re.findall(r"\d{1,9}", version)[:3])) < _FIRST_STACKED_VERSION:
        problem = f"stacked experts are supported from 0.19.1 on, and this is {version}"
        raise keys.error("peft_version", problem)
    stacks = list(filter(is_targeted, (f"{module}.{stack}" for stack in _STACKS)))
    nested = [name for name in (f"{module}.base_layer", module) if name in wrappers]
    if len(stacks) != len(nested):
        raise keys.error("target_parameters", f"doesn't match the tensors of {module}")
    return stacks[nested.index(wrapper)]


def _refuse_variants(keys: Keys) -> None:
    keys.choose("peft_type", ("LORA",))
    keys.choose("bias", ("none",), "none")
    start = keys.read("init_lora_weights", bool | str, True)
    if str(start).lower() not in _PLAIN_INITIALISATIONS:
        raise keys.error(
            "init_lora_weights",
            f"{start!r} is not supported, since it may change the base model's weights; save the "
            "adapter as plain LoRA, with PEFT's path_initial_model_for_weight_conversion",
        )
    for name, value in keys.raw.items():
        if value and name not in _READ | _HARMLESS and not name.startswith("_"):
            feature = _FEATURES.get(name, "this key, which may change what the adapter computes,")
            raise keys.error(name, f"{feature} is not supported")


def _read_shapes(path: Path) -> dict[str, list[int]]:
    if not path.is_file():
        is_pickled = path.with_suffix(".bin").exists()
        advice = "; adapter_model.bin is a pickle, which is not supported" * is_pickled
        raise ShoalError(f"{path} is missing{advice}")
    try:
        with safe_open(path, framework="numpy") as reader:
            parts = {name: reader.get_slice(name) for name in reader.offset_keys()}
            headers = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    except SafetensorError as error:
        raise ShoalError(f"{path} is truncated or corrupt: {first_line(error)}") from None
    except OSError as error:
        raise ShoalError(f"can't read {path}: {first_line(error)}") from None
    for name, (dtype, shape) in headers.items():
        for kind, pattern in _UNSUPPORTED_MODULES.items():
            if pattern.search(f".{name}"):
                raise ShoalError(f"{path}: {name}: adapting {kind} is not supported")
        if dtype not in ("F32", "F16", "BF16"):
            raise ShoalError(f"{path}: {name} has type {dtype}, not F32, F16 or BF16")
        if not _TENSOR.fullmatch(name) or len(shape) != 2 or not all(shape):
            raise ShoalError(
                f"{path}: {name}, of shape {shape}, is not a linear layer's lora_A or lora_B, "
                "and only those are supported"
            )
    return {name: shape for name, (_, shape) in headers.items()}


def _pair_up(path: Path, tensors: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    """The names of each module's A and B."""
    halves: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_TENSOR.fullmatch, tensors)):
        halves.setdefault(match["module"], {})[match["half"]] = match[0]
    if not halves:
        raise ShoalError(f"{path} holds no tensors")
    for module, own in halves.items():
        if missing := {"A", "B"} - own.keys():
            raise ShoalError(f"{path}: {module} lacks its lora_{missing.pop()}")
    return {module: (own["A"], own["B"]) for module, own in halves.items()}
