"""`LLM.update_weights` in one process: afterwards, every bit is that of a fresh load."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal import LLM, SamplingParams, ShoalError
from shoal.engine.worker.weight_writer import WeightWriter
from tests.encoders import write_base_model, write_modules
from tests.engine.test_model_runner import bits
from tests.models.packers import quantise_checkpoint
from tests.models.settings import FAMILIES
from tests.models.zoo import build, save, with_mtp
from tests.tiny import copy_tokenizer, edit_json, random_tokens, write_fine_tune, write_llama

PROMPTS = [random_tokens(40), random_tokens(7, seed=1)]
PARAMS = SamplingParams(max_tokens=6, seed=1, ignore_eos=True, logprobs=2)
SMALL = {"kv_cache_tokens": 2048, "threads": 1}
WIDE = {"hidden_size": 96, "intermediate_size": 192}
DISTINCT = ("phi3", "gemma4", "qwen3_next", "qwen4_moe", "kimi_linear", "granitemoehybrid")
UP = "model.layers.1.mlp.up_proj.weight"


def answers(llm):
    return bits(llm.generate(PROMPTS, PARAMS))


def tensors_of(folder):
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def assert_updates(old, new, source=None, **options):
    llm = LLM(old, **SMALL | options)
    before, recordings = answers(llm), dict(llm._engine._worker.runner._recordings)
    assert llm.update_weights(source or new) == 1
    results = llm.generate(PROMPTS, PARAMS)
    assert bits(results) == answers(LLM(new, **SMALL | options)) != before
    assert [(each.weight_version, each.cached_tokens) for each in results] == [(1, 0)] * 2
    assert recordings
    assert recordings.items() <= llm._engine._worker.runner._recordings.items()
    return llm


@pytest.mark.parametrize(
    "name",
    [n if n in DISTINCT else pytest.param(n, marks=pytest.mark.exhaustive) for n in FAMILIES],
)
def test_every_family_takes_a_folder(tmp_path, name):
    old = save(name, build(name), tmp_path / "old")
    assert_updates(old, write_fine_tune(old, tmp_path / "new"))


@pytest.mark.parametrize(
    "name", ["mixtral", "granitemoe", "qwen3_5_moe", "deepseek_v3", "gpt_oss", "nemotron_h"]
)
def test_a_state_dict_needs_no_renaming(tmp_path, name):
    """In memory, transformers stacks the experts and has other names than in its files."""
    model = build(name)
    old = save(name, model, tmp_path / "old")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    assert_updates(old, save(name, model, tmp_path / "new"), model.state_dict().items())


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float16"},
        {"dtype": "bfloat16", "quantization": "int4"},
        {"quantization": "int4", "int8_compute": False},
        {"dtype": "bfloat16", "quantization": "int4", "input_scales": True},
        *({"quantization": kind} for kind in ("int8", "fp8", "w8a8")),
        {"kernels": "reference", "quantization": "int4"},
        {"kv_cache": "static"},
        {"load_format": "dummy"},
    ],
    ids=str,
)
def test_packed_and_rounded_weights_with_a_tied_head(tmp_path, options):
    old = write_llama(tmp_path / "old", tie_word_embeddings=True, **WIDE)
    new = write_fine_tune(old, tmp_path / "new")
    llm = LLM(old, **SMALL | options)
    before = answers(llm)
    llm.update_weights(tensors_of(new))
    assert answers(llm) == answers(LLM(new, **SMALL | options | {"load_format": "auto"})) != before


@pytest.mark.parametrize("form", ["awq", "gptq v2, act order", "fp8 by tensor", "mxfp4", "nvfp4"])
def test_a_quantised_checkpoint(tmp_path, form):
    old = write_llama(tmp_path / "old", **WIDE)
    new = write_fine_tune(old, tmp_path / "new")
    for folder in (old, new):
        quantise_checkpoint(folder, form)
    assert_updates(old, new)
    assert_updates(old, new, tensors_of(new))


@pytest.mark.usefixtures("free_drafts")
def test_the_mtp_layer_is_updated_too(tmp_path):
    with_mtp("deepseek_v3", tmp_path / "old")
    new = write_fine_tune(tmp_path / "old", tmp_path / "new")
    pair = assert_updates(tmp_path / "old", new, speculate="mtp"), LLM(new, speculate="mtp")
    joins = [llm._engine._model.mtp._join.weight.data for llm in pair]
    assert torch.equal(*joins)


def test_padded_graphs_are_kept(padded_cpp, tiny_folder, tmp_path):
    new, llm = write_fine_tune(tiny_folder, tmp_path / "new"), padded_cpp(tiny_folder, **SMALL)
    answers(llm)
    graphs = dict(llm._engine._worker.runner._recordings)
    llm.update_weights(new)
    assert answers(llm) == answers(padded_cpp(new, **SMALL))
    assert llm._engine._worker.runner._recordings == graphs


def test_an_embedding_model(tmp_path):
    write_base_model(old := tmp_path / "old", "bert")
    write_modules(old, {"pooling_mode_mean_tokens": True, "word_embedding_dimension": 60})
    new, llm = write_fine_tune(old, tmp_path / "new"), LLM(old, **SMALL)
    before = llm.embed(PROMPTS)
    llm.update_weights(new)
    assert torch.equal(llm.embed(PROMPTS), LLM(new, **SMALL).embed(PROMPTS))
    assert not torch.equal(llm.embed(PROMPTS), before)


class TestBadUpdates:
    @pytest.fixture(scope="class")
    @classmethod
    def folders(cls, tmp_path_factory):
        parent = tmp_path_factory.mktemp("tied")
        old = write_llama(parent / "old", torch.float16, tie_word_embeddings=True)
        return old, write_fine_tune(old, parent / "new")

    @pytest.fixture(scope="class")
    @classmethod
    def refuses(cls, folders):
        llm = LLM(folders[0], **SMALL)
        expected = answers(llm)

        def check(source, cause):
            with pytest.raises(ShoalError, match=cause):
                llm.update_weights(source)
            results = llm.generate(PROMPTS, PARAMS)
            assert (results[0].weight_version, results[0].cached_tokens) == (0, 32)
            llm.reset_cache()
            assert bits(results) == answers(llm) == expected
            assert llm._engine._worker._writer is None

        return check

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            (lambda t: t.pop(UP), f"lacks {UP}"),
            (lambda t: t.update({"value_head.weight": torch.ones(3)}), "no place for value_head"),
            (lambda t: t.update({UP: t[UP].T.contiguous()}), rf"{UP} has shape \[60, 107\]"),
            (lambda t: t.update({UP: t[UP].int()}), f"{UP} has type int32"),
            (lambda t: t[UP][-1, -1:].fill_(torch.nan), f"{UP} has a NaN"),
            (lambda t: t["model.norm.weight"][:1].fill_(-torch.inf), "norm.weight has a NaN or"),
            (lambda t: t.update({UP: t[UP].float() * 1e9}), f"{UP}: a value is too large"),
            (lambda t: t.update({"lm_head.weight": torch.ones(211, 60).half()}), "ties them"),
        ],
        ids=["missing", "extra", "shape", "type", "nan", "infinity", "overflow", "untied"],
    )
    def test_tensors(self, refuses, folders, tmp_path, change, cause):
        change(tensors := tensors_of(folders[1]))
        refuses(tensors, cause)
        save_file(tensors, tmp_path / "model.safetensors")
        refuses(tmp_path, cause)

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"rms_norm_eps": 0.1}, "another architecture: its rms_norm_eps is 0.1, not 1e-06"),
            ({"rope_parameters": {"rope_theta": 5.0}}, "another architecture: its rope.theta"),
            ({"model_type": "mistral"}, "its model_type is 'mistral', not 'llama'"),
        ],
    )
    def test_another_architecture_with_the_same_shapes(
        self, refuses, folders, tmp_path, changes, cause
    ):
        edit_json(shutil.copytree(folders[1], tmp_path / "new") / "config.json", **changes)
        refuses(tmp_path / "new", cause)

    def test_files(self, refuses, folders, tmp_path):
        refuses(tmp_path / "absent", "there is no folder .*absent on ")
        refuses(folders[1] / "model.safetensors", "is a file, but an update takes a .* folder")
        refuses("~no-such-user/new", "there is no folder .*~no-such-user")
        refuses(tmp_path, "model.safetensors is missing")
        whole = (folders[1] / "model.safetensors").read_bytes()
        (tmp_path / "model.safetensors").write_bytes(whole[:-10])
        refuses(tmp_path, "truncated")

    def test_files_that_change_while_they_are_read(self, refuses, folders, tmp_path, monkeypatch):
        def digest_and_replace(path):
            shutil.copy(folders[0] / "model.safetensors", tmp_path / "next").replace(path)
            return "0"

        monkeypatch.setattr("shoal.models.loading.checkpoint.file_digest", digest_and_replace)
        refuses(shutil.copytree(folders[1], tmp_path / "new"), "changed while they were read")

    def test_small_pieces_that_add_up_to_too_much_memory(self, refuses, folders, monkeypatch):
        largest = max(tensor.nbytes for tensor in tensors_of(folders[1]).values())
        monkeypatch.setattr("shoal.models.updates.staging._LARGE_BYTES", largest)
        monkeypatch.setattr("shoal.models.updates.staging.available_memory_bytes", lambda: 0)
        refuses(folders[1], "too little memory")

    def test_sources(self, refuses, folders):
        pairs = list(tensors_of(folders[1]).items())

        def failing():
            yield from pairs[:5]
            raise OSError("the trainer died")

        refuses(failing(), "failed at item 5, with OSError: the trainer died")
        refuses([*pairs, pairs[0]], f"has {pairs[0][0]} twice")
        refuses([pairs[0], pairs[1][1]], r"item 1 of the source is not a \(name, tensor\) pair")
        refuses(None, "must be a folder or")


@pytest.fixture
def fine_tune(tiny_folder, tmp_path):
    return write_fine_tune(tiny_folder, tmp_path / "new")


def test_a_page_from_before_an_update_is_never_reused(tiny_folder, fine_tune, monkeypatch):
    """As one that was on its way from another replica would be, had the pool not been emptied."""
    monkeypatch.setattr("shoal.kvstore.pool.PagePool.withdraw_all", lambda _: None)
    assert_updates(tiny_folder, fine_tune)


def test_a_source_may_reuse_its_buffer(tiny_folder, fine_tune):
    def gathered(buffer=torch.empty(20_000)):  # noqa: B008
        for name, tensor in tensors_of(fine_tune).items():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

    assert_updates(tiny_folder, fine_tune, gathered())


def test_a_stream_never_goes_on_with_other_weights(tiny_copy, fine_tune, smollm_folder):
    copy_tokenizer(smollm_folder, tiny_copy)
    llm, params = LLM(tiny_copy, **SMALL), SamplingParams(max_tokens=40, seed=1, ignore_eos=True)
    begun, unread = (llm.stream(PROMPTS[1], params) for _ in range(2))
    next(begun)
    with pytest.raises(ShoalError, match="no folder"):
        llm.update_weights(fine_tune / "absent")
    next(begun)
    llm.update_weights(fine_tune)
    with pytest.raises(ShoalError, match="began on version 0 of the weights, which version 1"):
        next(begun)
    assert "".join(unread) == llm.generate(PROMPTS[1], params)[0].text


def test_threads_take_turns_and_results_name_their_version(tiny_folder, fine_tune):
    llm, folders = LLM(tiny_folder, **SMALL), [tiny_folder, fine_tune]
    expected = {folder: answers(LLM(folder, **SMALL)) for folder in folders}

    def update_and_generate(folder):
        return llm.update_weights(folder), llm.generate(PROMPTS, PARAMS)

    with ThreadPoolExecutor(4) as threads:
        outcomes = list(threads.map(update_and_generate, folders * 3))
    folder_of = {v: folder for (v, _), folder in zip(outcomes, folders * 3, strict=True)}
    assert sorted(folder_of) == [1, 2, 3, 4, 5, 6]
    for _, results in outcomes:
        assert bits(results) == expected[folder_of[results[0].weight_version]]


def test_an_interrupted_swap_answers_nothing_until_the_next(tiny_folder, fine_tune, monkeypatch):
    def write_and_interrupt(writer, write=WeightWriter.write):
        assert write(writer)
        raise KeyboardInterrupt

    llm = LLM(tiny_folder, **SMALL)
    monkeypatch.setattr("shoal.engine.worker.weight_writer._WRITE_SECONDS", -1)  # a piece a call
    with monkeypatch.context() as patch:
        patch.setattr(WeightWriter, "write", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights(fine_tune)
    for call in (llm.generate, llm.logits):
        with pytest.raises(ShoalError, match="call update_weights again"):
            call(PROMPTS)
    llm.update_weights(fine_tune)
    assert answers(llm) == answers(LLM(fine_tune, **SMALL))
