"""Weight updates of a model that has a vision encoder."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal import LLM, ShoalError
from tests.models import vision_zoo as zoo
from tests.tiny import edit_json, write_fine_tune

NAME = "gemma4"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The model, a fine-tune, its text model alone, and that beside the first encoder."""
    root = tmp_path_factory.mktemp("updates")
    new = write_fine_tune(old := zoo.save(NAME, root / "old"), root / "new")
    text = {name: x.clone() for name, x in tensors_of(new).items() if "vision" not in name}
    for name, tensors in (("text", text), ("mixed", tensors_of(old) | text)):
        save_file(tensors, shutil.copytree(new, root / name) / "model.safetensors")
    return root


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def load(folder):
    return LLM(folder, dtype="bfloat16", mm_processor_kwargs={"max_soft_tokens": 140})


def logits(llm):
    return llm._engine.logits(*zoo.prompt_with_images(NAME))


@pytest.mark.parametrize("source", [str, tensors_of], ids=["folder", "tensors"])
def test_an_update_has_the_encoder_or_leaves_it(folders, source):
    llm = load(folders / "old")
    seen = [logits(llm)]
    for update, result in (("text", "mixed"), ("new", "new")):
        llm.update_weights(source(folders / update))
        assert not torch.equal(logits(llm), seen[-1])
        seen.append(logits(load(folders / result)))
        assert torch.equal(logits(llm), seen[-1])


def test_bad_updates_change_nothing(folders, tmp_path):
    llm = load(folders / "old")
    llm.update_weights(folders / "new")
    before, tensors = logits(llm), tensors_of(folders / "old")
    del tensors["model.embed_vision.embedding_projection.weight"]
    save_file(tensors, shutil.copytree(folders / "old", tmp_path / "part") / "model.safetensors")
    other = shutil.copytree(folders / "old", tmp_path / "other")
    edit_json(other / "preprocessor_config.json", rescale_factor=0.5)
    for source, cause in (
        (tensors, "lacks model.embed_vision"),
        (tmp_path / "part", "lacks model.embed_vision"),
        (folders / "text", "lacks the vision encoder, which an earlier update replaced"),
        (other, "vision.normalisation.scale is 0.5"),
    ):
        with pytest.raises(ShoalError, match=cause):
            llm.update_weights(source)
    assert torch.equal(logits(llm), before)
