"""The stage on collectives, with as many ranks as the host has devices. It needs no Ray."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from gpu.interpreter import allow_new_numpy
from gpu.shapes import Setup
from shoal.config import EngineConfig
from shoal.distributed import ParallelRank
from shoal.distributed.process_group import Rendezvous, connect, disconnect
from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.engine import Engine
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.multiproc import MultiProcExecutor, Supervisor
from shoal.engine.executor.worker_proc import run_worker
from shoal.engine.messages import Request, Sampling
from shoal.engine.tcp_connections import Address, Listener
from shoal.errors import GroupError
from shoal.kernels import choose_kernels

HOST = "127.0.0.1"
SHAPES = {2: [(2, 0), (1, 1)], 4: [(2, 2)]}  # (tp, ep), by the devices that they take
OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "kv_cache_tokens": 64, "exact": True}


def measure(setup: Setup) -> Iterator[Finding]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")  # that of HOST
    library, count = setup.platform.collectives, setup.platform.module.device_count()
    yield Finding.of(f"{library} in a recorded step", partial(_alone, setup))
    disconnect()
    with _checkpoint(setup) as folder:
        for devices, shapes in SHAPES.items():
            names = [f"{library}, tp {tp}, ep {ep}" for tp, ep in shapes]
            if count < devices:
                yield from (Finding(n, "skipped", f"it needs {devices} devices") for n in names)
                continue
            with _executor(setup, devices) as executor:
                for name, (tp, ep) in zip(names, shapes, strict=True):
                    config = setup.config(folder, **OPTIONS, tp=tp, ep=ep)
                    yield Finding.of(name, partial(_against_one_rank, executor, config))


def _alone(setup: Setup) -> tuple[Verdict, str]:
    """A group of one, which is all that one device allows."""
    kernels = choose_kernels(setup.config(exact=True), setup.platform, torch.float16)
    place = Rendezvous(HOST, shares_memory=False)
    group = connect(place.info, ParallelRank(), kernels, HOST, most_values=0, timeout_seconds=60)
    x = torch.zeros(3, 64, dtype=kernels.dtype, device=kernels.device)

    def step() -> torch.Tensor:
        group.all_reduce(doubled := x * 2)
        return group.join_rows(doubled, len(x))

    replay = kernels.record(step)
    x.normal_()
    return verdict(torch.equal(replay(), x * 2)), "a sum and a gather, replayed on new values"


def _against_one_rank(executor: MultiProcExecutor, config: EngineConfig) -> tuple[Verdict, str]:
    """A prefill with exchanges of variable size, then decode graphs with those of fixed size."""
    engine, steps = Engine(executor.resolve(config), executor=executor), 3
    prompts = {"first": [3, 1, 4], "second": [9]}
    for name, prompt in prompts.items():
        engine.add(Request(name, prompt, steps, Sampling(temperature=1), logprobs=0))
    updates = [update for news in engine.run() for update in news]

    single, worst = Engine(EngineSpec.resolve(config.model_copy(update={"tp": 1, "ep": 0}))), 0.0
    for name, prompt in prompts.items():
        answer = [entry for u in updates if u.request_id == name for entry in u.logprobs]
        logits = single.logits(prompt + [entry.token_id for entry in answer[:-1]])
        for entry, row in zip(answer, logits[-steps:].log_softmax(dim=1), strict=True):
            worst = max(worst, abs(entry.logprob - float(row[entry.token_id])))
    return verdict(worst <= 0.02), f"logprobs differ by {worst:.4f} at most, allowed 0.02"


@contextmanager
def _executor(setup: Setup, workers: int) -> Iterator[MultiProcExecutor]:
    listener, spawn = Listener(HOST), multiprocessing.get_context("spawn")
    processes = [
        spawn.Process(target=_work, args=(listener.address, i, setup.platform.showing([i])))
        for i in range(1, workers)
    ]
    for process in processes:
        process.start()

    def find_dead() -> int | None:
        return next((i for i, each in enumerate(processes, 1) if not each.is_alive()), None)

    def kill_all() -> None:
        for process in processes:
            process.kill()

    executor = MultiProcExecutor(
        listener, [HOST] * workers, Supervisor(find_dead, kill_all, lambda _: None)
    )
    try:
        yield executor
        with suppress(GroupError):  # a finding has said so
            executor.unload()
    finally:
        executor.end(GroupError("the check is over"))


def _work(address: Address, index: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    allow_new_numpy()
    run_worker(address, index, HOST)


@contextmanager
def _checkpoint(setup: Setup) -> Iterator[str]:
    """A small Qwen3-MoE."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = setup.shape.model | setup.shape.shrunk | {"model_type": "qwen3_moe"}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    spread = sizes["hidden_size"] ** -0.5  # so that a wrong layer shows in the logits
    config = AutoConfig.for_model(**sizes, **experts, initializer_range=spread)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)
        yield folder
