import json
from unittest import mock

import numpy as np
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shoal import SamplingParams
from shoal.frontend.chat.request import ChatRequest
from tests.frontend.chat.real_templates import real_templates

_TEMPLATES = {"qwen": "qwen3_5_think", "gemma": "gemma4_v10"}
# By the names that the configs give them.
_TOKENS = {
    "qwen": {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "gemma": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
}


def write_tokenizer(folder, family, size=None):
    """Of bytes, and returns its special tokens' ids. With a `size`, the image token is the last."""
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"} | _TOKENS[family]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if size:
        tokens["image_token"] = tokens.pop("image_token")
        del alphabet[94 : 94 + len(alphabet) + len(tokens) - size]  # none of these is ASCII
    backend = Tokenizer(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(tokens.values()))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    (folder / "chat_template.jinja").write_text(real_templates()[_TEMPLATES[family]])
    return {f"{name}_id": backend.token_to_id(text) for name, text in tokens.items()}


def request_of(chat, *messages, **settings):
    [reply] = chat.open_replies(ChatRequest.read(messages), SamplingParams(**settings))
    return reply.answer.request


def pixels_of(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)


def reference_processor(family, folder, **settings):
    """Without its video processor, which would need torchvision."""
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
    if family == "smolvlm":
        return hf.AutoProcessor.from_pretrained(folder, **settings)
    parts = {"tokenizer": tokenizer, "video_processor": None}
    with mock.patch.object(hf.ProcessorMixin, "check_argument_for_proper_class"):
        if family == "qwen":
            images = hf.Qwen2VLImageProcessorPil.from_pretrained(folder, **settings)
            return hf.Qwen3VLProcessor(images, **parts, chat_template=tokenizer.chat_template)
        images = hf.Gemma4ImageProcessorPil.from_pretrained(folder, **settings)
        return hf.Gemma4Processor(None, images, **parts, chat_template=tokenizer.chat_template)
