"""Latent attention's expanded form, which only the Triton kernels have."""

import importlib
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from shoal import LLM, SamplingParams
from shoal.kernels import KV_DTYPES, AttentionPattern, Batch, LatentKeys, LatentLayer
from shoal.kernels.fallbacks import fall_back, next_choices
from tests.kernels.conftest import HOPPER, interpreted
from tests.models.zoo import build, save
from tests.tiny import logit_error, random_tokens, reference_logits

pytest.importorskip("triton")
planning = importlib.import_module("shoal.kernels.triton.expansion_plan")
expanded = importlib.import_module("shoal.kernels.triton.expanded_attention")

PAGE, LONGEST, LATENT = 7, 420, 72


@pytest.fixture
def plans(monkeypatch):
    """The lengths in each plan that is made. Far fewer tokens than usual are then expanded."""
    found, plan = [], planning.plan_expansion
    least = {"_SHORTEST": 8, "_STEP_TOKENS": 8, "_TOKENS_ON_CONTEXT": 12, "_QUERIES_ON_CONTEXT": 1}
    for name, value in least.items():
        monkeypatch.setattr(planning, name, value)

    def noted(batch, rounds):
        made = plan(batch, rounds)
        found.append(made.lengths.tolist())
        assert batch.prefill_context in (None, sum(found[-1]))
        return made

    monkeypatch.setattr("shoal.kernels.triton.kernels.plan_expansion", noted)
    return found


def batch_of(spans):
    count = len(spans) * LONGEST // PAGE
    table = torch.randperm(count, generator=torch.Generator().manual_seed(1)).view(len(spans), -1)
    owners, positions = torch.tensor([(s, p) for s, span in enumerate(spans) for p in span]).T
    slots = table[owners, positions % LONGEST // PAGE] * PAGE + positions % PAGE
    starts = torch.tensor(list(accumulate(map(len, spans), initial=0)))
    return Batch(*(each.int() for each in (owners, positions, slots, starts, table)))


def attend(kernels, spans, heads=2, plain=16, rotary=8, value=24, is_interleaved=True, padding=0):
    """One step on cached contexts, in pages that are otherwise NaN, with rounds of 128 rows."""
    torch.manual_seed(0)
    batch, ups = batch_of(spans), []
    for outputs, inputs in ((LATENT, plain), (value, LATENT)):
        ups.append(kernels.new_weight(outputs, inputs, kernels.dtype, heads))
        ups[-1].data.copy_((torch.randn(heads * outputs, inputs) / LATENT**0.5).half())
    keys, rope = (
        LatentKeys(torch.rand(LATENT) + 1, 0.1, is_interleaved),
        torch.rand(LONGEST, rotary),
    )
    layer = LatentLayer(*ups, keys, rope, AttentionPattern.of([0] * heads, plain**-0.5, "cpu"))
    pages = kernels.new_latent_pages(batch.page_table.numel(), PAGE, LATENT, rotary)
    (pages.keys if pages.key_scales is None else pages.key_scales).fill_(torch.nan)
    for page_ids, span in zip(batch.page_table, spans, strict=True):
        cached = torch.arange(span.start)
        slots = page_ids[cached // PAGE] * PAGE + cached % PAGE
        pages.write(slots, torch.randn(span.start, 1, LATENT + rotary))
    shapes, tokens = [(heads, plain + rotary), (LATENT + rotary,)], len(batch.positions)
    inputs = [torch.randn(tokens, *shape).half().to(kernels.dtype) for shape in shapes]
    starts = torch.cat([batch.query_starts, batch.query_starts[-1:].repeat(padding)])
    table = torch.cat([batch.page_table, batch.page_table[-1:].repeat(padding, 1)])
    padded = Batch(batch.token_ids, batch.positions, batch.slots, starts, table)
    kernels.expansion_bytes = min(kernels.expansion_bytes, 1)
    return kernels.run(lambda: kernels.latent_attention(*inputs, layer, pages, padded)).float()


def assert_matches(kernels, reference, spans, padding=0, **sizes):
    ours = attend(kernels, spans, padding=padding, **sizes)
    theirs = attend(reference, spans, **sizes)
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 2e-3
    assert not kernels._counters.any()


@pytest.mark.parametrize(
    ("chip", "sizes"),
    [
        (HOPPER, {"plain": 64, "value": 136}),  # a key in two parts, through descriptors
        ({}, {"plain": 131, "rotary": 6, "value": 5, "heads": 1, "is_interleaved": False}),
    ],
)
def test_expanded_and_absorbed_sequences_share_a_step(reference, plans, chip, sizes):
    kernels = interpreted(torch.float16, False, **chip | {"multiprocessors": 2})
    spans = [range(40, 41), range(9), range(30, 40), range(250, 270), range(3)]
    assert_matches(kernels, reference, spans, padding=2, **sizes)
    assert plans == [[0, 9, 0, 270, 0, 0, 0]]


def test_a_round_may_end_between_tiles_and_bands_may_be_uneven(reference, plans, monkeypatch):
    monkeypatch.setattr(expanded, "_BAND", type(expanded._BAND)(2))
    monkeypatch.setattr(expanded, "_tile", lambda *_: expanded._Tile(16, 64, 4, 2))
    assert_matches(interpreted(torch.float16, False), reference, [range(105, 140)], heads=3)
    assert plans == [[140]]


def test_an_8_bit_cache_is_expanded(reference, plans, monkeypatch):
    kernels = interpreted(torch.float16, False)
    for each in (kernels, reference):
        monkeypatch.setattr(each, "kv_dtype", KV_DTYPES["fp8"])
    assert_matches(kernels, reference, [range(50, 62)], heads=1)
    assert plans == [[62]]


def test_the_plan_leaves_absorbed_what_is_short_or_has_no_room():
    spans = [range(63), range(64), range(65, 129), range(5000, 5100), *[range(0)] * 255]
    spans += [range(300, 430), range(400, 500), range(64)]
    rounds = planning.Rounds(number=2, rows=512, tile_tokens=128, tokens_on_context=96)
    plan = planning.plan_expansion(batch := batch_of(spans), rounds)
    assert plan.lengths.tolist() == [0, 64, 0, 0, *[0] * 255, 430, 0, 0]
    assert plan.row_starts.tolist() == [0, 0, *[128] * 258, 640, 640, 640]
    assert plan.tile_starts.tolist() == [0, 0, *[1] * 258, 3, 3, 3]
    assert torch.equal(plan.is_absorbed.bool(), plan.lengths[batch.token_ids] == 0)


def test_the_workspace_and_the_rounds_are_bounded_whatever_the_context():
    step = batch_of([range(300)])
    short, long = (planning.Rounds.of(step, page, 16, 5000, 128) for page in (7, 1 << 14))
    assert (short.number, short.rows, long.number, long.rows) == (1, 1024, 3, 4992)
    for context, number in ((4900, 1), (4993, 2)):
        eager = planning.Rounds.of(replace(step, prefill_context=context), 1 << 14, 16, 5000, 128)
        assert eager == long._replace(number=number)


def test_exact_kernels_and_the_first_fallback_stay_absorbed(reference, plans):
    moved = interpreted(torch.float16, False)
    fall_back(moved, {"latent_prefill": next_choices(moved, "latent_prefill")[0]})
    for kernels in (interpreted(torch.float16, True), moved):
        assert_matches(kernels, reference, [range(8)], heads=1)
    assert plans == []


@pytest.mark.parametrize("also", [{}, {"latent_prefill": "absorbed"}])
def test_attention_that_has_fallen_back_never_runs(reference, plans, monkeypatch, also):
    fall_back(kernels := interpreted(torch.float16, False), {"attention": "reference"} | also)
    monkeypatch.delattr("shoal.kernels.triton.attention.attention")
    assert_matches(kernels, reference, [range(8)], heads=1)
    assert plans == []


def test_a_model_expands_its_prompt_unless_a_hook_wants_the_latent_space(tmp_path, plans):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = build("deepseek_v3", num_hidden_layers=2, first_k_dense_replace=2, **heads)
    folder, prompt = save("deepseek_v3", model, tmp_path), random_tokens(18)
    options = {"device": "cpu", "dtype": "float16", "max_num_batched_tokens": 9}
    with LLM(folder, kernels="triton", **options) as llm:
        assert logit_error(llm.logits(prompt), reference_logits(folder, prompt)) < 0.005
        assert plans == [[9], [18]]  # one for both layers
        shapes = []
        llm.hooks.register("*.q_after_rope", lambda _, x: shapes.append(x.shape))
        llm.generate(prompt[::-2], SamplingParams(max_tokens=1))
    assert (shapes, len(plans)) == ([(9, 2, 32)] * 2, 2)
