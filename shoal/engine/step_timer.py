"""How fast the engine steps: to tell a slow step from a hung one, and to price a prompt."""

import time
from operator import add, mul

from shoal.engine.engine_spec import EngineSpec
from shoal.engine.step_plan import StepPlan
from shoal.host import usable_cores
from shoal.models.attention_work import attention_work

# In floating-point operations a second. Working hardware is several times faster than these.
_SLOWEST_CORE, _SLOWEST_ACCELERATOR = 2e10, 5e12
_LEAST_TIMED_TOKENS = 32  # a smaller step's time is mostly that of reading the weights
_NEWEST_SHARE = 0.25
_SMOOTH_SECONDS = 0.15  # that a stream may wait for a step
_MOST_SLOWNESS = 4  # smaller steps would mostly read weights, and go untimed


class StepTimer:
    """Estimates and measures steps' times. The engine's thread writes it, and any may read it."""

    def __init__(self, spec: EngineSpec) -> None:
        config, model = spec.config, spec.model
        rate = _SLOWEST_CORE * (config.threads or usable_cores())
        if spec.platform.is_accelerator:
            rate = _SLOWEST_ACCELERATOR
        parameters = sum(w.count * w.outputs * w.inputs for w in spec.meta_model.weights)
        if experts := model.experts:  # a token meets only those that it is routed to
            idle = len(experts.layers) * (experts.count - experts.routing.chosen)
            parameters -= (
                idle
                * len(experts.projections)
                * experts.width
                * (experts.latent_width or model.hidden_size)
            )
        attention = attention_work(model, config.tp)
        # With `dp_attention`, one rank may have all of a step's attention.
        self._per_pair = attention.per_pair * spec.parallel.dp / rate
        self._per_token = 2 * parameters / rate / config.tp
        self._attention_per_token = attention.per_token * spec.parallel.dp / rate
        # A CPU's matmuls are in int16, and twice as fast as its attention.
        speed = 1 if spec.platform.is_accelerator else 2
        self.even_context = (self._per_token / speed + self._attention_per_token) / self._per_pair

        self.steps = 0
        self.token_seconds = self._per_token  # to prefill one
        self.step_seconds, self.step_tokens = 0.0, 0  # of the last
        self._full_step = spec.step_tokens
        self._is_paced = not (spec.platform.is_accelerator or config.max_num_batched_tokens)
        self._full_step_seconds = self._fullness = 0.0  # at a short context; the last step's share
        self._slowest = (0.0,) * 2 * config.pp  # of the steps that may be under way
        self._began, self._is_measured = 0.0, False

    @property
    def allowance(self) -> float:
        """The seconds that the steps under way could honestly take."""
        return sum(self._slowest)

    @property
    def slowness(self) -> float:
        """How many times too long a full step would keep streams waiting, if it would."""
        ratio = self._full_step_seconds / _SMOOTH_SECONDS if self._is_paced else 1
        return min(max(ratio, 1), _MOST_SLOWNESS)

    def begin(self, plan: StepPlan) -> None:
        self._began, self.step_tokens = time.monotonic(), len(plan.token_ids)
        pairs = sum(map(mul, plan.counts, map(add, plan.starts, plan.counts)))
        self._fullness = (self.step_tokens + pairs / self.even_context) / self._full_step
        per_token = self._per_token + self._attention_per_token
        self._slowest = (*self._slowest[1:], self.step_tokens * per_token + pairs * self._per_pair)

    def add_encoding(self, tokens: float) -> None:
        """The step that has begun also encodes images, which cost as much as so many tokens."""
        self.step_tokens += round(tokens)
        self._fullness += tokens / self._full_step
        self._slowest = (*self._slowest[:-1], self._slowest[-1] + tokens * self._per_token)

    def end(self) -> None:
        self.steps += 1
        self.step_seconds = time.monotonic() - self._began
        if self.step_tokens >= _LEAST_TIMED_TOKENS:
            share, self._is_measured = _NEWEST_SHARE if self._is_measured else 1, True
            self.token_seconds += share * (
                self.step_seconds / self.step_tokens - self.token_seconds
            )
            self._full_step_seconds += share * (
                self.step_seconds / self._fullness - self._full_step_seconds
            )
