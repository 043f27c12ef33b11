"""SmolVLM's own files, and the other families' image settings beside a small tokenizer."""

import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from shoal.config import EngineConfig
from shoal.engine.messages import Limits
from shoal.frontend.chat.chat import Chat
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.hub import find_model
from tests.frontend.chat.real_templates import real_templates

# As the published models have them.
QWEN = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
GEMMA = {
    "do_normalize": False,
    "image_processor_type": "Gemma4ImageProcessor",
    "image_seq_length": 280,
    "max_soft_tokens": 280,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "resample": 3,
}


def write_family(folder, kind, template, tokens, files):
    """A tokenizer of bytes, with `tokens` by the names that the configs give them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"} | tokens
    backend.add_special_tokens(list(tokens.values()))
    backend.save(str(folder / "tokenizer.json"))
    ids = {f"{name}_id": backend.token_to_id(text) for name, text in tokens.items()}
    files |= {"config": {"model_type": kind} | ids, "tokenizer_config": tokens}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(real_templates()[template])
    return folder


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    qwen = {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    gemma = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    gemma |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    nested, new = {"processor_config": {"image_processor": GEMMA}}, tmp_path_factory.mktemp
    return {
        "smolvlm": find_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False),
        "qwen": write_family(
            new("qwen"), "qwen3_5", "qwen3_5_think", qwen, {"preprocessor_config": QWEN}
        ),
        "gemma": write_family(new("gemma"), "gemma4", "gemma4_v10", gemma, nested),
    }


@pytest.fixture(scope="package")
def chat_of(folders):
    tokenizers = {name: Tokenizer.load(folder) for name, folder in folders.items()}

    def chat_of(family="qwen", context=8192, takes_images=True, **options):
        limits = Limits(50_000, context, takes_images=takes_images)
        processor = InputProcessor(folders[family], tokenizers[family], limits)
        return Chat(processor, EngineConfig(**{"model": str(folders[family])} | options))

    return chat_of
