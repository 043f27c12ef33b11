"""Routing, dispatch and combine."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from shoal.kernels import Packing, Routing
from shoal.kernels.platforms import CPU
from shoal.kernels.reference import ReferenceKernels

V3 = Routing(8, is_sigmoid=True, groups=8, kept_groups=4, judges=2, scale=2.5)


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (1, Routing(1)),
        (5, Routing(5, normalises=False)),
        (128, Routing(8)),
        (15, Routing(4, groups=3, kept_groups=2, normalises=False, scale=16)),
        (256, V3),
    ],
)
def test_route(kernels, reference, experts, routing):
    logits = torch.randn(5, experts)
    logits[0] = logits[0].round()  # ties
    if routing.is_sigmoid:
        routing, logits = replace(routing, bias=torch.randn(experts) / 4), logits[1:]
    assert_close(kernels.route(logits, routing), reference.route(logits, routing))


@pytest.mark.parametrize("routing", [Routing(3), replace(V3, chosen=3)])
def test_logits_that_are_not_finite_still_choose_real_experts(kernels, routing):
    ids, weights = kernels.route(torch.full((1, 32), torch.nan), routing)
    assert 0 <= ids.min() <= ids.max() < 32
    assert weights.isnan().all()


@pytest.mark.parametrize(("tokens", "chosen", "experts"), [(1, 1, 1), (9, 3, 7), (2, 2, 30)])
@pytest.mark.parametrize("has_shared", [False, True])
def test_dispatch_and_combine(kernels, reference, tokens, chosen, experts, has_shared):
    x, weights = torch.randn(tokens, 37), torch.rand(tokens, chosen)
    ids = torch.rand(tokens, experts).argsort()[:, :chosen].sort().values.int()
    rows, starts, places = sent = kernels.dispatch(x, ids, experts)
    assert_close(tuple(sent), tuple(reference.dispatch(x, ids, experts)), rtol=0, atol=0)
    assert ((starts[ids] <= places) & (places < starts[ids + 1])).all()
    arguments = (torch.randn_like(rows), places, weights, x if has_shared else None)
    assert_close(kernels.combine(*arguments), reference.combine(*arguments))


@pytest.mark.parametrize("sizes", [[0, 0, 1, 0, 2], [9, 0, 0, 0, 0], [1, 7, 1, 1, 1], [4] * 5])
def test_the_reference_grouped_matmul_reads_nothing_back(reference, sizes):
    x, starts = torch.randn(sum(sizes), 6), torch.tensor([0, *sizes]).cumsum(0).int()
    weight = reference.new_weight(4, 6, torch.float32, count=5)
    matrices = weight.data.normal_().view(5, 4, 6)
    expected = torch.cat([rows @ matrices[m].T for m, rows in enumerate(x.split(sizes))])
    assert_close(reference.grouped_linear(x, weight, starts), expected)

    hollow = ReferenceKernels(replace(CPU, device_type="meta"))  # where any read raises
    weight = hollow.new_weight(4, 6, Packing("int4", 16, is_reordered=True), count=5)
    assert hollow.grouped_linear(x.to("meta"), weight, starts.to("meta")).shape == expected.shape


def test_choices_of_no_expert_here(kernels, reference):
    x, ids = torch.randn(5, 37), torch.tensor([[0, 3], [3, 3], [1, 2], [3, 0], [3, 3]]).int()
    ours, theirs = (each.dispatch(x, ids, 3) for each in (kernels, reference))
    assert_close(ours[1:], theirs[1:])
    assert_close(ours.rows[:4], theirs.rows[:4])


@pytest.mark.parametrize("has_shared", [False, True])
def test_choices_of_no_expert_here_add_nothing(kernels, has_shared):
    x, ids = torch.randn(4, 37), torch.tensor([[0, 3], [3, 3], [1, 2], [3, 0]]).int()
    sent, weights = kernels.dispatch(x, ids, 3), torch.rand(4, 2)
    sent.rows[4:] = torch.nan
    expected = x * ((weights * (ids < 3)).sum(dim=1, keepdim=True) + has_shared)
    assert_close(kernels.combine_held(sent, weights, x if has_shared else None), expected)


def test_look_up(kernels):
    ids, table = torch.tensor([[0, 2], [1, 2], [0, 1]]).int(), torch.arange(6).view(3, 2).int()
    assert kernels.look_up(ids, table).tolist() == [[0, 4], [3, 5], [0, 2]]


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, is_sigmoid=True)])
def test_tally_leaves_out_padding(kernels, reference, routing):
    logits, totals = torch.randn(6, 21), torch.ones(2, 2, 21)
    ids, _ = reference.route(logits, routing)
    for each, own in zip((kernels, reference), totals, strict=True):
        each.tally(logits, ids, routing, torch.tensor([4]).int(), own)
    assert_close(*totals)
    assert (totals[0] - 1).sum(dim=1).tolist() == pytest.approx([12, 4], abs=1e-4)
