"""Embedders and rerankers: small random ones, and the names of real ones."""

import json

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.tiny import SIZES

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def write_base_model(folder, model_type, *, scores=False, **overrides):
    """Returns the model. No norm or bias is trivial."""
    torch.manual_seed(0)
    sizes = SIZES | overrides | ({"num_labels": 1} if scores else {})
    if "bert" in model_type:
        del sizes["num_key_value_heads"]
    kind = AutoModelForSequenceClassification if scores else AutoModel
    model = kind.from_config(AutoConfig.for_model(model_type, **sizes)).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += torch.randn_like(tensor) * 0.2
    model.save_pretrained(folder)
    return model


def write_modules(folder, pooling, *others):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *((name, name) for name in others)]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
