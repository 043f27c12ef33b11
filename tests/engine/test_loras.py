"""LoRA adapters through `LLM`: many in a batch, more than there are slots, and their options."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal import LLM, RequestError, SamplingParams, ShoalError
from shoal.config import EngineConfig, ServeConfig
from shoal.engine.messages import Request
from shoal.models.lora.files import AdapterFiles
from shoal.tools.doctor import run_checks
from tests.adapters import write_adapter
from tests.cli.test_cli import run
from tests.models.hub_server import NAME, running_hub
from tests.models.zoo import build, nearest_reference, save, with_mtp
from tests.tiny import logit_error, random_tokens

NAMES = list("abcdefgh")
PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, seed=1, logprobs=2)
PROMPTS = [random_tokens(5 + 7 * index, index) for index in range(9)]


@pytest.fixture(scope="module")
def adapted(tiny_folder, tmp_path_factory):
    """Each adapter's folder and peft's model. They differ in rank, and two in their modules."""
    model, parent = (
        AutoModelForCausalLM.from_pretrained(tiny_folder),
        tmp_path_factory.mktemp("lora"),
    )
    options = [{"r": 3 * index + 1} for index in range(6)]
    options += [{"target_modules": ["v_proj"]}, {"target_modules": ["up_proj"], "use_rslora": True}]
    return {
        name: (parent / name, write_adapter(model, parent / name, seed, **own))
        for seed, (name, own) in enumerate(zip(NAMES, options, strict=True))
    }


@pytest.fixture(scope="module")
def modules(adapted):
    return {name: folder for name, (folder, _) in adapted.items()}


@pytest.fixture(scope="module")
def llm(tiny_folder, modules):
    with LLM(tiny_folder, lora_modules=modules) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    pairs = zip(PROMPTS, [*NAMES, None], strict=True)
    return bits([llm.generate([prompt], PARAMS, lora=name)[0] for prompt, name in pairs])


def bits(results):
    return [(result.token_ids, result.logprobs) for result in results]


def mixed(llm):
    llm.reset_cache()
    return bits(llm.generate(PROMPTS, PARAMS, lora=[*NAMES, None]))


def test_logits_match_peft(llm, adapted):
    for name, (_, model) in adapted.items():
        ours = llm.logits(PROMPTS[3], lora=name)
        assert logit_error(ours, nearest_reference(model, PROMPTS[3], ours)) < 0.005
        assert logit_error(ours, llm.logits(PROMPTS[3])) > 0.05


def test_eight_in_a_batch_give_the_bits_that_each_gives_alone(llm, alone, tiny):
    assert mixed(llm) == alone
    assert alone[-1:] == bits(tiny.generate(PROMPTS[-1:], PARAMS))


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 3, "max_lora_rank": 64, "threads": 1},
        {"max_loras": 1, "max_num_batched_tokens": 7},
        {"kv_cache_tokens": 128},
        {"speculate": "ngram"},
    ],
    ids=str,
)
def test_so_they_do_with_few_slots_or_pages(tiny_folder, modules, alone, free_drafts, options):
    with LLM(tiny_folder, lora_modules=modules, **options) as llm:
        assert mixed(llm) == alone
        assert len(llm.stats().loras) == options.get("max_loras", 8)


def test_so_they_do_in_padded_graphs(padded_cpp, tiny_folder, modules, alone):
    with padded_cpp(tiny_folder, lora_modules=modules, max_loras=3, max_num_seqs=6) as llm:
        recorded = len(llm._engine._worker.runner._recordings)
        assert mixed(llm) == alone
        assert len(llm._engine._worker.runner._recordings) == recorded


def test_a_hybrids_drafts_change_nothing(tmp_path, free_drafts):
    with_mtp("qwen3_5", folder := tmp_path / "model")
    write_adapter(build("qwen3_5"), tmp_path / "a")
    found = []
    for speculate in (None, "mtp"):
        with LLM(folder, lora_modules={"a": tmp_path / "a"}, speculate=speculate) as llm:
            found.append(bits(llm.generate(PROMPTS[:2], PARAMS, lora=["a", None])))
            assert bool(llm.stats().guessed_tokens) == bool(speculate)
    assert found[0] == found[1]


def test_an_adapter_of_routed_experts_gets_room_in_them(tmp_path):
    folder = save("qwen3_moe", model := build("qwen3_moe"), tmp_path / "model")
    adapted = write_adapter(model, tmp_path / "a", target_modules="all-linear")
    assert AdapterFiles.read(tmp_path / "a").has_experts
    ours = LLM(folder, lora_modules={"a": tmp_path / "a"}).logits(PROMPTS[2], lora="a")
    assert logit_error(ours, nearest_reference(adapted, PROMPTS[2], ours)) < 0.005
    with pytest.raises(ShoalError, match="in lora_modules"):
        LLM(folder, max_loras=1)._engine.loras.load("a", str(tmp_path / "a"))


def test_an_adapter_has_its_own_pages(llm):
    llm.reset_cache()
    names = [None, "a", "b", "a", None]
    cached = [llm.generate([PROMPTS[5]], PARAMS, lora=name)[0].cached_tokens for name in names]
    assert cached == [0, 0, 0, 32, 32]


def test_an_adapter_on_the_hub_is_downloaded_once(tiny_folder, modules, llm, tmp_path):
    with running_hub(tmp_path) as hub:
        hub.push(modules["b"])
        for _ in range(2):
            hub.requests.clear()
            ours = LLM(tiny_folder, lora_modules={"x": NAME}).logits(PROMPTS[0], lora="x")
            assert torch.equal(ours, llm.logits(PROMPTS[0], lora="b"))
        assert hub.requests == []
        with pytest.raises(ShoalError, match="adapter 'no/such' is not a folder, nor on Hugging"):
            LLM(tiny_folder, lora_modules={"x": "no/such"})


def test_wrong_names(llm, tiny):
    with pytest.raises(RequestError, match=r"no adapter is called 'z'; lora_modules has 'a', 'b'"):
        llm.generate(PROMPTS[0], lora="z")
    with pytest.raises(RequestError, match="lora_modules has none"):
        tiny.logits(PROMPTS[0], lora="a")
    with pytest.raises(RequestError, match="got 1 for 9 prompts"):
        llm.generate(PROMPTS, lora=["a"])


def test_an_adapter_that_doesnt_fit_stops_the_start(tiny_folder, modules, tmp_path):
    with pytest.raises(ShoalError, match=r"adapter 'f'.* has rank 16, but max_lora_rank is 15"):
        LLM(tiny_folder, lora_modules=modules, max_lora_rank=15)
    with pytest.raises(ShoalError, match=r"the folder .*gone is missing"):
        LLM(tiny_folder, lora_modules={"a": tmp_path / "gone"})


def test_the_host_keeps_so_many_and_reads_the_rest_again(
    tiny_folder, modules, tmp_path, monkeypatch, llm
):
    monkeypatch.setattr("shoal.engine.lora_manager.SPARE_ON_THE_HOST", 2)
    engine = LLM(tiny_folder, max_loras=1)._engine
    paths = [str(shutil.copytree(modules[name], tmp_path / name)) for name in "abcde"]
    loras = [engine.loras.load(name, path) for name, path in zip("ab", paths, strict=False)]
    engine.add(Request("open", PROMPTS[0], 1, lora=loras[0]))
    loras += [engine.loras.load("later", path) for path in paths[2:]]
    assert set(engine._worker._loras) == {loras[index].digest for index in (0, 3, 4)}
    list(engine.run())
    assert torch.equal(engine.logits(PROMPTS[0], lora=loras[1]), llm.logits(PROMPTS[0], lora="b"))

    shutil.copytree(modules["h"], paths[2], dirs_exist_ok=True)
    with pytest.raises(ShoalError, match="have changed since it was loaded"):
        engine.logits(PROMPTS[0], lora=loras[2])
    assert not engine.has_work
    assert len(engine._worker._loras) <= 2


def test_the_commands_use_an_adapter_or_refuse_it(tagged_folder, tmp_path):
    write_adapter(AutoModelForCausalLM.from_pretrained(tagged_folder), tmp_path)
    flags = f"{tagged_folder} --lora-modules a={tmp_path}"
    with LLM(tagged_folder, lora_modules={"a": tmp_path}) as llm:
        greedy = SamplingParams(temperature=0, max_tokens=4)
        adapted, base = (each.text for each in llm.generate(["Hi"] * 2, greedy, lora=["a", None]))
    printed = run(f"generate {flags} Hi --temperature 0 --max-tokens 4 --lora a").stdout
    assert printed[:-1] == adapted != base
    for line in (f"generate {flags} Hi", f"compare {flags}", f"bench {flags}"):
        assert "lora_modules would have no effect" in str(run(line).exception)
    options = {"model": str(tagged_folder), "lora_modules": {"a": tmp_path}, "max_lora_rank": 4}
    findings = run_checks(EngineConfig.parse(options), has_model=True)
    assert "max_lora_rank is 4" in next(f for f in findings if f.name == "Adapter a").detail


@pytest.mark.parametrize(
    "given",
    [
        {"sql": "a=b", "chat": "c"},
        ["sql=a=b", "chat=c"],
        ['{"name": "sql", "path": "a=b", "base_model_name": "m"}', {"name": "chat", "path": "c"}],
    ],
)
def test_the_ways_to_write_lora_modules(given):
    config = EngineConfig.parse({"model": "m", "lora_modules": given})
    assert (config.lora_modules, config.lora_slot_count) == ({"sql": "a=b", "chat": "c"}, 8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_modules": ["sql"]}, "'sql' is not NAME=PATH"),
        ({"lora_modules": ["a=b", "a=c"]}, "'a' is given twice"),
        ({"lora_modules": ["a="]}, "each needs a path"),
        ({"lora_modules": ["{a"]}, "option lora_modules"),
        ({"lora_modules": ["a=b"], "max_loras": 0}, "max_loras: must be at least 1"),
        ({"lora_modules": ["m=b"]}, "'m' is another adapter's name, or a model's"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ShoalError, match=cause):
        ServeConfig.parse_all({"model": "m"} | options)
