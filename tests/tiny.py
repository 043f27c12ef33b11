"""Small random checkpoints, written by transformers."""

import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCABULARY = 211


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.12,
}


def random_model(model_type, **overrides):
    """No size is a multiple of a tile, and no norm or bias is trivial."""
    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **copy.deepcopy(tokens | SIZES | overrides))
    eager = {"attn_implementation": "eager"} if model_type == "gemma2" else {}  # for its soft cap
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", **eager).eval()
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim == 1 or name.endswith(("gate.weight", "_bias", "conv1d.weight")):
            tensor += torch.randn_like(tensor) * 0.2
        if name.endswith(("A_log", "dt_bias")):  # so that a state remembers tens of tokens
            tensor.copy_(torch.randn_like(tensor) - 1.5)
    return model


def write_llama(folder, dtype=torch.float32, shard_size="1GB", **overrides):
    random_model("llama", **overrides).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def write_fine_tunes(parent):
    """Two models that differ in one byte, which a sample of 4 KiB in every 8 or more would miss."""
    first = write_llama(parent / "first", vocab_size=20_000)
    second = shutil.copytree(first, parent / "second")
    with (second / "model.safetensors").open("r+b") as file:
        file.seek(6000)  # a weight's least byte
        [byte] = file.read(1)
        file.seek(6000)
        file.write(bytes([byte ^ 1]))
    return first, second


def write_fine_tune(base, folder, seed=0):
    """A copy of a model in which every float has moved."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, x in load_file(shutil.copytree(base, folder) / "model.safetensors").items():
        noise = torch.randn(x.shape, generator=generator) * 0.05
        tensors[name] = (x + noise).to(x.dtype) if x.is_floating_point() else x.clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_pickles(folder, layout):
    """Replace the folder's safetensors file with what `torch.save` writes."""
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    shards = 2 if layout == "sharded" else 1
    files = [f"pytorch_model{f'-{n}' * (shards > 1)}.bin" for n in range(shards)]
    file_of = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        own = {name: tensors[name] for name in tensors if file_of[name] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization=layout != "old")
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": file_of}))


def copy_tokenizer(source, folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class HalfCache(DynamicCache):
    """Makes a reference round its keys and values to fp16, as Shoal's KV cache does."""

    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def reference_logits(model, tokens):
    """From a transformers model, or its folder."""
    if not isinstance(model, torch.nn.Module):
        model = load_reference(model)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def logit_error(ours, theirs):
    """The relative L2 error of the logits, at the worst position."""
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())


def random_tokens(count, seed=0, below=VOCABULARY):
    return torch.randint(3, below, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
