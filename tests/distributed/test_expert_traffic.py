"""What an expert layer of DeepSeek-V3 sends on an accelerator.

Its tensors are on the meta device, where to read one back raises.
"""

import json
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch

from shoal.config import EngineConfig
from shoal.distributed import ParallelRank, torch_collectives
from shoal.engine.parallel_plan import ParallelPlan
from shoal.kernels.platforms import CPU
from shoal.kernels.reference import ReferenceKernels
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.experts import ParallelExperts
from shoal.models.layers.feed_forward import MixtureOfExperts
from tests.published import DEEPSEEK_V3

TOKENS, LAYER, ROW = 256, 3, 7168 * 2
STEP, CHOICES = TOKENS * ROW, TOKENS * 8 * 4  # bytes of activations, and of ids or of weights


@pytest.fixture
def traffic(tmp_path, monkeypatch):
    """Gives a worker's collectives in order, with the bytes that it sends and receives in each."""
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    plan, log = ParallelPlan.from_config(EngineConfig(model=str(tmp_path))), []
    # None of these takes `async_op`: each must end before the next begins.
    library = mock.Mock(
        all_reduce=lambda x, group: log.append(("all-reduce", x.nbytes)),
        broadcast=lambda x, group, group_src: log.append(("broadcast", x.nbytes)),
        all_to_all_single=lambda out, x, expected, sent, group=None: log.append(
            ("all-to-all", x.nbytes, out.nbytes)
        ),
    )
    monkeypatch.setattr(torch_collectives, "dist", library)

    def run(parallel, is_exact, spare=0, tokens=TOKENS):
        hollow = replace(CPU, device_type="meta", ray_resource="GPU")
        kernels = ReferenceKernels(hollow, torch.bfloat16)
        kernels.is_exact = is_exact
        collectives = torch_collectives.DistributedCollectives(parallel, kernels, timedelta())
        collectives._add_in_order = lambda x: library.all_reduce(x, None)
        build = LayerBuilder(kernels, plan.source, collectives, spare)
        if parallel.is_rank:
            layer = MixtureOfExperts(plan.architecture.config, build, LAYER)
            layer(kernels.empty(kernels.dtype, tokens, ROW // 2))
        else:
            ParallelExperts(plan.architecture.config, build, LAYER).serve(tokens)
        return log

    return run


@pytest.mark.parametrize("is_exact", [False, True])
def test_ranks_need_one_all_reduce_with_the_shared_expert_in_it(traffic, is_exact):
    assert traffic(ParallelRank(8, 0, 1), is_exact) == [("all-reduce", STEP)]


@pytest.mark.parametrize("is_exact", [False, True])
def test_an_expert_actor_gets_each_token_once_and_returns_one_row(traffic, is_exact):
    assert traffic(ParallelRank(8, 8, 9), is_exact) == [
        ("all-to-all", 0, STEP + 2 * CHOICES),
        ("all-to-all", STEP, 0),
    ]


def test_a_rank_runs_its_shared_expert_while_the_actors_work(traffic):
    assert traffic(ParallelRank(8, 8, 1), is_exact=False) == [
        ("all-to-all", STEP + 2 * CHOICES, 0),
        ("all-reduce", STEP),
        ("all-to-all", 0, STEP),
        ("all-to-all", STEP, STEP),
    ]


def test_a_small_step_needs_no_gather(traffic):
    log = traffic(ParallelRank(8, 8, 1), is_exact=False, tokens=1)
    assert log[2:] == [("all-to-all", 0, 8 * ROW)]


@pytest.mark.parametrize(("is_exact", "rows"), [(False, 1), (True, 8)])
def test_only_exact_kernels_return_each_choice_of_experts_that_move(traffic, is_exact, rows):
    assert traffic(ParallelRank(8, 8, 9), is_exact, spare=8)[-1] == ("all-to-all", rows * STEP, 0)
