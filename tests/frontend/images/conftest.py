"""SmolVLM's own files, and the other families' image settings beside a small tokenizer."""

import json

import pytest

from shoal.config import EngineConfig
from shoal.engine.messages import Limits
from shoal.frontend.chat.chat import Chat
from shoal.frontend.input_processor import InputProcessor
from shoal.frontend.tokenizer import Tokenizer
from shoal.models.hub import find_model
from tests.frontend.images.helpers import write_tokenizer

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


def write_family(folder, kind, family, files):
    ids = write_tokenizer(folder, family)
    for name, content in (files | {"config": {"model_type": kind} | ids}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    nested, new = {"processor_config": {"image_processor": GEMMA}}, tmp_path_factory.mktemp
    return {
        "smolvlm": find_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False),
        "qwen": write_family(new("qwen"), "qwen3_5", "qwen", {"preprocessor_config": QWEN}),
        "gemma": write_family(new("gemma"), "gemma4", "gemma", nested),
    }


@pytest.fixture(scope="package")
def chat_of(folders):
    tokenizers = {name: Tokenizer.load(folder) for name, folder in folders.items()}

    def chat_of(family="qwen", context=8192, takes_images=True, **options):
        limits = Limits(50_000, context, takes_images=takes_images)
        processor = InputProcessor(folders[family], tokenizers[family], limits)
        return Chat(processor, EngineConfig(**{"model": str(folders[family])} | options))

    return chat_of
