"""The vision encoders, and the models that hold them, against transformers."""

from functools import cache

import pytest
import torch

from shoal.config import EngineConfig
from shoal.distributed import Collectives, ParallelRank
from shoal.engine.engine_spec import EngineSpec
from tests.models import vision_zoo as zoo
from tests.models.zoo import KERNELS
from tests.tiny import logit_error


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: zoo.save(name, tmp_path_factory.mktemp("vision")))


def resolve(folder, **options):
    return EngineSpec.resolve(EngineConfig(model=str(folder), **options))


def load(folder, **options):
    return resolve(folder, **options).load_model(Collectives(ParallelRank()), 64, lambda _: None)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_an_encoder_matches_transformers(saved, caplog, name, kernels):
    encoder = load(saved(name), kernels=kernels).vision
    for image in zoo.prompt_with_images(name)[1][kernels == "triton" :]:
        ours = encoder(zoo.pixels_of(image))
        rows, columns = encoder.config.grid(image.height, image.width)
        assert (ours.dtype, len(ours)) == (torch.float32, rows * columns)
        assert logit_error(ours, zoo.reference_embeddings(name, image)) < 1e-4
    assert not [record for record in caplog.records if record.name.startswith("shoal")]
