"""Random LoRA adapters, written by peft."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def projections(model):
    """The names of all its linear layers, but for heads and routers."""
    linears = (n for n, module in model.named_modules() if type(module) is torch.nn.Linear)
    left_out = ("lm_head", ".gate", ".router", ".router.proj", "pooler.dense", "classifier")
    return [name for name in linears if not name.endswith(left_out)]


def write_adapter(model, folder, seed=0, **options):
    """Returns a copy of the transformers model, with the adapter. By default it changes all."""
    torch.manual_seed(seed)
    usual = {"r": 5, "lora_alpha": 8, "target_modules": projections(model)}
    model = copy.deepcopy(model)
    adapted = get_peft_model(model, LoraConfig(**usual | options)).eval()
    for name, tensor in adapted.named_parameters():
        if ".lora_B." in name:
            tensor.data.normal_(std=0.15)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
