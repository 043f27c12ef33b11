"""What the stage on collectives checks, from rank 0 of a small mixture of experts."""

import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from gpu.shapes import Setup
from gpu.timer import seconds_in_a_graph
from shoal.distributed import symmetric_memory
from shoal.distributed.torch_collectives import DistributedCollectives
from shoal.engine.checks.collective_checks import check_collectives, check_symmetric_memory
from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.engine import Engine
from shoal.engine.executor.multiproc import MultiProcExecutor
from shoal.engine.messages import Request, Sampling
from shoal.engine.worker.worker import Worker
from shoal.errors import GroupError
from shoal.models.layers.expert_map import ExpertMap

OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "kv_cache_tokens": 64, "threads": 1}
# With these, no choice of an expert or of a token is so close that rounding could turn it.
PROMPTS, NEW_TOKENS, TOLERANCE = {"first": [20, 1, 4], "second": [16]}, 3, 0.02
_VOCABULARY, _EXPECTED = 2000, "expected.pt"

Answers = dict[str, list[tuple[int, float]]]  # by prompt: each token, and its logprob


@dataclass(frozen=True)
class Case:
    tp: int
    ep: int
    is_exact: bool = False
    is_symmetric: bool = True  # whether symmetric memory is allowed
    redundant_experts: int = 0

    @property
    def workers(self) -> int:
        return self.tp + self.ep

    @property
    def name(self) -> str:
        traits = ["exact"] * self.is_exact + ["redundant"] * bool(self.redundant_experts)
        traits += ["no symmetric memory"] * (not self.is_symmetric)
        return ", ".join([f"tp {self.tp}", f"ep {self.ep}", *traits])


def write_checkpoint(setup: Setup, folder: str) -> None:
    """A small GLM-4.5, for its shared expert, with transformers' logprobs of its greedy answers."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = setup.shape.model | setup.shape.shrunk | {"model_type": "glm4_moe"}
    sizes |= {"vocab_size": min(sizes["vocab_size"], _VOCABULARY), "first_k_dense_replace": 0}
    sizes["rope_parameters"] = {"rope_theta": 1e4, "partial_rotary_factor": 1.0}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2}
    experts["moe_intermediate_size"] = min(sizes["intermediate_size"], 256)
    spread = sizes["hidden_size"] ** -0.5  # so that a wrong layer shows in the logits
    config = AutoConfig.for_model(**sizes, **experts, initializer_range=spread)
    model = AutoModelForCausalLM.from_config(config).half().eval()
    model.save_pretrained(folder)
    model, expected = model.float(), dict[str, list[tuple[int, float]]]()
    for name, prompt in PROMPTS.items():
        answer = expected[name] = []
        for _ in range(NEW_TOKENS):
            tokens = torch.tensor([prompt + [token for token, _ in answer]])
            with torch.no_grad():
                logprob, token = model(tokens).logits[0, -1].log_softmax(dim=0).max(dim=0)
            answer.append((int(token), float(logprob)))
    torch.save(expected, Path(folder, _EXPECTED))


def findings_of(
    case: Case, setup: Setup, folder: str, executor: MultiProcExecutor
) -> Iterator[Finding]:
    """It stops if the workers end."""
    checks = _Checks(case, setup, folder, executor)
    rows = {"collectives": checks.start, "graphs": checks.graphs, "eager": checks.eager}
    if case.is_exact:
        rows["same bits"] = checks.same_bits
    if case.tp > 1 and case.is_symmetric:
        rows["symmetric memory"] = checks.symmetric_memory
    if case == Case(2, 0):
        rows["a token's all-reduce"] = checks.all_reduce_time
    if case == Case(2, 0) and setup.platform.has_symmetric_memory:
        yield Finding.of("NVLinks between GPUs", lambda: ("", str(symmetric_memory.nvlinks())))
    for name, check in rows.items():
        yield Finding.of(name, partial(checks.guarded, check))
        if not checks.can_go_on:
            return


class _Checks:
    """One case's rows, which share an engine."""

    def __init__(self, case: Case, setup: Setup, folder: str, executor: MultiProcExecutor) -> None:
        self._case, self._executor, self.can_go_on = case, executor, True
        shape = {"tp": case.tp, "ep": case.ep, "redundant_experts": case.redundant_experts}
        self._config = setup.config(folder, **OPTIONS, **shape, exact=case.is_exact)
        self._expected: Answers = torch.load(Path(folder, _EXPECTED))

    def guarded(self, check: Callable[[], tuple[Verdict, str]]) -> tuple[Verdict, str]:
        try:
            with self._executor.guard():
                return check()
        except GroupError:
            traceback.print_exc()
            self.can_go_on = False
            raise

    def start(self) -> tuple[Verdict, str]:
        # It is off for all if it is off for one.
        os.environ[symmetric_memory.SWITCH] = str(int(self._case.is_symmetric))
        self._engine = Engine(self._executor.resolve(self._config), executor=self._executor)
        self._executor.collective_rpc(_check_small_and_large_messages)
        return "ok", f"small and large messages, over {self._engine.workers[0].collectives}"

    def graphs(self) -> tuple[Verdict, str]:
        kernels = self._engine.spec.kernels
        if not kernels.captures_graphs:
            return "skipped", "the device has none"
        with mock.patch.object(kernels, "run", wraps=kernels.run) as eager_step:
            answers = self._answers(*PROMPTS)
        if eager_step.called:
            return "FAILED", f"{eager_step.call_count} steps ran outside a graph"
        return self._against_transformers(answers)

    def eager(self) -> tuple[Verdict, str]:
        return self._against_transformers(self._answers(*PROMPTS, is_eager=True))

    def same_bits(self) -> tuple[Verdict, str]:
        together, (first, second) = self._answers(*PROMPTS), PROMPTS
        others = {"alone and eager": self._answers(first, is_eager=True) | self._answers(second)}
        if self._case.redundant_experts:
            moved = ExpertMap(((3, 0, 2), (1, 2, 0)))
            self._executor.collective_rpc(Worker.move_experts, 0, moved)
            others["with experts moved"] = self._answers(*PROMPTS)
        differing = [name for name, answers in others.items() if answers != together]
        if differing:
            return "FAILED", f"they differ {' and '.join(differing)}"
        return "ok", f"together, {', '.join(others)}"

    def symmetric_memory(self) -> tuple[Verdict, str]:
        platform = self._engine.spec.platform
        if not platform.has_symmetric_memory:
            return "skipped", "it needs NVIDIA's GPUs"
        if "symmetric memory" not in self._engine.workers[0].collectives:
            is_allowed = platform.module.device_count() == 1 or symmetric_memory.nvlinks()[0][1]
            return ("FAILED", "it didn't open") if is_allowed else ("skipped", "it needs NVLink")
        is_right = all(self._executor.collective_rpc(_check_symmetric_memory))
        detail = "the model used it; sums of bf16, fp16 and fp32 against adding in order of rank"
        return verdict(is_right), detail

    def all_reduce_time(self) -> tuple[Verdict, str]:
        ours, theirs = self._executor.collective_rpc(_time_all_reduce)[0]
        library = self._engine.spec.platform.collectives
        return "", f"{ours * 1e6:.0f} µs, {theirs / ours:.2f} times as fast as {library} alone"

    def _answers(self, *names: str, is_eager: bool = False) -> Answers:
        """A mixed step, and then decodes."""
        self._executor.collective_rpc(_set_eager, is_eager)
        for name in names:
            greedy = Sampling(temperature=0)
            self._engine.add(Request(name, PROMPTS[name], NEW_TOKENS, greedy, logprobs=0))
        answers: Answers = {name: [] for name in names}
        for update in (update for news in self._engine.run() for update in news):
            answers[update.request_id] += [(e.token_id, e.logprob) for e in update.logprobs]
        return answers

    def _against_transformers(self, answers: Answers) -> tuple[Verdict, str]:
        found, expected = (torch.tensor(list(each.values())) for each in (answers, self._expected))
        if not torch.equal(found[..., 0], expected[..., 0]):
            return "FAILED", f"it answered {answers}, and transformers {self._expected}"
        worst = float((found - expected).abs().max())
        detail = f"logprobs differ from transformers' by {worst:.4f} at most, allowed {TOLERANCE}"
        return verdict(worst <= TOLERANCE), detail


def _set_eager(worker: Worker, is_eager: bool) -> None:
    worker.model.is_eager = is_eager


def _time_all_reduce(worker: Worker) -> list[float]:
    kernels = worker.spec.kernels
    x = torch.zeros(1, worker.spec.model.hidden_size, dtype=kernels.dtype, device=kernels.device)
    ways = (worker.collectives.all_reduce, torch.distributed.all_reduce)
    return [seconds_in_a_graph(kernels, [lambda way=way: way(x) or x] * 4) for way in ways]


def _check_small_and_large_messages(worker: Worker) -> None:
    """The model's own steps are too short to take the paths of large ones."""
    spec, collectives = worker.spec, worker.collectives
    parallel, kernels, width = spec.parallel, spec.kernels, spec.model.hidden_size
    tokens = symmetric_memory.TWO_SHOT_BYTES // (2 * width) + 1
    check_collectives(replace(spec, step_tokens=tokens), collectives)
    if not parallel.ep or "interpreter" in kernels.name:  # which would take minutes
        return
    x: Tensor = torch.arange(tokens * width, device=kernels.device).view(tokens, width) % 61
    ids, weights, x = x[:, :2].int(), x[:, 2:4].float(), x.to(kernels.dtype)
    if parallel.is_rank:
        collectives.send_routed(x, ids, weights)
        assert torch.equal(collectives.receive_sums(tokens, width, x), x * (parallel.ep + 1))
    else:
        received = collectives.receive_routed(tokens, width, 2)
        assert all(map(torch.equal, received, (x, ids, weights)))
        collectives.send_sums(received[0])


def _check_symmetric_memory(worker: Worker) -> bool:
    assert isinstance(worker.collectives, DistributedCollectives)
    if not (memory := worker.collectives.symmetric):
        return True  # an expert actor
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        check_symmetric_memory(memory, worker.spec.kernels, worker.spec.parallel, dtype)
    return memory.is_open
