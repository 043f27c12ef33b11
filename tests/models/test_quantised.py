"""Quantised checkpoints, and quantising at load."""

import json
import os
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shoal import LLM, ShoalError
from shoal.models.keys import Keys
from shoal.models.quantization.schemes import read_scheme
from tests.models.packers import FORMATS, FP4_FORMATS, compressed, fp4_codes, quantise_checkpoint
from tests.models.settings import FAMILIES_BY_FORMAT as FAMILIES
from tests.models.zoo import KERNELS, build, errors, save
from tests.tiny import (
    edit_json,
    load_reference,
    logit_error,
    random_tokens,
    reference_logits,
)

# Every third pair runs on the C++ kernels, and the other sets take each format once. With
# EXHAUSTIVE, all run on all.
CASES = [
    (name, form, kernels)
    for row, name in enumerate(FAMILIES)
    for column, form in enumerate(FORMATS)
    for kernels in KERNELS
    if ((row + column) % 3 == 1 if kernels == "cpu" else row + column == len(FAMILIES) - 1)
    or os.environ.get("EXHAUSTIVE")
]


def write(name, form, folder, but=()):
    """The quantised checkpoint, and transformers with the weights that it stands for."""
    model = build(name)
    meant = quantise_checkpoint(save(name, model, folder / "quantised"), form, but)
    model.save_pretrained(folder / "meant")
    save_file(meant, folder / "meant/model.safetensors")
    return folder / "quantised", load_reference(folder / "meant")


class RoundedActivations(TorchFunctionMode):
    """W8A8 in transformers: each quantised matrix gets its input in int8, by token."""

    def __init__(self, model, is_quantised):
        super().__init__()
        weights = (tensor for name, tensor in model.named_parameters() if is_quantised(name))
        self.storages = {tensor.untyped_storage().data_ptr() for tensor in weights}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and args[1].untyped_storage().data_ptr() in self.storages:
            step = args[0].abs().amax(dim=-1, keepdim=True) / 127
            args = ((args[0] / step).round() * step, *args[1:])
        return function(*args, **kwargs or {})


def w8a8_errors(name, folder, reference, kernels):
    """Rounding to int8 magnifies the least difference in its input to a whole step.

    So each input that is rounded is compared on its own, and transformers then goes on from ours.
    """
    seen, found = defaultdict(list), {}

    def swap(point, theirs):
        ours = torch.cat(seen[point])
        found[point] = logit_error(ours, theirs[0])
        return ours[None]

    for path, module in reference.named_modules():
        if path.endswith(("input_layernorm", "post_attention_layernorm")):
            module.register_forward_hook(lambda _, __, x, point=path: swap(point, x))
        elif path.endswith(("self_attn.o_proj", "mlp.down_proj")):
            source = path.replace("o_proj", "heads").replace("down_proj", "activation")
            module.register_forward_pre_hook(lambda _, x, point=source: swap(point, x[0]))

    def listen(llm):
        llm.hooks.register("*", lambda point, x: seen[point].append(x.clone()))

    def is_quantised(weight):
        is_stacked = name == "granitemoe" and "experts" in weight
        is_matrix = "_proj" in weight or "router" in weight  # the packers take Granite's router too
        return is_matrix and "kv_b_proj" not in weight and not is_stacked

    def forward(tokens, plain=reference.forward):
        with RoundedActivations(reference, is_quantised):
            return plain(tokens)

    reference.forward = forward
    return errors(folder, reference, kernels, listen, lambda: list(found.values()))


@pytest.mark.parametrize(("name", "form", "kernels"), CASES)
def test_logits_match_transformers_on_the_same_weights(tmp_path, name, form, kernels):
    folder, reference = write(name, form, tmp_path)
    measure = partial(w8a8_errors, name) if form == "w8a8" else errors
    assert max(measure(folder, reference, kernels)) < 0.005


@pytest.mark.parametrize(
    ("name", "form", "kernels"),
    [
        *(("qwen3_moe", form, kernels) for form in FP4_FORMATS for kernels in KERNELS[:2]),
        *(("mistral", form, kernels) for form in ("mxfp4", "nvfp4") for kernels in KERNELS[2:]),
        ("nemotron_h", "modelopt nvfp4", "cpu"),
        ("nemotron_h", "modelopt, mixed", "cpu"),
        ("qwen3_next", "fp8", "cpu"),
        ("qwen3_next", "awq", "cpu"),
        ("kimi_linear", "int4", "cpu"),
        ("minimax_m2", "fp8", "cpu"),
        ("glm4_moe", "gptq", "cpu"),
    ],
)
def test_4_bit_floats_and_the_later_families(tmp_path, name, form, kernels):
    folder, reference = write(name, form, tmp_path)
    assert max(errors(folder, reference, kernels)) < 0.005


@pytest.mark.parametrize("kernels", KERNELS)
def test_gpt_oss_as_it_is_published(tmp_path, kernels):
    """transformers' own decoder says what the blocks stand for."""
    model, packed = build("gpt_oss", hidden_size=96, intermediate_size=64), {}
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            codes, exponents, _ = fp4_codes(stack.detach().mT.flatten(0, 1), 32)
            blocks, scales = (
                codes.view(5, stack.shape[2], -1, 16),
                exponents.view(5, stack.shape[2], -1),
            )
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    stored = load_file(save("gpt_oss", model, tmp_path) / "model.safetensors")
    others = {name: x.clone() for name, x in stored.items() if not name.endswith("_proj")}
    save_file(others | packed, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert max(errors(tmp_path, model, kernels)) < 0.005


def test_compressed_tensors_own_nvfp4_decoder_agrees_with_the_packer():
    matrix = torch.randn(8, 32)
    stored, meant = FP4_FORMATS["nvfp4"][0]("", matrix)
    levels = unpack_fp4_from_uint8(stored["weight_packed"], 8, 32, torch.float32)
    scales = stored["weight_scale"].float() / stored["weight_global_scale"]
    torch.testing.assert_close(levels * scales.repeat_interleave(16, dim=1), meant)


def words(*values):
    return torch.tensor(values, dtype=torch.int64).int()


HALVES = [-3.5, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5]
E4M3 = torch.tensor([[0x00, 0x01, 0x07, 0x08, 0x38, 0x7E, 0x85, 0xC4]], dtype=torch.uint8)
BYTES = torch.tensor([[-128, -127, -1, 0, 1, 2, 100, 127]], dtype=torch.int8)
# Each format's config, some stored tensors, and the [outputs, inputs] that they mean.
CONSTANTS = {
    "awq": (
        FORMATS["awq"][1],
        {
            "qweight": words([0x86427531]),
            "qzeros": words([0x13572468]),
            "scales": torch.full((1, 8), 0.5),
        },
        [[value] for value in HALVES],
    ),
    "gptq": (
        FORMATS["gptq"][1],
        {
            "qweight": words([0x87654321, 0xF0000000]),
            "qzeros": words([0xF3]),
            "scales": torch.tensor([[0.5, 2]]),
        },
        [[-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2], [-32] * 7 + [-2]],
    ),
    "gptq v2": (
        FORMATS["gptq"][1] | {"checkpoint_format": "gptq_v2"},
        {"qweight": words([0x87654321]), "qzeros": words([0x3]), "scales": torch.tensor([[1.0]])},
        [[-2, -1, 0, 1, 2, 3, 4, 5]],
    ),
    "gptq, act order": (
        FORMATS["gptq"][1] | {"desc_act": True},
        {
            "qweight": words(*[[0x99999999]] * 4),
            "qzeros": words([7], [6]),
            "scales": torch.tensor([[1.0], [10]]),
            "g_idx": words(*[1, 0] * 16),
        },
        [[20, 1] * 16],
    ),
    "int4, symmetric": (
        FORMATS["int4, symmetric"][1],
        {"weight_packed": words([0xFEDC3210]), "weight_scale": torch.tensor([[0.25]])},
        [[-2, -1.75, -1.5, -1.25, 1, 1.25, 1.5, 1.75]],
    ),
    "int4": (
        FORMATS["int4"][1],
        {
            "weight_packed": words([0x21], [0xF0]),
            "weight_scale": torch.tensor([[1.0], [2]]),
            "weight_zero_point": words([0xA3]),
        },
        [[-2, -1], [-20, 10]],
    ),
    "int8 in words": (
        compressed("pack-quantized", num_bits=8, strategy="channel"),
        {"weight_packed": words([0xFF817F00]), "weight_scale": torch.tensor([[2.0]])},
        [[-256, -2, 2, 254]],
    ),
    "w8a8": (
        FORMATS["w8a8"][1],
        {"weight": BYTES, "weight_scale": torch.tensor([[0.5]])},
        [[-64, -63.5, -0.5, 0, 0.5, 1, 50, 63.5]],
    ),
    "fp8": (
        FORMATS["fp8"][1],
        {"weight": E4M3.view(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[4.0]])},
        [[0, 2**-7, 7 * 2**-7, 2**-4, 4, 1792, -5 * 2**-7, -12]],
    ),
}


def decode_constant(name):
    config, stored, meant = CONSTANTS[name]
    meant = torch.tensor(meant).float()
    layout = read_scheme(Keys({"quantization_config": config}, "config.json")).general
    return layout.decode(stored, *meant.shape), meant


@pytest.mark.parametrize("name", CONSTANTS)
def test_fixed_constants(name):
    rows, meant = decode_constant(name)
    assert torch.equal(rows.values(), meant)


def test_the_tensors_say_which_modules_are_quantised(tmp_path):
    folder, reference = write("deepseek_v3", "awq", tmp_path, but=("kv_a_proj_with_mqa", "o_proj"))
    assert max(errors(folder, reference, "cpu")) < 0.005
    with pytest.raises(ShoalError, match=r"q_proj and .*k_proj run as one"):
        LLM(write("mistral", "awq", tmp_path, but=("k_proj",))[0])


def test_biases_that_a_quantiser_adds(tmp_path):
    folder, reference = write("mixtral", "gptq", tmp_path)
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros(tensors[name].shape[1])
    save_file(tensors, folder / "model.safetensors")
    assert max(errors(folder, reference, "cpu")) < 0.005
    tensors["model.layers.1.block_sparse_moe.experts.3.w2.bias"] += 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ShoalError, match=r"experts\.3\.w2\.bias is not zero"):
        LLM(folder)


def test_an_order_that_the_config_does_not_declare(tmp_path):
    folder = write("mistral", "gptq v2, act order", tmp_path)[0]
    edit_json(folder / "config.json", quantization_config=FORMATS["gptq"][1])
    with pytest.raises(ShoalError, match="g_idx is out of order"):
        LLM(folder)


@pytest.mark.parametrize("change", [lambda groups: groups.flip(0), lambda groups: groups * 0])
def test_groups_that_cannot_be_followed(tmp_path, change):
    folder, name = write("mistral", "gptq v2, act order", tmp_path)[0], "model.layers.0.mlp.up_proj"
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    save_file(
        tensors | {f"{name}.g_idx": change(tensors[f"{name}.g_idx"])}, folder / "model.safetensors"
    )
    with pytest.raises(ShoalError, match=f"{name}: .*g_idx"):
        LLM(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "'bitsandbytes' is not supported; only awq, gptq, fp8, ",
        ),
        ({"quant_method": "awq", "version": "gemv"}, "version: 'gemv' is not supported; only gemm"),
        ({"quant_method": "gptq", "bits": 3}, "bits: 3 is not supported; only 4"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "only multiples of 16"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt: 'e5m2' is not supported"),
        (compressed("marlin-24", num_bits=4), "format: 'marlin-24' is not"),
        (compressed("nvfp4-pack-quantized", group_size=32), "group_size: 32 is not"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "X"}}},
            "X is not",
        ),
        (compressed("int-quantized", num_bits=8, symmetric=False), "symmetric: False is not"),
    ],
)
def test_other_schemes_are_refused_before_weights_are_read(tiny_copy, config, message):
    (tiny_copy / "model.safetensors").unlink()
    edit_json(tiny_copy / "config.json", quantization_config=config)
    with pytest.raises(ShoalError, match=message):
        LLM(tiny_copy)


@pytest.mark.parametrize(
    ("kind", "most"), [("int8", 0.02), ("fp8", 0.1), ("w8a8", 0.04), ("int4", 0.25)]
)
def test_quantising_at_load(tmp_path, kind, most):
    model, prompt = build("granitemoe"), random_tokens(30)
    folder = save("granitemoe", model, tmp_path)
    logits = LLM(folder, quantization=kind).logits(prompt)
    assert most / 20 < logit_error(logits, reference_logits(model, prompt)) < most
    if kind != "w8a8":
        options = {"quantization": kind, "int8_compute": False}
        plain = LLM(folder, **options, kernels="reference").logits(prompt)
        assert logit_error(LLM(folder, **options).logits(prompt), plain) < 0.005


def test_a_quantised_checkpoint_is_not_quantised_again(tmp_path):
    with pytest.raises(ShoalError, match="already quantised"):
        LLM(write("mistral", "awq", tmp_path)[0], quantization="int8")


def test_quantization_may_name_the_checkpoints_own_format(tmp_path):
    folder = write("mistral", "fp8", tmp_path)[0]
    assert torch.equal(LLM(folder, quantization="fp8").logits([5]), LLM(folder).logits([5]))


def error_of(folder, reference):
    prompt = random_tokens(30)
    return logit_error(LLM(folder).logits(prompt), reference_logits(reference, prompt))


def modelopt(algorithm):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    return {"producer": {"name": "modelopt"}, "quantization": settings}


def add_attention_scales(folder, *names):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors |= {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("form", "file", "content"),
    [
        ("fp8 by tensor", "hf_quant_config.json", modelopt("FP8")),
        ("fp8 by tensor", None, {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 16, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}),
    ],
)
def test_a_format_as_its_quantiser_declares_it(tmp_path, form, file, content):
    folder, reference = write("mistral", form, tmp_path)
    edit_json(folder / "config.json", quantization_config=None if file else content)
    if file:
        (folder / file).write_text(json.dumps(content))
    add_attention_scales(folder, "k_proj.k_scale", "v_proj.v_scale")
    assert error_of(folder, reference) < 0.005


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantisers_file_beside_plain_weights_changes_nothing(tiny, tiny_copy, bits):
    (tiny_copy / "quantize_config.json").write_text(json.dumps({"bits": bits, "group_size": 16}))
    assert torch.equal(LLM(tiny_copy).logits([5, 6]), tiny.logits([5, 6]))


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A8_AWQ", "INT8"])
def test_modelopts_other_formats_are_refused(tiny_copy, algorithm):
    (tiny_copy / "hf_quant_config.json").write_text(json.dumps(modelopt(algorithm)))
    with pytest.raises(ShoalError, match=rf"hf_quant_config\.json.*ModelOpt's {algorithm} is not"):
        LLM(tiny_copy)


@pytest.mark.parametrize(
    ("form", "block", "old", "new"),
    [
        ("fp8 by tensor", None, "weight_scale", "weight_scale_inv"),
        ("fp8", [24, 32], "weight_scale_inv", "weight_scale"),
    ],
)
def test_fp8_scales_under_their_other_name(tmp_path, form, block, old, new):
    folder, reference = write("mixtral", form, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace(old, new): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=config)
    assert max(errors(folder, reference, "cpu")) < 0.005


@pytest.mark.parametrize("target", ["MistralAttention", "re:.*self_attn$", "re:.*self_attn"])
def test_a_group_that_targets_attention(tmp_path, target):
    folder, reference = write("mistral", "int8", tmp_path)
    config, activations = FORMATS["int8"][1], {"num_bits": 8, "type": "float", "strategy": "tensor"}
    group = {"targets": [target], "weights": None, "input_activations": activations}
    groups = {"attention": group} | config["config_groups"]
    edit_json(folder / "config.json", quantization_config=config | {"config_groups": groups})
    add_attention_scales(folder, "q_scale", "k_scale", "v_scale")
    assert error_of(folder, reference) < 0.005


@pytest.mark.parametrize("order", [1, -1])
def test_an_exact_name_wins_over_a_pattern(tmp_path, monkeypatch, order):
    """The two groups have the same tensors, so that a wrong choice would raise no error."""
    exact = "model.layers.1.mlp.down_proj"
    [plain], [rounding] = (FORMATS[name][1]["config_groups"].values() for name in ("int8", "w8a8"))
    groups = [
        ("a", rounding | {"targets": [r"re:.*1\.mlp\.down_proj"]}),
        ("b", plain | {"targets": ["Linear", exact]}),
    ]
    config = FORMATS["int8"][1] | {"config_groups": dict(groups[::order])}
    monkeypatch.setitem(FORMATS, "mixed", (FORMATS["int8"][0], config))
    mixed, same = (write("mistral", form, tmp_path / form)[0] for form in ("mixed", "int8"))
    assert torch.equal(LLM(mixed).logits([5, 6, 7]), LLM(same).logits([5, 6, 7]))
