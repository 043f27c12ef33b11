"""A small random model for each vision encoder, and transformers' answers for some pictures."""

import copy
import hashlib
from functools import cache

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from shoal.engine.messages import Image
from tests.models.settings import DELTA_NET, FAMILIES, GEMMA4, QWEN_EXPERTS
from tests.tiny import SIZES, VOCABULARY, random_tokens

IMAGE_TOKEN = VOCABULARY - 1
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_TOWER = {"hidden_size": 60, "intermediate_size": 43, "patch_size": 3, "initializer_range": 0.12}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 3}

_SIGLIP = {"vision_config": _TOWER | _LAYERS | {"image_size": 20}, "scale_factor": 2}
_TILES = {"max_image_size": {"longest_edge": 20}, "do_image_splitting": False} | _COLOURS
_QWEN_TOWER = {"depth": 2, "num_heads": 3, "out_hidden_size": 60, "num_position_embeddings": 25}
_QWEN = {"vision_config": _TOWER | _QWEN_TOWER}
_QWEN_ROPE = DELTA_NET["rope_parameters"] | {"partial_rotary_factor": 0.75}
_QWEN_TEXT = DELTA_NET | {"rope_parameters": _QWEN_ROPE | {"mrope_section": [4, 3, 2]}}
_QWEN_PIXELS = {"patch_size": 3, "size": {"shortest_edge": 36, "longest_edge": 2160}} | _COLOURS
_GEMMA_TOWER = _TOWER | _LAYERS | {"num_key_value_heads": 3, "position_embedding_size": 40}
_GEMMA_PIXELS = {"patch_size": 3, "max_soft_tokens": 70}

# The model's type, its text config, its other keys, and its image processor's class and settings.
MODELS = {
    "idefics3": ("idefics3", {"model_type": "llama"}, _SIGLIP, "Idefics3", _TILES),
    "smolvlm": ("smolvlm", {"model_type": "llama"}, _SIGLIP, "SmolVLM", _TILES),
    "qwen3_5": ("qwen3_5", _QWEN_TEXT, _QWEN, "Qwen2VL", _QWEN_PIXELS),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN_TEXT | QWEN_EXPERTS, _QWEN, "Qwen2VL", _QWEN_PIXELS),
    "gemma4": (
        "gemma4",
        FAMILIES["gemma4"][1],
        {"vision_config": _GEMMA_TOWER | {"head_dim": 12, "use_clipped_linears": True}},
        "Gemma4",
        _GEMMA_PIXELS,
    ),
    "gemma4, bidirectional": (
        "gemma4",
        GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        {"vision_config": _GEMMA_TOWER | {"head_dim": 72, "standardize": True}},
        "Gemma4",
        _GEMMA_PIXELS,
    ),
}
# Of two pictures, and then how many tokens each has.
_PICTURES = {
    "Idefics3": ((20, 20, 9), (20, 20, 9)),
    "SmolVLM": ((20, 20, 9), (20, 20, 9)),
    "Qwen2VL": ((12, 30, 10), (24, 6, 4)),
    "Gemma4": ((18, 45, 10), (36, 9, 4)),
}


@cache
def build(name):
    """A transformers model, and its image processor. No norm, bias or bound is trivial."""
    model_type, text, others, processor, settings = copy.deepcopy(MODELS[name])
    torch.manual_seed(0)
    text = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 7} | SIZES | text
    config = AutoConfig.for_model(
        model_type, text_config=text, image_token_id=IMAGE_TOKEN, **others
    )
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):
            tensor.copy_((1 + torch.rand(())) * (-1 if key.endswith("_min") else 1))
        elif key.endswith(("A_log", "dt_bias")):
            tensor.copy_(torch.randn_like(tensor) - 1.5)
        elif tensor.ndim > 1 and any(word in key for word in ("vis", "connector")):
            tensor.normal_(std=0.12)
        elif tensor.ndim == 1 or key.endswith(("gate.weight", "conv1d.weight")):
            tensor += torch.randn_like(tensor) * 0.2
    return model, getattr(transformers, f"{processor}ImageProcessorPil")(**settings)


def save(name, folder):
    for part in build(name):
        part.save_pretrained(folder)
    return folder


def prompt_with_images(name, seed=0, text=(3, 2, 8)):
    """Two pictures, with this many tokens before, between and after them."""
    generator, images = torch.Generator().manual_seed(seed), []
    prompt = random_tokens(text[0], below=IMAGE_TOKEN)
    for (height, width, tokens), after in zip(_PICTURES[MODELS[name][3]], text[1:], strict=True):
        pixels = torch.randint(256, (height, width, 3), generator=generator, dtype=torch.uint8)
        data, start = pixels.numpy().tobytes(), len(prompt)
        digest = hashlib.sha256(data).digest()
        images.append(Image(start, start + tokens, digest, height, width, data))
        prompt += [IMAGE_TOKEN] * tokens + random_tokens(after, start, below=IMAGE_TOKEN)
    return prompt, tuple(images)


def pixels_of(image):
    pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8)
    return pixels.view(image.height, image.width, 3)


def _inputs(name, images):
    pictures = [pixels_of(image).numpy() for image in images]
    options = {"do_resize": False, "input_data_format": "channels_last", "return_tensors": "pt"}
    inputs = build(name)[1](pictures, **options)
    return {key: value for key, value in inputs.items() if key.startswith(("pixel_", "image_"))}


@torch.no_grad()
def reference_embeddings(name, image):
    [rows] = build(name)[0].model.get_image_features(**_inputs(name, [image])).pooler_output
    return rows


@torch.no_grad()
def reference_logits(name, prompt, images):
    ids, inputs = torch.tensor([prompt]), _inputs(name, images)
    if name.startswith(("qwen", "gemma")):
        inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
    return build(name)[0](ids, **inputs, use_cache=False).logits[0]
