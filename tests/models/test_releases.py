"""Real releases' configs and tensor listings, from `published/`, on the meta device."""

import json
import re
from itertools import product
from pathlib import Path

import pytest
import torch

from shoal.config import EngineConfig
from shoal.distributed import ParallelRank
from shoal.engine.parallel_plan import ParallelPlan
from shoal.kvstore.cache_spec import CacheSpec
from shoal.models.architecture import Architecture
from shoal.models.loading.checkpoint import Checkpoint
from shoal.models.loading.matrices import Source
from shoal.models.loading.tensor_files import _DTYPES, Header, TensorFile
from shoal.models.meta_model import MetaModel

RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("published").glob("*.json"))
}
WITH_MTP = ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3-Next-80B-A3B-Instruct", "GLM-4.7-Flash"]
WITH_MTP += ["Qwen3.8-27B-FP8", "GLM-5.2-FP8"]
WITH_MTP.append(pytest.param("DeepSeek-V3.2", marks=pytest.mark.exhaustive))
SLOWEST = ("DeepSeek-V4-Pro", "GLM-5.2-FP8")  # other tests cover the same code


def expand(pattern):
    """`a.{0-1,4}.b` stands for a.0.b, a.1.b and a.4.b."""

    def numbers(runs):
        ends = (run.split("-") for run in runs.split(","))
        return [str(n) for run in ends for n in range(int(run[0]), int(run[-1]) + 1)]

    parts = re.split(r"\{([\d,-]+)\}", pattern)
    choices = (numbers(part) if index % 2 else [part] for index, part in enumerate(parts))
    return map("".join, product(*choices))


def write_config(name, folder):
    for file in ("config", "hf_quant_config"):
        if file in RELEASES[name]:
            (folder / f"{file}.json").write_text(json.dumps(RELEASES[name][file]))
    return folder


def check_tensors(name, architecture):
    """Runs the loader's own check. Where a listing has no shape or type, the model's stands in."""
    listed = {n: stored for p, stored in RELEASES[name]["tensors"].items() for n in expand(p)}
    spell = architecture.spelling(listed)
    slots = MetaModel.of(architecture, Source(torch.bfloat16, listed, architecture.scheme)).slots
    specs = {name: spec for slot in slots for name, spec in slot.tensors.items()}
    file, checkpoint = object.__new__(TensorFile), object.__new__(Checkpoint)
    file.path, checkpoint._folder, checkpoint.files = name, name, dict.fromkeys(listed, file)
    file.headers = {
        each: Header(
            spec.shape if listed[each][0] is None else tuple(listed[each][0]),
            _DTYPES[listed[each][1]] if listed[each][1] else spec.dtypes[0],
        )
        for each, spec in specs.items()
        if each in listed
    }
    checkpoint.check(slots, architecture.unused_prefixes(spell), bool(architecture.scheme))
    return set(listed) - set(specs)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in SLOWEST)) for n in RELEASES]
)
def test_no_key_is_unknown_and_no_tensor_is_missing_or_left_over(tmp_path, caplog, name):
    architecture = Architecture.read(write_config(name, tmp_path))
    assert not caplog.text
    if RELEASES[name]["tensors"]:
        check_tensors(name, architecture)


@pytest.mark.parametrize("name", WITH_MTP)
def test_the_mtp_layer_takes_all_its_tensors(tmp_path, name):
    architecture = Architecture.read(write_config(name, tmp_path)).with_mtp()
    unused = check_tensors(name, architecture)
    copies = ("embed_tokens.weight", "shared_head.head.weight")
    assert not [n for n in unused if "visual" not in n and not n.endswith(copies)]


@pytest.mark.parametrize(
    ("name", "full_values", "most_waste"),
    [
        ("gemma-4-31B-it", 10 * 4 * 512, 1),
        ("gemma-4-26B-A4B-it", 5 * 2 * 512, 1.2),
        ("gemma-4-E2B", 3 * 512, 1),
    ],
)
def test_a_long_context_in_gemma_4_takes_little_more_than_its_full_layers(
    tmp_path, name, full_values, most_waste
):
    architecture = Architecture.read(write_config(name, tmp_path))
    cache, *ranks = (
        MetaModel.of(architecture, Source(torch.bfloat16), ParallelRank(tp)).cache
        for tp in (1, 2, 8)
    )
    full_groups = sum(type(kind) is CacheSpec for kind in cache.groups)
    assert (
        1 <= cache.token_values / len(cache.groups) * full_groups / (2 * full_values) <= most_waste
    )
    assert [rank.groups for rank in ranks] == [cache.groups] * 2


def test_mxfp4_stays_packed(tmp_path):
    config = EngineConfig(model=str(write_config("gpt-oss-20b", tmp_path)))
    [part] = ParallelPlan.from_config(config).footprints()
    experts, others = 24 * 32 * 3 * 2880**2, 2 * 201_088 * 2880 + 24 * 2880 * (9216 + 32)
    assert part.weight_bytes == experts * 4.25 / 8 + others * 2
