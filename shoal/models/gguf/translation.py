"""The files of the folder that stands for a GGUF model: all that a checkpoint has but weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shoal.models.gguf.architectures import Config, read_config
from shoal.models.gguf.reader import FLOAT_TYPES, GgufModel
from shoal.models.gguf.tensor_names import read_views
from shoal.models.gguf.vocabulary import Vocabulary
from shoal.models.gguf_index import GGUF_INDEX, GgufIndex, View

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def translate(parts: list[Path]) -> dict[str, bytes]:
    """Each file's content, by its name."""
    model = GgufModel.read(parts)
    config = read_config(model)
    model.check_types()
    views, vocabulary = read_views(model, config), Vocabulary(model.metadata)
    is_quantised = any(each.type not in FLOAT_TYPES for each in model.tensors.values())
    if not is_quantised:
        config["dtype"] = _DTYPES[model.tensors["token_embd.weight"].type]
    else:  # fp16 holds the scales, but these families' activations overflow it
        is_wide = config["model_type"].startswith(("gemma", "gpt_oss"))
        config["dtype"] = "bfloat16" if is_wide else "float16"
    if is_quantised or config["model_type"] == "gpt_oss":  # whose experts are otherwise transposed
        config["quantization_config"] = _scheme(views)
    generation = _sampling_defaults(model) | {"eos_token_id": vocabulary.end_ids}
    texts = {"config.json": json.dumps(config), "generation_config.json": json.dumps(generation)}
    index = GgufIndex(list(map(str, parts)), config["dtype"], views)
    files = {name: text.encode() for name, text in (texts | vocabulary.files()).items()}
    return files | {GGUF_INDEX: json.dumps(asdict(index)).encode()}


def _scheme(views: dict[str, View]) -> Config:
    return {
        "quant_method": "gguf",
        "types": {name: view.sources[0].type for name, view in sorted(views.items())},
        "tiled_inputs": {n: v.tiled_inputs for n, v in sorted(views.items()) if v.tiled_inputs},
    }


def _sampling_defaults(model: GgufModel) -> dict[str, Any]:
    given = {
        ours: model.metadata.read(f"general.sampling.{its}", int | float, None)
        for ours, its in _SAMPLING_KEYS.items()
    }
    return {name: value for name, value in given.items() if value is not None}
