"""How a model embeds or scores a text, as its sentence-transformers files say."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from shoal.errors import ShoalError
from shoal.models.config import ModelConfig
from shoal.models.files import read_json, read_json_value
from shoal.models.keys import Keys
from shoal.models.pooling import Pooling

logger = logging.getLogger(__name__)

_MODES = ("mean", "cls", "max", "lasttoken")
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_CLASSIFIER_KEYS = ("id2label", "label2id", "num_labels", "problem_type", "sentence_transformers")


class _Module(BaseModel):
    """An entry in modules.json."""

    path: str
    type: str


def read_pooling(folder: Path, keys: Keys, config: ModelConfig) -> Pooling | None:
    """None for a model that only generates, as a decoder does if its pooling isn't supported."""
    if config.encoder:
        keys.skip(*_CLASSIFIER_KEYS, "sbert_ce_default_activation_function")
        classes = keys.read("architectures", list[str], [])
        is_classifier = any(name.endswith("ForSequenceClassification") for name in classes)
        pooling = _scoring(folder, keys) if is_classifier else _embedding(folder, config, _MODES)
        return replace(pooling, token_types=config.encoder.token_types)
    if (folder / "modules.json").exists():
        try:
            keys.choose("is_causal", (True,), True)
            return _embedding(folder, config, ("lasttoken",))
        except ShoalError as error:
            logger.warning("This model can't embed: %s", error)
    return None


def _embedding(folder: Path, config: ModelConfig, modes: tuple[str, ...]) -> Pooling:
    paths, mode = _module_paths(folder, ("Transformer", "Pooling", "Normalize")), "mean"
    text, own = _keys(folder / "sentence_bert_config.json"), _own_keys(folder)
    prompts, default_prompt = _prompts(own)
    if "Pooling" in paths or mode not in modes:
        pooler = _keys(folder / paths.get("Pooling", "1_Pooling") / "config.json", optional=False)
        flags = (key for key, is_on in pooler.raw.items() if is_on is True)
        old = [
            key.removeprefix("pooling_mode_") for key in flags if key.startswith("pooling_mode_")
        ]
        mode = pooler.choose("pooling_mode", modes, "+".join(_OLD_MODES.get(n, n) for n in old))
        if any(prompts.values()):
            pooler.choose("include_prompt", (True,), True)
    return Pooling(
        "embed",
        mode,
        config.hidden_size,
        normalises="Normalize" in paths,
        max_tokens=text.read("max_seq_length", PositiveInt, _tokenizers_limit(folder)),
        lowercases=text.read("do_lower_case", bool, False),
        prompts=prompts,
        default_prompt=default_prompt,
        dimensions=own.read("truncate_dim", PositiveInt, None),
    )


def _scoring(folder: Path, keys: Keys) -> Pooling:
    _module_paths(folder, ("Transformer",))
    labels = len(keys.read("id2label", dict[str, Any], {})) or keys.read("num_labels", int, 2)
    if labels != 1:
        raise keys.error("id2label", f"has {labels} labels, and only a reranker's one is supported")
    function = keys.read("sbert_ce_default_activation_function", str, "Sigmoid")  # the oldest name
    own = _own_keys(folder)
    for newer in (keys.within("sentence_transformers"), own):
        function = newer.read("activation_fn", str, function)
    if (name := function.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise keys.error("activation_fn", f"{name} is not supported; only Sigmoid, Identity")
    pooling = Pooling("score", "cls", 1, name == "Sigmoid", _tokenizers_limit(folder))
    prompts, default_prompt = _prompts(own)
    return replace(pooling, prompts=prompts, default_prompt=default_prompt)


def _prompts(own: Keys) -> tuple[dict[str, str], str]:
    """All of them by name, and the default one."""
    prompts = own.read("prompts", dict[str, str], {})
    return prompts, prompts.get(own.choose("default_prompt_name", (None, *prompts), None), "")


def _module_paths(folder: Path, supported: tuple[str, ...]) -> dict[str, str]:
    """By each one's class."""
    if not (file := folder / "modules.json").exists():
        return {}
    try:
        modules = TypeAdapter(list[_Module]).validate_python(read_json_value(file))
    except ValidationError:
        raise ShoalError(f"{file} must list modules, each with a path and a type") from None
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    if others := [name for name in paths if name not in supported]:
        raise ShoalError(f"{file}: {others[0]} is not supported; only {', '.join(supported)}")
    return paths


def _tokenizers_limit(folder: Path) -> int | None:
    limit = _keys(folder / "tokenizer_config.json").read("model_max_length", float, None)
    return int(min(limit, 1 << 31)) if limit else None  # 1e30 stands for none


def _own_keys(folder: Path) -> Keys:
    return _keys(folder / "config_sentence_transformers.json")


def _keys(file: Path, *, optional: bool = True) -> Keys:
    return Keys(read_json(file, optional=optional), str(file))
