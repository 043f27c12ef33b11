"""The vision encoders, and the models that hold them, against transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from shoal import LLM, ShoalError
from shoal.config import EngineConfig
from shoal.distributed import Collectives, ParallelRank
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.spec_decode.draft_model import draft_spec
from shoal.models.architecture import Architecture
from shoal.models.loading.matrices import Source
from shoal.models.meta_model import meta_vision_slots
from shoal.tools.compare import compare
from shoal.tools.convert import convert
from tests.models import vision_zoo as zoo
from tests.models.test_releases import RELEASES, write_config
from tests.models.zoo import KERNELS
from tests.tiny import edit_json, logit_error, random_tokens

KINDS = ["idefics3", "qwen3_5", "gemma4", "gemma4, bidirectional"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: zoo.save(name, tmp_path_factory.mktemp("vision")))


def resolve(folder, **options):
    return EngineSpec.resolve(EngineConfig(model=str(folder), **options))


def encoder_of(folder, **options):
    spec = resolve(folder, **options)
    return spec.load_model(Collectives(ParallelRank()), 64, lambda _: None).vision


def encode(name, folder, **options):
    return encoder_of(folder, **options)(zoo.pixels_of(zoo.prompt_with_images(name)[1][0]))


def cases(*interpreted):
    """Every model on the quick kernels, and those that are named in Triton's interpreter too."""
    slow = pytest.mark.exhaustive
    return [
        pytest.param(
            name, kernels, marks=[slow] * (kernels == "triton" and name not in interpreted)
        )
        for name in zoo.MODELS
        for kernels in KERNELS
    ]


@pytest.mark.parametrize(("name", "kernels"), cases("qwen3_5"))
def test_an_encoder_matches_transformers(saved, caplog, name, kernels):
    encoder = encoder_of(saved(name), kernels=kernels)
    for image in zoo.prompt_with_images(name)[1][kernels == "triton" :]:
        ours = encoder(zoo.pixels_of(image))
        rows, columns = encoder.config.grid(image.height, image.width)
        assert (ours.dtype, len(ours)) == (torch.float32, rows * columns)
        assert logit_error(ours, zoo.reference_embeddings(name, image)) < 1e-4
    assert not [record for record in caplog.records if record.name.startswith("shoal")]


@pytest.mark.parametrize("name", KINDS)
def test_threads_change_no_bit_of_the_largest_image(saved, name):
    one, three = (encoder_of(saved(name), threads=threads, dtype="bfloat16") for threads in (1, 3))
    pixels = torch.randint(256, (*one.config.largest_size, 3), dtype=torch.uint8)
    assert len(rows := one(pixels)) == one.config.most_tokens
    assert torch.equal(rows, three(pixels))


@pytest.mark.parametrize("name", KINDS)
def test_quantisation_leaves_the_encoder_alone(saved, tmp_path, name):
    convert(EngineConfig(model=str(saved(name)), quantization="w8a8"), tmp_path / "converted")
    plain = encode(name, saved(name))
    assert torch.equal(encode(name, saved(name), quantization="int8"), plain)
    assert torch.equal(encode(name, tmp_path / "converted"), plain)


def test_the_encoder_counts_in_the_footprint_and_the_fingerprint(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "model")
    whole, text = resolve(folder), resolve(folder, max_images=0)
    tensors = load_file(folder / "model.safetensors")
    matrices = sum(x.nbytes for name, x in tensors.items() if "visual" in name and x.ndim > 1)
    assert (whole.weight_bytes - text.weight_bytes, text.architecture.vision) == (matrices, None)
    edit_json(folder / "preprocessor_config.json", image_mean=0.5)
    assert resolve(folder).fingerprint(64) != whole.fingerprint(64)


def test_processor_config_comes_before_preprocessor_config(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "model")
    settings = {"image_processor": {"image_std": 0.5, "max_pixels": 360}}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    vision = Architecture.read(folder).vision
    assert (vision.normalisation.std, vision.most_tokens) == ((0.5, 0.5, 0.5), 10)


@pytest.mark.parametrize(
    ("name", "options", "tokens"),
    [
        ("qwen3_5", {}, 60),
        ("qwen3_5", {"max_model_len": 50}, 50),
        ("qwen3_5", {"mm_processor_kwargs": {"max_pixels": 360}}, 10),
        ("qwen3_5", {"mm_processor_kwargs": {"size": {"longest_edge": 720}}}, 20),
        ("qwen3_5", {"mm_processor_kwargs": {"min_pixels": 3600}}, 100),
        ("qwen3_5", {"mm_processor_kwargs": {"max_pixels": 1 << 30}}, 256),
        ("gemma4", {"mm_processor_kwargs": {"max_soft_tokens": 140}}, 140),
    ],
)
def test_options_bound_the_largest_image(saved, name, options, tokens):
    assert resolve(saved(name), **options).architecture.vision.most_tokens == tokens


@pytest.mark.parametrize(
    ("name", "given", "problem"),
    [
        ("qwen3_5", {"fps": 1}, "fps: is not one of this model's: min_pixels, max_pixels, size"),
        ("qwen3_5", {"max_pixels": True}, "max_pixels: Input should be a valid integer"),
        ("qwen3_5", {"min_pixels": 0}, "min_pixels: Input should be greater"),
        ("qwen3_5", {"size": 5}, "size: Input should be a valid dictionary"),
        ("gemma4", {"max_soft_tokens": 100}, "max_soft_tokens: Input should be 70, 140"),
        ("smolvlm", {"size": {"height": 5}}, "size: height: is not one of"),
        ("smolvlm", {"do_image_splitting": "some"}, "do_image_splitting: .* valid boolean"),
    ],
)
def test_bad_processor_settings_are_refused(saved, name, given, problem):
    with pytest.raises(ShoalError, match=f"^option mm_processor_kwargs: {problem}"):
        resolve(saved(name), mm_processor_kwargs=given)


def test_a_text_model_refuses_processor_settings_unless_it_drafts(saved, tmp_path):
    text = json.loads((saved("smolvlm") / "config.json").read_text())["text_config"]
    (tmp_path / "config.json").write_text(json.dumps(text))
    options = {"mm_processor_kwargs": {"do_image_splitting": False}, "load_format": "dummy"}
    with pytest.raises(ShoalError, match="do_image_splitting: a llama model takes no images"):
        resolve(tmp_path, **options)
    spec = resolve(saved("smolvlm"), speculate=str(tmp_path), **options)
    assert draft_spec(spec).architecture.model_type == "llama"


def _drop(word):
    def change(folder):
        tensors = load_file(path := folder / "model.safetensors")
        save_file({name: x.clone() for name, x in tensors.items() if word not in name}, path)

    return change


def _deepstack(folder):
    vision = json.loads((path := folder / "config.json").read_text())["vision_config"]
    edit_json(path, vision_config=vision | {"deepstack_visual_indexes": [1]})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_drop("visual"), "its checkpoint has no vision encoder"),
        (_drop("pos_embed"), "lacks model.visual.pos_embed.weight"),
        (_deepstack, "deepstack_visual_indexes: [1] is not supported"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "has no preprocessor"),
    ],
)
def test_text_works_without_an_encoder_that_can_run(saved, tmp_path, change, reason):
    change(folder := shutil.copytree(saved("qwen3_5"), tmp_path / "model"))
    architecture, prompt = resolve(folder).architecture, random_tokens(9)
    assert (architecture.vision, reason in architecture.no_vision_reason) == (None, True)
    assert torch.equal(LLM(folder).logits(prompt), LLM(saved("qwen3_5")).logits(prompt))


def test_a_draft_model_has_no_encoder(saved):
    spec = resolve(saved("idefics3"), speculate=str(saved("smolvlm")))
    assert spec.architecture.vision
    assert not draft_spec(spec).meta_model.model.vision


def test_a_step_has_room_for_a_bidirectional_image_beside_every_decode(saved):
    small = {"max_num_seqs": 5, "max_num_batched_tokens": 16}
    assert resolve(saved("gemma4, bidirectional"), **small).step_tokens == 75
    assert resolve(saved("gemma4"), **small).step_tokens == 16


def test_compare_finds_smolvlms_text_model(saved):
    comparison = compare(LLM(saved("smolvlm")), random_tokens(20, below=zoo.IMAGE_TOKEN))
    assert (comparison.first_divergence(), len(comparison.errors) > 15) == (None, True)


@pytest.mark.parametrize(
    "name", ["Qwen3.5-0.8B", "Qwen3.8-27B-FP8", "gemma-4-E2B", "gemma-4-31B-it"]
)
def test_a_published_encoder_has_its_tensors(tmp_path, name):
    """Those of transformers' model, among which are the few that the listing has."""
    (write_config(name, tmp_path) / "preprocessor_config.json").write_text("{}")
    architecture = Architecture.read(tmp_path)
    slots = meta_vision_slots(
        architecture.vision, Source(torch.bfloat16, None, architecture.scheme)
    )
    ours = {key: list(spec.shape) for slot in slots for key, spec in slot.tensors.items()}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    assert ours == {key: list(x.shape) for key, x in model.state_dict().items() if "vis" in key}
    listed = {key: shape for key, (shape, _) in RELEASES[name]["tensors"].items() if "vis" in key}
    assert listed
    assert listed.items() <= ours.items()
