"""LoRA adapters against peft, on a model with no engine around it."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal import ShoalError
from shoal.config import EngineConfig
from shoal.distributed import Collectives, ParallelRank
from shoal.engine.checks.model_checks import checks_for
from shoal.engine.engine_spec import EngineSpec
from shoal.kernels import Batch, ReferenceKernels, StatePages
from shoal.kernels.platforms import CPU
from shoal.models.decoder import build_model
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.linear import ConcatenatedLinear, GatheringLinear
from shoal.models.lora.bank import LoraSizes
from shoal.models.lora.files import AdapterFiles
from tests.adapters import projections, write_adapter
from tests.encoders import write_base_model, write_modules
from tests.gpu.plugins import needs_triton
from tests.models import test_gguf
from tests.models.gguf_files import write_gguf
from tests.models.packers import quantise_checkpoint
from tests.models.settings import FAMILIES
from tests.models.zoo import KERNELS, build, nearest_reference, save, with_mtp, wrap
from tests.tiny import (
    HalfCache,
    edit_json,
    logit_error,
    random_model,
    random_tokens,
    reference_logits,
)

TOKENS, SIZES = random_tokens(20), LoraSizes(slots=3, rank=9)
WITH_EXPERTS = SIZES._replace(has_experts=True)
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


class Worker:
    """One worker's part of a model, which runs whole prompts of one length."""

    def __init__(self, folder, collectives=None, sizes=SIZES, **options):
        collectives = collectives or Collectives(ParallelRank())
        config = EngineConfig(model=str(folder), tp=collectives.parallel.tp, **options)
        self.spec = spec = EngineSpec.resolve(config, index=collectives.parallel.index)
        builder = LayerBuilder(spec.kernels, spec.source, collectives, 0, 64, lora=sizes)
        self.model, self.bank = build_model(spec.architecture, builder), builder.adapters
        spec.weights.load(builder.slots, spec.platform, lambda _: None)

    def load(self, slot, adapter):
        self.bank.write(slot, self.bank.read(AdapterFiles.read(adapter)))
        return self

    def logits(self, slots, tokens=TOKENS):
        """For a copy of the prompt with each slot, as [prompts, tokens, vocabulary]."""
        model, count, length = self.model, len(slots or [-1]), len(tokens)
        groups = 1 + max(place.group for place in model.cache_layout.places.values())
        pages = self.spec.state_pages + 2
        tables = torch.arange(groups * count * pages).view(groups, count, pages).int()
        positions = torch.arange(length).int().repeat(count)
        ids = torch.tensor(tokens * count).int()
        starts, caches = torch.arange(count + 1).int() * length, {}
        for layer, own, group in model.layer_caches(model.new_cache(tables.numel(), 16)):
            places = (tables[group, :, :1] * 16 + torch.arange(length)).flatten().int()
            table = tables[group]
            if isinstance(own, StatePages):  # it is read from and written to the same pages
                table = torch.cat([torch.full([count, 2], 2).int(), table], dim=1)
            caches[layer] = own, Batch(ids, positions, places, starts, table)
        self.bank.select(slots and torch.tensor(slots).int().repeat_interleave(length))
        hidden = model.kernels.run(lambda: model(ForwardContext(ids, caches)))
        return model.logits(hidden).unflatten(0, (count, length)).clone()


class ThreadCollectives(Collectives):
    """For ranks that are threads, and record nothing."""

    def __init__(self, parallel, barrier, posted):
        super().__init__(parallel)
        self._barrier, self._posted = barrier, posted

    def _gather(self, x):
        self._posted[self.parallel.index] = x.clone()
        self._barrier.wait()
        gathered = list(self._posted)
        self._barrier.wait()
        return gathered

    def all_reduce(self, x):
        x.copy_(sum(self._gather(x)))

    def join_columns(self, x, widths, *, everywhere=True):
        return torch.cat(self._gather(x), dim=1)


def on_ranks(folder, adapter, tp, sizes=SIZES):
    shared = threading.Barrier(tp, timeout=60), [None] * tp
    ranks = [ThreadCollectives(ParallelRank(tp, 0, index), *shared) for index in range(tp)]
    workers = [Worker(folder, own, sizes, kernels="reference").load(1, adapter) for own in ranks]
    with ThreadPoolExecutor(tp) as pool:
        first, *_ = pool.map(lambda each: each.logits([1])[0], workers)
    return workers[0], first


def assert_matches(ours, adapted, tokens=TOKENS):
    assert logit_error(ours, nearest_reference(adapted, tokens, ours)) < 0.005
    with adapted.disable_adapter():
        assert logit_error(ours, reference_logits(adapted, tokens)) > 0.05


def write_both(name, parent):
    model = build(name)
    # peft keeps off the out_proj of Nemotron's Mamba layers, which a fused kernel may bypass.
    options = {"exclude_modules": ["out_proj"]} if name == "nemotron_h" else {}
    return save(name, model, parent / "model"), write_adapter(model, parent / "lora", **options)


@pytest.fixture(scope="module")
def llama():
    return random_model("llama")  # the model of `tiny_folder`


@pytest.fixture(scope="module")
def worker(tiny_folder):
    return Worker(tiny_folder, kernels="cpu")


@pytest.fixture
def adapter(llama, tmp_path):
    write_adapter(llama, tmp_path / "lora")
    return tmp_path / "lora"


def edit_tensors(adapter, edit):
    tensors = edit({name: x.clone() for name, x in load_file(adapter / WEIGHTS).items()})
    save_file(tensors, adapter / WEIGHTS)


USUAL = ("phi3", "deepseek_v3", "qwen3_next", "gemma4", "granitemoehybrid", "kimi_linear")


def mixtures(*usual):
    keys = {"num_experts", "num_local_experts", "n_routed_experts"}
    return [each for each in families(usual) if keys & FAMILIES[each.values[0]][1].keys()]


def families(usual):
    names = [name for name in FAMILIES if name != "deepseek_v4"]  # which refuses adapters
    return [pytest.param(n, marks=[] if n in usual else pytest.mark.exhaustive) for n in names]


@pytest.mark.parametrize("name", families(USUAL))
def test_every_projection_of_a_family(tmp_path, name):
    folder, adapted = write_both(name, tmp_path)
    worker = Worker(folder, kernels="cpu").load(2, tmp_path / "lora")
    with_adapter, without = worker.logits([2, -1])
    assert_matches(with_adapter, adapted)
    assert torch.equal(without, worker.logits(None)[0])


@pytest.mark.parametrize("name", families(("phi3", "deepseek_v3", "qwen3_next")))
def test_on_two_ranks(tmp_path, name):
    folder, adapted = write_both(name, tmp_path)
    assert_matches(on_ranks(folder, tmp_path / "lora", 2)[1], adapted)


@pytest.mark.parametrize("name", mixtures("qwen3_moe", "gpt_oss"))
def test_routers_and_stacked_experts(tmp_path, name):
    model = build(name)
    folder = save(name, model, tmp_path / "model")
    adapted = write_adapter(model, tmp_path, **for_experts(model))
    assert AdapterFiles.read(tmp_path).has_experts
    worker = Worker(folder, sizes=WITH_EXPERTS, kernels="cpu").load(1, tmp_path).load(2, tmp_path)
    first, without, second = worker.logits([1, -1, 2])
    assert_matches(first, adapted)
    assert torch.equal(first, second)
    assert torch.equal(first, worker.logits([2])[0])
    assert torch.equal(without, worker.logits(None)[0])


def for_experts(model):
    stacks = [n for n, x in model.named_parameters() if ".experts." in n and x.ndim == 3]
    ends = (".gate.weight", ".router.weight")
    routers = [name for name, _ in model.named_parameters() if name.endswith(ends)]
    patterns = {"rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"weight": 3}}
    return {"target_modules": ["o_proj", "proj"], "target_parameters": stacks + routers} | patterns


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    parent, model = tmp_path_factory.mktemp("mixture"), build("mixtral")
    adapted = write_adapter(model, parent / "lora", **for_experts(model))
    return save("mixtral", model, parent / "model"), parent / "lora", adapted


def test_experts_on_two_ranks_and_with_a_module_for_each_projection(mixture, tmp_path):
    """As transformers 4 had them. Its Mixtral calls the gate w1, and the up projection w3."""
    folder, stacked, adapted = mixture
    assert_matches(on_ranks(folder, stacked, 2, WITH_EXPERTS)[1], adapted)

    def unstack(tensors):
        apart = {name: x for name, x in tensors.items() if ".experts." not in name}
        for name, a in tensors.items():
            if ".experts." in name and "lora_A" in name:
                b, block = tensors[name.replace("_A", "_B")], name.partition(".mlp.")[0]
                names = ("w1", "w3") if "base_layer" in name else ("w2",)
                for e, (part, rows) in product(
                    range(5), zip(names, b.chunk(len(names)), strict=True)
                ):
                    module = f"{block}.block_sparse_moe.experts.{e}.{part}"
                    apart[f"{module}.lora_A.weight"] = a.chunk(5)[e].clone()
                    apart[f"{module}.lora_B.weight"] = rows[:, e::5].contiguous()
        return apart

    edit_tensors(apart := shutil.copytree(stacked, tmp_path / "apart"), unstack)
    config = {"rank_pattern": {"w2": 3}, "alpha_pattern": {"gate": 3}, "target_parameters": None}
    edit_json(apart / "adapter_config.json", peft_version=None, **config)
    assert_matches(on_ranks(folder, apart, 2, WITH_EXPERTS)[1], adapted)


@needs_triton
@pytest.mark.parametrize(
    "name", ["deepseek_v3", pytest.param("gpt_oss", marks=pytest.mark.exhaustive)]
)
def test_experts_and_latent_attention_on_triton(tmp_path, name):
    model = build(name)
    folder, targets = save(name, model, tmp_path / "model"), {"target_modules": projections(model)}
    adapted = write_adapter(model, tmp_path, **for_experts(model) | targets)
    worker = Worker(folder, sizes=WITH_EXPERTS, kernels="triton").load(1, tmp_path)
    assert_matches(worker.logits([1], TOKENS[:3])[0], adapted, TOKENS[:3])


def test_a_rank_and_its_expert_actors_share_out_an_adapter(mixture):
    spec = EngineSpec.resolve(EngineConfig(model=str(mixture[0]), kernels="reference"))

    def share(*place):
        collectives = Collectives(ParallelRank(*place))
        builder = LayerBuilder(spec.kernels, spec.source, collectives, lora=WITH_EXPERTS)
        build_model(spec.architecture, builder)
        builder.adapters.write(2, weights := builder.adapters.read(AdapterFiles.read(mixture[1])))
        return weights.nbytes

    shares = [share(1, 2, index) for index in range(3)]
    assert min(shares) > 0
    assert sum(shares) == share()


def test_what_is_refused_for_experts(mixture, tmp_path):
    folder, adapter = mixture[0], shutil.copytree(mixture[1], tmp_path / "lora")
    spec = EngineSpec.resolve(EngineConfig(model=str(folder)))
    ranks = Collectives(ParallelRank(tp=2))
    with pytest.raises(ShoalError, match="redundant_experts can't be used"):
        build_model(
            spec.architecture, LayerBuilder(spec.kernels, spec.source, ranks, 1, 1, WITH_EXPERTS)
        )
    for changes, message in [
        ({"target_parameters": ["down_proj"]}, "target_parameters: doesn't match"),
        ({"peft_version": "0.19.0"}, "stacked experts are supported from 0.19.1 on"),
    ]:
        edit_json(adapter / "adapter_config.json", alpha_pattern={}, **changes)
        with pytest.raises(ShoalError, match=message):
            AdapterFiles.read(adapter)


@pytest.mark.parametrize("kernels", [name for name in KERNELS if name != "cpu"])
def test_the_other_kernel_sets(llama, tiny_folder, tmp_path, kernels):
    adapted, worker = write_adapter(llama, tmp_path), Worker(tiny_folder, kernels=kernels)
    assert_matches(worker.load(1, tmp_path).logits([1], TOKENS[:5])[0], adapted, TOKENS[:5])


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 9, "lora_alpha": 4},
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {
            "rank_pattern": {"k_proj": 2, "^model.layers.1.mlp.*": 9},
            "alpha_pattern": {"0.self_attn.v_proj": 20, "(gate|down)_proj": 3},
            "use_rslora": True,
        },
    ],
    ids=["rslora", "all linear", "one layer", "patterns"],
)
def test_pefts_options(llama, worker, adapter, tmp_path, options):
    adapted = write_adapter(llama, tmp_path, seed=1, **options)
    worker.load(0, adapter).load(0, tmp_path)  # nothing of the first may be left
    assert_matches(worker.logits([0])[0], adapted)


def test_an_adapter_so_strong_that_the_caches_rounding_shows(llama, worker, tmp_path):
    """Its keys are so large that rounding them to fp16 moves peft's own logits by 5%."""
    options = {"r": 1, "lora_alpha": 2, "init_lora_weights": "gaussian"}
    adapted = write_adapter(llama, tmp_path, seed=1, **options)
    with torch.no_grad():
        theirs = adapted(torch.tensor([TOKENS]), past_key_values=HalfCache()).logits[0]
    assert logit_error(worker.load(0, tmp_path).logits([0])[0], theirs) < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_holds_adapters_of_any_range_in_16_bits(worker, tmp_path, dtype):
    model = random_model("llama").to(dtype)
    model.save_pretrained(tmp_path / "model")
    adapted = write_adapter(model.float(), tmp_path)
    edit_tensors(tmp_path, lambda t: {n: x * (1e9 if "_A" in n else 1e-9) for n, x in t.items()})
    narrow = Worker(tmp_path / "model", kernels="cpu").load(0, tmp_path)
    assert_matches(narrow.logits([0])[0], adapted)
    assert 2 * narrow.bank.nbytes == worker.bank.nbytes


@pytest.mark.parametrize(("form", "tp"), [("awq", 1), ("fp8", 1), ("gptq v2, act order", 2)])
def test_over_a_quantised_base(tmp_path, form, tp):
    model = random_model("llama", hidden_size=96, intermediate_size=160, head_dim=16)
    model.save_pretrained(folder := tmp_path / "model")
    model.load_state_dict(quantise_checkpoint(folder, form))
    adapted = write_adapter(model, tmp_path)
    if tp == 1:
        ours = Worker(folder, kernels="cpu").load(0, tmp_path).logits([0])[0]
    else:
        first, ours = on_ranks(folder, tmp_path, tp)
        assert isinstance(first.model.blocks[0].channel_mixer.down, GatheringLinear)
    assert_matches(ours, adapted)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_over_a_gguf_file_whose_fused_projections_differ_in_type(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = write_gguf(model := test_gguf.build(name), tmp_path / "a.gguf", test_gguf.NARROW_MIX)
    adapted, worker = write_adapter(model, tmp_path / "lora"), Worker(path, kernels="cpu")
    assert isinstance(worker.model.blocks[0].channel_mixer.gate_up, ConcatenatedLinear)
    assert_matches(worker.load(0, tmp_path / "lora").logits([0])[0], adapted)


def test_an_encoder(tmp_path):
    model = write_base_model(tmp_path / "model", "bert")
    write_modules(tmp_path / "model", {"pooling_mode_mean_tokens": True})
    adapted = write_adapter(model, tmp_path)
    worker, ids = (
        Worker(tmp_path / "model", kernels="cpu").load(0, tmp_path),
        torch.tensor(TOKENS).int(),
    )
    positions, zeros = torch.arange(len(ids)).int(), torch.zeros_like(ids)
    batch = Batch(ids, positions, zeros, torch.tensor([0, len(ids)]).int(), zeros[None])
    worker.bank.select(zeros)
    ours = worker.model(ForwardContext(ids, {}, batch=batch, token_types=zeros))
    with torch.no_grad():
        theirs, base = (each(input_ids=ids[None])[0][0] for each in (adapted, model))
    assert logit_error(ours, theirs) < 0.005 < 0.05 < logit_error(ours, base)


def test_eight_in_a_batch_give_the_bits_that_each_gives_alone(llama, tiny_folder, worker, tmp_path):
    crowded = Worker(tiny_folder, sizes=LoraSizes(8, 16), kernels="cpu", threads=3)
    alone = []
    for slot in range(8):
        write_adapter(llama, tmp_path / str(slot), seed=slot, r=slot + 1)
        crowded.load(slot, tmp_path / str(slot))
        alone.append(worker.load(1, tmp_path / str(slot)).logits([1], TOKENS[:7])[0])
    alone.append(worker.logits(None, TOKENS[:7])[0])
    slots = [3, 7, -1, 0, 5, 3, 1, 6, 2, 4]
    assert torch.equal(crowded.logits(slots, TOKENS[:7]), torch.stack(alone)[slots])


@pytest.mark.parametrize("root", ["model.language_model", "language_model.model"])
def test_a_wrapped_models_adapter_has_either_root(tmp_path, root):
    model = build("gemma3")
    wrap(folder := save("gemma3", model, tmp_path / "model"), "gemma3", "language_model.model")
    adapted = write_adapter(model, tmp_path)
    tower = "base_model.model.model.vision_tower.layers.0.self_attn.q_proj.lora_{}.weight".format
    untrained = {tower("A"): torch.ones(5, 8), tower("B"): torch.zeros(8, 5)}

    def rename(tensors):
        return {n.replace("model.layers", f"{root}.layers"): x for n, x in tensors.items()}

    edit_tensors(tmp_path, lambda tensors: rename(tensors) | untrained)
    worker = Worker(folder, kernels="cpu").load(0, tmp_path)
    assert_matches(worker.logits([0])[0], adapted)
    edit_tensors(tmp_path, lambda tensors: tensors | {tower("B"): torch.ones(8, 5)})
    with pytest.raises(ShoalError, match=r"vision_tower.*tower is not supported"):
        worker.load(0, tmp_path)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_start_checks_the_kernel_at_each_shape_only_with_a_bank(tmp_path, tp):
    options = {"model": str(save("kimi_k2", build("kimi_k2"), tmp_path)), "tp": tp}
    assert "lora" not in checks_for(EngineSpec.resolve(EngineConfig(**options)))
    spec = EngineSpec.resolve(EngineConfig(max_loras=2, **options))
    checks = checks_for(spec)["lora"]
    assert {check.options["is_by_head"] for check in checks} == {False, True}
    assert {check.run(spec.kernels, torch.bfloat16).verdict for check in checks} == {"ok"}


def test_banks_on_the_meta_device_leave_out_mtp_layers_and_experts(tmp_path):
    with_mtp("deepseek_v3", tmp_path)
    spec = EngineSpec.resolve(EngineConfig(model=str(tmp_path)))

    def size(architecture, *place):
        kernels = ReferenceKernels(replace(CPU, device_type="meta"))
        builder = LayerBuilder(kernels, spec.source, Collectives(ParallelRank(*place)), lora=SIZES)
        build_model(architecture, builder)
        return builder.adapters.nbytes

    assert size(spec.architecture.with_mtp()) == size(spec.architecture) > 0
    assert size(spec.architecture, 1, 2, 1) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora: DoRA is not supported"),
        ({"alora_invocation_tokens": [3]}, "aLoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias: 'all' is not supported"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"peft_type": "IA3"}, "peft_type: 'IA3' is not supported"),
        *(({"init_lora_weights": n}, n) for n in ("pissa_niter_4", "olora", "loftq", "corda")),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
        ({"r": 4}, "gives them rank 4"),
        ({"r": 0}, "r: Input should be greater than 0"),
        ({"lora_alpha": float("nan")}, "lora_alpha: Input should be a finite number"),
        ({"lora_alpha": 1e60}, "overflow"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern: a key is not a regular expression"),
    ],
)
def test_configs_that_are_refused(worker, adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ShoalError, match=message):
        worker.load(0, adapter)


def pair(module, outputs=60, inputs=60, value=1.0):
    halves = {"A": torch.ones(5, inputs), "B": torch.full([outputs, 5], value)}
    return {f"{module}.lora_{half}.weight": x for half, x in halves.items()}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair("base_model.model.lm_head"), "adapting the LM head"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(5, 9)}, "embeddings"),
        (pair(Q.replace("self_attn.q_proj", "mlp.experts.3.up_proj")), "only if an adapter in"),
        (pair(Q.replace("0", "2")), "layers.2.self_attn.q_proj: the model has no such"),
        (pair(Q.replace("model.layers", "layers")), "are the same module"),
        (pair(Q, outputs=61), "of 61 x 60, but the model's is 60 x 60"),
        (pair(Q, value=torch.nan), "q_proj has values that are not finite"),
        (pair(Q, value=3e38), "q_proj has values that overflow"),
        (pair(Q, value=1), "has type I64"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(60)}, "lora_magnitude_vector"),
        ({f"{Q}2.lora_A.weight": torch.ones(5, 60)}, "lacks its lora_B"),
    ],
)
def test_tensors_that_are_refused(worker, adapter, tensors, message):
    edit_tensors(adapter, lambda own: own | tensors)
    with pytest.raises(ShoalError, match=message):
        worker.load(0, adapter)


def test_files_that_are_refused(llama, worker, adapter):
    files = AdapterFiles.read(adapter)
    write_adapter(llama, adapter, rank_pattern={"up_proj": 10})
    with pytest.raises(ShoalError, match="has changed since"):
        worker.bank.read(files)
    with pytest.raises(ShoalError, match="has rank 10, but max_lora_rank is 9"):
        worker.load(0, adapter)
    for damage, message in [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated or corrupt"),
        (lambda path: save_file({}, path), "holds no tensors"),
        (lambda path: path.rename(path.with_suffix(".bin")), "is a pickle"),
        (lambda path: path.with_name("adapter_config.json").unlink(), "can't read .*config.json"),
    ]:
        damage(adapter / WEIGHTS)
        with pytest.raises(ShoalError, match=message):
            AdapterFiles.read(adapter)


def test_a_digest_follows_what_an_adapter_computes(adapter):
    config, first = adapter / "adapter_config.json", AdapterFiles.read(adapter).digest
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_dropout": 0.1}))
    assert AdapterFiles.read(adapter).digest == first
    edit_json(config, lora_alpha=9)
    second = AdapterFiles.read(adapter).digest
    edit_tensors(adapter, lambda tensors: tensors | pair(Q))
    assert len({first, second, AdapterFiles.read(adapter).digest}) == 3


def test_reading_the_files_needs_no_torch(adapter):
    edit_tensors(adapter, lambda tensors: {name: x.bfloat16() for name, x in tensors.items()})
    program = (
        "import pathlib, sys; from shoal.models.lora.files import AdapterFiles; "
        "print(AdapterFiles.read(pathlib.Path(sys.argv[1])).rank, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, adapter]) == b"5 False\n"
