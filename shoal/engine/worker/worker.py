"""One process's part in running a model. The executor has all workers call each method together."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from shoal.distributed import Collectives
from shoal.engine.encoder_cache import cached_tokens
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.kv_cache_size import MemoryBudget, MemoryProfiler, PoolSize
from shoal.engine.messages import StartupCheck, WorkerInfo
from shoal.engine.step_plan import EncoderPlan, StepPlan
from shoal.engine.tcp_connections import Address
from shoal.engine.worker.hook_relay import HookRelay
from shoal.engine.worker.model_runner import ModelRunner
from shoal.engine.worker.page_transfer import PageStorage, PageTransfer
from shoal.engine.worker.stage_link import StageLink
from shoal.engine.worker.weight_writer import WeightWriter
from shoal.errors import ShoalError, first_line
from shoal.host import error_log, host_name
from shoal.kernels.transfers import upload
from shoal.models.hub import find_adapter
from shoal.models.layers.expert_map import ExpertMap
from shoal.models.loading.checkpoint import Progress
from shoal.models.lora.bank import LoraWeights
from shoal.models.lora.files import AdapterFiles

P = ParamSpec("P")
T = TypeVar("T")


class Worker:
    """Holds one process's shard of the weights and of the KV cache, and executes plans on them."""

    def __init__(self, spec: EngineSpec, collectives: Collectives, node: str = "") -> None:
        self.spec, self.collectives, self._node = spec, collectives, node
        self.progress: Progress = lambda _: None
        self.transfer: PageTransfer | None = None
        self.startup_check = StartupCheck()
        self._profiler = MemoryProfiler(spec, waits=True)
        self._stage_link: StageLink | None = None
        self._relay: HookRelay | None = None
        self._writer: WeightWriter | None = None
        self._loras: dict[str, LoraWeights] = {}  # in host memory, by digest

    def memory_budget(self) -> MemoryBudget:
        return self._profiler.budget

    def load(self, max_model_len: int) -> None:
        self.model = self.spec.load_model(self.collectives, max_model_len, self.progress)

    def init_cache(self, pool: PoolSize) -> WorkerInfo:
        spec = self.spec
        if spec.config.pp > 1 and spec.parallel.is_rank:
            self._stage_link = StageLink(spec, self.model, pool.max_model_len)
        self.runner = ModelRunner(self.model, spec, pool)
        self._pool_tokens = pool.pages * spec.config.page_size
        return WorkerInfo(
            name=spec.parallel.name,
            pid=os.getpid(),
            node=self._node,
            device=spec.platform.device_in_use,
            kernels=spec.kernels.name,
            collectives=self.collectives.name,
            weight_bytes=spec.weight_bytes,
            kv_pool_bytes=self._pool_tokens * spec.token_bytes,
            log=error_log(),
            startup_check=self.startup_check,
        )

    def profile_encoder(self) -> None:
        """Take as much of the device's memory as the largest image does, beside a full cache."""
        if encoder := self.model.vision:
            shape = (cached_tokens(encoder.config), self.spec.model.hidden_size)
            cached = torch.empty(shape, device=self.spec.platform.device)
            encoder(torch.zeros(*encoder.config.largest_size, 3, dtype=torch.uint8))
            del cached

    def close_trial_pool(self, transit_bytes: int) -> MemoryBudget:
        """Returns the memory that there is for another."""
        budget = self._profiler.budget_in_place_of(self._pool_tokens)
        del self.runner
        self.spec.platform.module.empty_cache()
        reserved = transit_bytes if self.spec.parallel.is_rank else 0
        return replace(budget, working_bytes=budget.working_bytes + reserved)

    def encode_images(self, plan: EncoderPlan) -> None:
        if self.runner.images:  # an expert actor has no encoder
            self.runner.images.encode(plan)

    def execute(self, plan: StepPlan, sampled: Tensor | None = None) -> Iterator[Tensor]:
        """Run a step. The logits for each of `plan.logit_rows` are computed as they are read.

        Any pooled results come before them. Every worker must read them all before its next call.
        Only rank 0's are whole. In a pipeline, they all come from `finish_step` instead.
        """
        if not self._stage_link or plan.mode != "step":
            return self._outputs(self.runner.run(plan, sampled), plan)
        self._stage_link.receive(plan)
        self._stage_link.send(self.runner.run(plan, sampled), plan)
        return iter(())

    def finish_step(self) -> Iterator[Tensor]:
        """On a pipeline's first stage, which has the LM head: the oldest step's outputs."""
        assert self._stage_link
        return self._outputs(*self._stage_link.receive_final())

    def drain_pipeline(self) -> None:
        """On a first stage: wait for the steps in flight, and keep them for `finish_step`."""
        if self._stage_link:
            self._stage_link.drain()

    def _outputs(self, hidden: Tensor, plan: StepPlan) -> Iterator[Tensor]:
        logits = (self.model.logits(self._take(hidden, rows)) for rows in plan.logit_rows)
        if plan.pooled and self.model.pooler:
            return chain([self.model.pooler(hidden, plan.pooled)], logits)
        return logits

    def _take(self, hidden: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == hidden.shape[0]:
            return hidden
        if rows[-1] - rows[0] + 1 == len(rows):  # they ascend
            return hidden[rows[0] : rows[-1] + 1]
        return hidden.index_select(0, upload(self.spec.platform, rows))

    def read_lora(self, path: str, digest: str | None) -> str | ShoalError:
        """Returns its digest, or else the error: raising that would end every worker."""
        assert self.model.adapters
        try:
            files = AdapterFiles.read(find_adapter(path, self.spec.config.download_dir))
            if digest not in (None, files.digest):
                return ShoalError(f"the files in {path} have changed since it was loaded")
            if files.digest not in self._loras:
                self._loras[files.digest] = self.model.adapters.read(files)
        except ShoalError as error:
            return ShoalError(str(error))
        except Exception as error:  # such as a folder that can't be entered, or a lack of memory
            return ShoalError(f"reading it failed on {host_name()}: {first_line(error)}")
        return files.digest

    def keep_loras(self, digests: set[str]) -> None:
        self._loras = {digest: self._loras[digest] for digest in digests}

    def write_lora(self, slot: int, digest: str) -> None:
        assert self.model.adapters
        self.model.adapters.write(slot, self._loras[digest])

    def take_tallies(self) -> dict[int, list[list[float]]]:
        """Its routers' totals since the last call, by layer. It waits for the device."""
        totals = {layer: t.nan_to_num().tolist() for layer, t in self.model.tallies.items()}
        for tally in self.model.tallies.values():
            tally.zero_()
        return totals

    def move_experts(self, layer: int, new: ExpertMap) -> None:
        self.model.spread[layer].move(new)

    def begin_update(self) -> None:
        self.end_update()
        self._writer = WeightWriter(self.spec, self.model)

    def update_weights(self, method: Callable[..., T], *args: object) -> T:
        """Call a method of the `WeightWriter` that `begin_update` made."""
        assert self._writer
        return method(self._writer, *args)

    def end_update(self) -> None:
        """Free whatever is staged."""
        if self._writer:
            self._writer.cancel()
        self._writer = None

    def init_transfer(self, storage: PageStorage) -> None:
        if (parallel := self.spec.parallel).is_rank:
            self.transfer = PageTransfer(
                self.runner.cache, self.spec.platform, storage, parallel.worker
            )

    def transfer_pages(
        self, method: Callable[Concatenate[PageTransfer, P], T], *args: P.args, **named: P.kwargs
    ) -> T | None:
        """Call a method of `PageTransfer`. An expert actor has no pages, and does nothing."""
        return method(self.transfer, *args, **named) if self.transfer else None

    def relay_hooks(self, names: list[str], address: Address) -> None:
        """From now on, send what passes these points, and no others, to the user's process."""
        self._relay = self._relay or HookRelay(self.model.hooks, self.spec.parallel.index, address)
        self._relay.watch(names)
