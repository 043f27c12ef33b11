"""Digests of all that decides an answer: the model, the job's settings and the row.

Each result's id holds the three. So a finished output shows which job made it, with no file beside.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec

from shoal.batch.config import BatchConfig
from shoal.io.tables import Record

Part = Literal["model", "settings", "row"]

DIGEST_VERSION = 2
ROPE_FACTORS = "rope_factors"  # a setting that follows from max_model_len
LORAS = "lora_modules"  # a setting that has each adapter's digest, by its name

_SHORT, _ROW = 6, 20  # hex digits
_OF_THE_ENGINE = {
    *("tp", "ep", "dp_attention", "dtype", "quantization", "int8_compute"),
    *("input_scales", "kv_cache_dtype", "exact", "load_format"),
}
_OF_THE_CHAT = {"chat_template", "tool_call_parser", "reasoning_parser"}
_OF_THE_ROWS = {"seed", "chat", "system", "prompt_column", "embed", "lora"}
# Digests of every version list files in this order.
CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json")
_VOCABULARY_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
_MODEL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, *_VOCABULARY_FILES, "chat_template.jinja")
_encode = msgspec.json.Encoder(enc_hook=str).encode


@dataclass(frozen=True)
class Stamper:
    """Makes each result's id from the job's digests and the row's."""

    prefix: str

    @classmethod
    def of(cls, model_digest: str, settings: dict[str, Any]) -> Self:
        return cls(model_digest[:_SHORT] + digest(settings)[:_SHORT])

    def stamp(self, index: int, record: Record) -> str:
        return self.prefix + digest([index, record.cells, record.problem is None])[:_ROW]


def difference(stamp: str, other: str) -> Part | None:
    """The first part in which they differ."""
    ends: dict[Part, int | None] = {"model": _SHORT, "settings": 2 * _SHORT, "row": None}
    return next((part for part, end in ends.items() if stamp[:end] != other[:end]), None)


def digest(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()


def settings_of(config: BatchConfig) -> dict[str, Any]:
    """Only those that aren't at their defaults, so that a new option changes no digest."""
    from shoal.models.architecture import Architecture
    from shoal.models.hub import find_adapter, model_folder
    from shoal.models.lora.files import AdapterFiles
    from shoal.models.vision.processor_settings import processor_keys, read_overrides

    names = _OF_THE_ENGINE | _OF_THE_CHAT | _OF_THE_ROWS
    names |= {"pp"} if config.ep else set()  # it then decides how a layer's experts are divided
    chosen = config.model_dump(include=names, exclude_defaults=True)
    architecture = Architecture.read(folder := model_folder(config, weights=False))
    model, pooling = architecture.config, architecture.pooling
    if pooling and config.embed:  # which files in folders of their own decide
        chosen["pooling"] = digest(
            [pooling, config.truncate_prompt_tokens and config.max_model_len]
        )
    for name, path in sorted(config.lora_modules.items()):
        files = AdapterFiles.read(find_adapter(path, config.download_dir))
        chosen.setdefault(LORAS, {})[name] = files.digest
    if architecture.vision and config.max_images:
        chosen["image_processor"] = digest(processor_keys(folder, {}).raw)
    asked = config.mm_processor_kwargs if config.max_images else {}
    if overrides := read_overrides(architecture.model_type, asked):
        chosen["mm_processor_kwargs"] = dict(sorted(overrides.items()))
    if not config.max_images:  # then a tool's images are left out, and its row is still answered
        chosen["max_images"] = 0
    if model.rope.kind == "longrope":  # there max_model_len decides answers
        is_long = (config.max_model_len or model.max_positions) > model.rope.trained_length
        chosen[ROPE_FACTORS] = "long" if is_long else "short"
    return dict(sorted((chosen | config.sampling).items()))


def with_task(config: BatchConfig) -> BatchConfig:
    """An encoder can't answer a prompt, so its job needs no `embed`."""
    from shoal.models.architecture import Architecture
    from shoal.models.hub import model_folder

    is_encoder = Architecture.read(model_folder(config, weights=False)).config.encoder
    return config.model_copy(update={"embed": True}) if is_encoder else config


def pin_model(config: BatchConfig) -> BatchConfig:
    """So that no replica can load other weights than the job's, even from a folder."""
    from shoal.models.architecture import Architecture
    from shoal.models.hub import DIGEST_PREFIX, is_as_published, model_folder, pin_revisions
    from shoal.models.loading.checkpoint import Checkpoint

    config = pin_revisions(config)
    folder = model_folder(config, weights=False)
    if config.revision or not config.has_weights or is_as_published(folder):
        return config
    Architecture.read(folder)  # refuse an unsupported model before reading its weights
    return config.model_copy(update={"revision": DIGEST_PREFIX + Checkpoint(folder).digest})


def model_digest(config: BatchConfig) -> str:
    """It downloads no weights: those of a Hugging Face model are known by their commit."""
    from shoal.models.files import TEMPLATES_FOLDER
    from shoal.models.gguf_index import GgufIndex
    from shoal.models.hub import is_as_published, is_local, model_folder
    from shoal.models.quantization.schemes import QUANTISERS_FILES

    config = pin_model(config)
    folder = model_folder(config, weights=False)
    if not is_local(config.model) and (gguf := GgufIndex.read(folder)):  # a commit has several
        return digest([config.revision, gguf.parts[0].rpartition(f"{config.revision}/")[2]])
    if not is_local(config.model) or is_as_published(folder):
        return folder.name
    files = [folder / name for name in (*_MODEL_FILES, *QUANTISERS_FILES)]
    files += sorted(folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))
    contents = {file.name: file.read_bytes() for file in files if file.is_file()}
    return digest([config.revision, contents])
