"""`int8_compute`: which models get it, and what it costs them."""

import json
import platform

import pytest
import torch

from shoal import LLM, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine_spec import EngineSpec
from shoal.kernels.cpu.kernels import instruction_sets
from shoal.tools.convert import convert
from tests.compat.harness import CHECKPOINTS
from tests.models.zoo import build, save
from tests.tiny import logit_error, random_tokens


def spec_of(folder, **options):
    return EngineSpec.resolve(EngineConfig(model=str(folder), **options))


@pytest.mark.parametrize(
    ("name", "options", "is_on"),
    [
        ("plain", {}, False),
        ("plain", {"quantization": "fp8"}, False),
        ("plain", {"quantization": "int8"}, True),
        ("plain", {"quantization": "int4"}, True),
        ("plain", {"quantization": "int4", "int8_compute": False}, False),
        ("plain", {"quantization": "int4", "kernels": "triton"}, False),
        ("int4", {}, False),
        ("int4", {"quantization": "int4"}, False),
        ("int4", {"int8_compute": True}, True),
    ],
)
def test_it_is_the_default_only_for_what_shoal_now_quantises(name, options, is_on):
    assert spec_of(CHECKPOINTS / name, **options).source.int8_compute == is_on


@pytest.mark.parametrize("is_on", [False, True])
def test_the_releases_int8_checkpoint_has_the_weights_that_loading_gives(is_on):
    at_load = LLM(CHECKPOINTS / "plain", quantization="int8", int8_compute=is_on)
    stored = LLM(CHECKPOINTS / "int8", int8_compute=is_on)
    assert torch.equal(at_load.logits([5, 6, 7]), stored.logits([5, 6, 7]))


def test_the_releases_int4_checkpoint_keeps_its_own_codes():
    """The release chose other scales, so rounding at load isn't its reference."""
    on, off = (LLM(CHECKPOINTS / "int4", int8_compute=each) for each in (True, False))
    as_released = off.logits(prompt := [5, 6, 7])
    of_the_weights = logit_error(as_released, LLM(CHECKPOINTS / "plain").logits(prompt))
    assert 0 < logit_error(on.logits(prompt), as_released) < of_the_weights / 4


def test_a_converted_checkpoint_says_so(tmp_path):
    convert(EngineConfig(model=str(CHECKPOINTS / "plain"), quantization="int4"), tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["quantization_config"]["shoal_int8_compute"] is True
    assert not spec_of(tmp_path / "out", int8_compute=False).source.int8_compute
    assert spec_of(tmp_path / "out", load_format="dummy").source.int8_compute


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_it_rounds_the_head_and_adds_little_to_int4s_error(tmp_path, is_tied, kernels):
    sizes = {"hidden_size": 192, "intermediate_size": 256, "tie_word_embeddings": is_tied}
    folder, prompt = save("mistral", build("mistral", **sizes), tmp_path), random_tokens(30)
    on, off = (
        LLM(folder, quantization="int4", kernels=kernels, int8_compute=each)
        for each in (True, False)
    )
    model = on._engine._model
    assert model.head.packing.kind == "int8"
    assert (model.embedding is model.head) if is_tied else model.embedding.packing is None
    assert model.blocks[0].channel_mixer.down.weight.packing.int8_activations
    assert on._engine.fingerprint != off._engine.fingerprint
    of_the_weights = logit_error(off.logits(prompt), LLM(folder).logits(prompt))
    assert 0 < logit_error(on.logits(prompt), off.logits(prompt)) < of_the_weights / 4


def test_an_instruction_set_can_be_chosen(tiny_folder):
    oldest = instruction_sets()[-1]
    assert (
        spec_of(tiny_folder, cpu_isa=oldest, threads=1).kernels.name == f"cpu ({oldest}, 1 thread)"
    )
    with pytest.raises(ShoalError, match=f"cpu_isa: 'sse2' is not auto or one .*{oldest}"):
        LLM(tiny_folder, cpu_isa="sse2")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere it is always fp16")
@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("plain", {"dtype": "bfloat16"}, torch.int16),
        ("int4", {"dtype": "bfloat16"}, torch.int16),
        ("w8a8", {"dtype": "bfloat16"}, torch.float16),
        ("plain", {"dtype": "float32"}, torch.float16),
        ("plain", {"dtype": "bfloat16", "kv_cache_dtype": "float16"}, torch.float16),
        ("plain", {"dtype": "bfloat16", "kernels": "reference"}, torch.float16),
    ],
)
def test_the_caches_type_and_the_memory_that_is_planned_for_it(name, options, dtype):
    llm = LLM(CHECKPOINTS / name, kv_cache_tokens=64, **options)
    cache, pool = llm._engine._worker.runner.cache, llm._engine.pool
    assert cache[0].keys.dtype == dtype
    assert pool.page_bytes == sum(part[0].nbytes for buffer in cache for part in buffer.parts)
