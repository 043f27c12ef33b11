from types import SimpleNamespace
from unittest import mock

import torch

from shoal.config import EngineConfig
from shoal.distributed import ParallelRank
from shoal.engine.expert_balancer import ExpertBalancer
from shoal.kernels.platforms import choose_platform


def test_a_step_never_waits_for_the_tallies_that_it_sends_for(imitation):
    experts = SimpleNamespace(count=2, routing=SimpleNamespace(chosen=1))
    model = SimpleNamespace(
        config=SimpleNamespace(experts=experts),
        kernels=SimpleNamespace(platform=choose_platform("imitation")),
        tallies={0: torch.zeros(2, 2)},
        spread={},
    )
    spec = SimpleNamespace(
        config=EngineConfig(model="any"),
        parallel=ParallelRank(),
        meta_model=SimpleNamespace(model=model),
    )
    balancer = ExpertBalancer(spec, model, mock.Mock())
    events = []
    for tokens in (1 << 20, 1, 1):
        model.tallies[0][0] += torch.tensor([tokens, 1])
        imitation.log.clear()
        balancer.before_step(tokens)
        events.append([name for name, _ in imitation.log])
    assert events == [[], ["record"], ["wait"]]
    assert balancer.load(is_busy=True).layers[0].tokens == [(1 << 20) + 2, 3]
