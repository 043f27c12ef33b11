"""Scaling a matrix's columns before it is rounded."""

import pytest
import torch
from safetensors.torch import load_file

from shoal import LLM, ShoalError
from shoal.config import EngineConfig
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.models.quantization.input_scales import column_scales
from shoal.models.quantization.quantise import PACKINGS
from shoal.tools.convert import convert
from shoal.tools.int4_calibration import _best_scales
from tests.adapters import write_adapter
from tests.models.gguf_files import write_gguf
from tests.models.zoo import KERNELS, build, save
from tests.tiny import logit_error, random_model, random_tokens, reference_logits

SCALED = {"quantization": "int4", "input_scales": True}
PROMPT = random_tokens(20)


@torch.no_grad()
def with_small_columns(model):
    """The same function, in which a few inputs of most matmuls are 16 times as large."""
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for producer, consumers in (
            (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
            (mlp.up_proj, (mlp.down_proj,)),
        ):
            producer.weight[3::7] *= 16
            for consumer in consumers:
                consumer.weight[:, 3::7] /= 16
    return model


def test_a_column_is_brought_up_to_the_usual_size_and_never_down():
    sizes = torch.tensor([1, 1, 1, 1, 1, 100, 1 / 2, 1 / 8, 1e-6, 0])
    rows = torch.tensor([[0.3], [-2], [0.04]]) * sizes
    assert column_scales([rows[:1], rows[1:]]).tolist() == [1, 1, 1, 1, 1, 1, 2, 8, 16, 1]


def test_pruned_weights_do_not_make_a_column_look_small():
    rows = torch.ones(8, 5)
    rows[:6, 0] = 0
    assert column_scales([rows]).tolist() == [1] * 5
    assert column_scales([rows * 0]).tolist() == [1] * 5


@pytest.mark.parametrize("kernels", KERNELS)
def test_small_columns_cost_little_accuracy(tmp_path, kernels):
    model = random_model("llama", hidden_size=96, intermediate_size=128, num_hidden_layers=1)
    truth = reference_logits(model, PROMPT)

    def error(name, **options):
        with LLM(tmp_path / name, quantization="int4", kernels=kernels, **options) as llm:
            return logit_error(llm.logits(PROMPT), truth)

    model.save_pretrained(tmp_path / "even")
    with_small_columns(model).save_pretrained(tmp_path / "uneven")
    usual = error("even")
    assert error("uneven") > 2 * usual
    assert error("uneven", input_scales=True) < 1.25 * usual


def test_every_kind_of_file_gives_the_same_scales(tmp_path):
    """With so many outputs, only every third row is sampled."""
    model = with_small_columns(random_model("llama", intermediate_size=800)).bfloat16()
    model.save_pretrained(tmp_path / "safetensors")
    model.config.save_pretrained(tmp_path / "pickle")
    tensors = load_file(tmp_path / "safetensors/model.safetensors")
    torch.save(dict(reversed(tensors.items())), tmp_path / "pickle/pytorch_model.bin")
    gguf = write_gguf(model, tmp_path / "model.gguf", "BF16")

    def loaded(source):
        engine = Engine(EngineSpec.resolve(EngineConfig(model=str(source), **SCALED)))
        gate_up = engine._model.blocks[0].channel_mixer.gate_up
        return gate_up.input_scales, gate_up.weight.data

    scales, codes = loaded(tmp_path / "safetensors")
    assert scales[0, 3::7].max() < 0.1 < scales[0, 4::7].min()
    for source in (tmp_path / "pickle", gguf):
        assert all(map(torch.equal, loaded(source), (scales, codes)))


def test_calibration_finds_small_columns_whose_activations_are_seldom_large():
    """Every input has the same mean size, so only the weights tell which need scaling."""
    weights = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    x = torch.randn(256, 128, generator=torch.Generator().manual_seed(1)).sign()
    weights[:, 5::32] /= 16
    x[0, 5::32], x[1:, 5::32] = 256, 0
    scales = _best_scales(x, weights, torch.arange(128), PACKINGS["int4"])
    assert scales[5::32].min() >= 8 * scales.median()


@pytest.mark.parametrize("name", ["phi3", "deepseek_v3", "qwen3_5", "granitemoe"])
def test_fused_latent_recurrent_and_routed_layers_keep_their_answers(tmp_path, name):
    folder = save(name, model := build(name), tmp_path)
    plain, scaled = (LLM(folder, quantization="int8", input_scales=on) for on in (False, True))
    assert not torch.equal(plain.logits(PROMPT), scaled.logits(PROMPT))
    truth = reference_logits(model, PROMPT)
    errors = [logit_error(llm.logits(PROMPT), truth) for llm in (plain, scaled)]
    assert errors[1] < 1.5 * errors[0]


def test_an_adapter_takes_the_inputs_unscaled(tmp_path):
    model = with_small_columns(random_model("llama"))
    model.save_pretrained(tmp_path / "base")
    truth = reference_logits(write_adapter(model, tmp_path / "adapter"), PROMPT)
    options = {"quantization": "int8", "int8_compute": False, "input_scales": True}
    with LLM(tmp_path / "base", lora_modules={"a": str(tmp_path / "adapter")}, **options) as llm:
        adapted, plain = (logit_error(llm.logits(PROMPT, lora=n), truth) for n in ("a", None))
    assert adapted < plain / 10


def test_pages_are_not_shared_with_a_model_that_lacks_them(tiny_folder):
    configs = (
        EngineConfig(model=str(tiny_folder), quantization="int4", input_scales=on)
        for on in (False, True)
    )
    assert len({EngineSpec.resolve(config).fingerprint(64) for config in configs}) == 2


def test_they_are_only_for_quantising_at_load(tiny_folder, tmp_path):
    with pytest.raises(ShoalError, match="input_scales needs quantization"):
        LLM(tiny_folder, input_scales=True)
    with pytest.raises(ShoalError, match="no place for input_scales"):
        convert(EngineConfig(model=str(tiny_folder), **SCALED), tmp_path / "out")
    convert(EngineConfig(model=str(tiny_folder), quantization="int8"), tmp_path / "out")
    with pytest.raises(ShoalError, match="isn't already quantised"):
        LLM(tmp_path / "out", quantization="int8", input_scales=True)


def test_a_real_model_loses_far_less(smollm, smollm_folder):
    tokens = smollm.encode(
        "The river rises in the hills to the north, and flows for two hundred miles before it "
        "reaches the sea. In spring it floods the plain, and farmers plant rice in the mud."
    )
    truth = smollm.logits(tokens).log_softmax(dim=1)

    def divergence(**options):
        with LLM(smollm_folder, **options) as llm:
            return (truth.exp() * (truth - llm.logits(tokens).log_softmax(dim=1))).sum()

    assert divergence(**SCALED) < 0.8 * divergence(quantization="int4")
