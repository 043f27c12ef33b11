"""Pages that go from one engine to another, or out of one and back, keep their bits."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal import LLM, SamplingParams
from shoal.engine.kv_transfer.connector import PageFetch
from shoal.kvstore.prefix_hashing import extend_hashes, root_hash
from tests.cluster.helpers import eventually
from tests.engine.test_model_runner import bits
from tests.models.zoo import build, save
from tests.tiny import random_tokens

PROMPT = random_tokens(101)
PARAMS = SamplingParams(max_tokens=8, seed=1, logprobs=3, ignore_eos=True)


class Storage(dict):
    def put(self, rank, hashes, rows, reason):
        self.update(zip(hashes, rows, strict=True))

    def get(self, rank, hashes):
        return [self[each][None] for each in hashes]


def start(folder, storage, **options):
    llm = LLM(folder, **{"kv_cache_tokens": 160, "page_size": 10} | options)
    root, hashes = root_hash(llm._engine.fingerprint, ""), []
    extend_hashes(hashes, PROMPT, 10, root)
    return llm, llm._engine.start_connector(storage), hashes


def fetch(connector, hashes, first=0):
    connector.fetch(wanted := PageFetch(0, hashes, first))
    eventually(lambda: not connector.land(wanted))
    connector.discard(wanted.ticket)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3, yarn", {}),
        ("deepseek_v3", {}),
        ("qwen3, yarn", {"device": "imitation", "kernels": "cpu", "max_num_seqs": 2}),
    ],
)
def test_from_a_peer_and_from_the_tier(tmp_path, request, family, options):
    if options:
        request.getfixturevalue("imitation")
    folder, storage = save(family, build(family), tmp_path), Storage()
    source, sending, hashes = start(folder, storage, **options)
    target, receiving, _ = start(folder, storage, **options)
    expected = source.generate(PROMPT, PARAMS)
    assert set(sending.changes()[0]) >= set(hashes)
    assert sending.export(hashes) == 10
    eventually(lambda: storage.keys() == set(hashes))

    target.generate(PROMPT[:31], PARAMS)
    receiving.piece_pages = 3
    fetch(receiving, hashes, first=3)
    [result] = target.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (bits(expected), 100)
    assert (target.stats().kv_pages_fetched, target.stats().kv_pages_used) == (7, 0)

    storage.clear()
    source.generate(random_tokens(150, seed=9), PARAMS)  # which takes the whole pool
    eventually(lambda: storage.keys() >= set(hashes))
    assert sending.export(hashes) == 0
    fetch(sending, hashes)
    [result] = source.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (bits(expected), 100)


@pytest.mark.parametrize(("family", "pages"), [("mistral", 1), ("gemma3", 10 + 2)])
def test_a_sliding_group_fetches_only_its_last_window(tmp_path, family, pages):
    folder, storage = save(family, build(family), tmp_path), Storage()
    (source, sending, hashes), (target, receiving, _) = (start(folder, storage) for _ in "ab")
    expected, wanted = source.generate(PROMPT, PARAMS), receiving.plan_fetch(0, hashes)
    assert sending.export(wanted.keys) == pages
    eventually(lambda: len(storage) == pages)
    fetch(receiving, wanted.keys)
    assert receiving.plan_fetch(1, hashes).first == pages
    [result] = target.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (bits(expected), 100)


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen4_moe", "auto"), ("nemotron_h", "int8"), ("kimi_linear", "fp8")]
)
def test_a_snapshot_travels_with_its_prefix(tmp_path, family, dtype):
    folder, storage = save(family, build(family), tmp_path), Storage()
    options = {"kv_cache_tokens": None, "kv_cache_dtype": dtype, "dtype": "bfloat16"}
    (source, sending, hashes), (target, receiving, _) = (
        start(folder, storage, **options) for _ in "ab"
    )
    expected, stored = source.generate(PROMPT, PARAMS), set(sending.changes()[0])
    assert [key in stored for key in sending.last_keys(hashes)] == [False] * 8 + [True, False]
    keys = receiving.plan_fetch(0, hashes[:9]).keys
    assert sending.export(keys) == len(keys) > 10
    eventually(lambda: storage.keys() == set(keys))
    fetch(receiving, keys)
    [result] = target.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (bits(expected), 90)


@pytest.mark.parametrize(("fault", "cached"), [("lost", 0), ("spoilt", 40), ("no head", 0)])
@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_a_stale_or_spoilt_page_is_computed_instead(tiny_folder, fault, cached, dtype):
    storage = Storage()
    engines = (start(tiny_folder, storage, kv_cache_dtype=dtype) for _ in "ab")
    (source, sending, hashes), (target, receiving, _) = engines
    expected = source.generate(PROMPT, PARAMS)
    sending.export(hashes)
    eventually(lambda: len(storage) == 10)
    if fault == "lost":
        del storage[hashes[4]]
    elif fault == "spoilt":
        storage[hashes[4]][-4:] = 255  # a NaN, as a value or as a scale
    fetch(receiving, hashes, first=2 * (fault == "no head"))
    [result] = target.generate(PROMPT, PARAMS)
    assert (bits([result]), result.cached_tokens) == (bits(expected), cached)


def test_the_fingerprint_covers_the_model_and_its_precision(tiny_folder, tiny_copy):
    def fingerprint(folder, **options):
        return LLM(folder, **options)._engine.fingerprint

    plain = fingerprint(tiny_folder)
    assert fingerprint(tiny_copy, threads=1, max_num_seqs=3, max_model_len=99) == plain
    changes = [{"dtype": "bf16"}, {"quantization": "int8"}, {"kernels": "reference"}]
    found = [plain, *(fingerprint(tiny_folder, **each) for each in changes)]
    tensors = load_file(tiny_copy / "model.safetensors")
    tensors["model.norm.weight"] = torch.ones_like(tensors["model.norm.weight"])
    save_file(tensors, tiny_copy / "model.safetensors", {"format": "pt"})
    assert len({*found, fingerprint(tiny_copy)}) == 5
