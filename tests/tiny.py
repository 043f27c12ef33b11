"""Small random checkpoints, written by transformers."""

import json
import shutil

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 211


def write_llama(folder, dtype=torch.float32, shard_size="1GB", **overrides):
    """No size is a multiple of a tile, and no norm or bias is trivial."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 60,
        "intermediate_size": 107,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.12,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes | overrides))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def copy_tokenizer(source, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reference_logits(folder, tokens):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def logit_error(ours, theirs):
    """The relative L2 error of a position's logits, at the 90th percentile of positions."""
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).quantile(0.9))


def random_tokens(count, seed=0, below=VOCABULARY):
    return torch.randint(3, below, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
