"""The engine loop. Each step is scheduled, executed, sampled and committed."""

import math
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shoal.engine import startup_check
from shoal.engine.encoder_cache import EncoderCache
from shoal.engine.engine_spec import EngineSpec
from shoal.engine.executor.uniproc import UniProcExecutor
from shoal.engine.executor.worker_proc import START_SECONDS
from shoal.engine.expert_balancer import ExpertBalancer
from shoal.engine.kv_cache_size import PoolSize, out_of_memory, size_pool
from shoal.engine.kv_transfer.connector import KVConnector
from shoal.engine.lora_manager import LoraManager
from shoal.engine.messages import (
    ExpertLoad,
    Image,
    Limits,
    LoraRequest,
    Request,
    Sampling,
    Stats,
    Update,
)
from shoal.engine.sampling.sampler import Sampled, Sampler, SamplerOutput
from shoal.engine.scheduler import Scheduler
from shoal.engine.sequence import Sequence
from shoal.engine.spec_decode.acceptance import Verification
from shoal.engine.spec_decode.draft_model import DraftModelProposer, draft_spec
from shoal.engine.spec_decode.draft_samples import DraftSamples
from shoal.engine.spec_decode.mtp import MtpProposer
from shoal.engine.spec_decode.ngram import NgramProposer
from shoal.engine.spec_decode.spec_decoder import SpecDecoder
from shoal.engine.step_plan import Chunk, StepPlan, rows_to_sample
from shoal.engine.step_timer import StepTimer
from shoal.engine.weight_updater import WeightSource, WeightUpdater, update_weights
from shoal.engine.worker.page_transfer import TRANSIT_BYTES, PageStorage
from shoal.engine.worker.worker import Worker
from shoal.errors import ShoalError
from shoal.kvstore.kv_cache_manager import KVCacheManager
from shoal.kvstore.pool import POOLS
from shoal.models.hooks import Hooks
from shoal.models.loading.checkpoint import Progress

if TYPE_CHECKING:
    from llguidance import LLMatcher


class _StartedStep(NamedTuple):
    """One that has been sent to the workers, and not yet sampled."""

    chunks: list[Chunk]
    sequences: list[Sequence]
    logits: Iterator[Tensor]


class Engine:
    """Runs requests on one model. It lives on rank 0, and one thread steps it."""

    def __init__(
        self,
        spec: EngineSpec,
        progress: Progress = lambda _: None,
        executor: UniProcExecutor | None = None,
        *,
        transfers_pages: bool = False,  # if so, an accelerator keeps room for those in transit
    ) -> None:
        self._transit_bytes = TRANSIT_BYTES * transfers_pages
        self.spec, self.executor = spec, executor or UniProcExecutor()
        is_accelerator, config = spec.platform.is_accelerator, spec.config
        is_serial = config.enforce_eager or config.speculate or config.pp > 1
        self._overlaps = is_accelerator and not is_serial
        self._deadline: float | None = None
        self._is_profiling = False
        self._started = deque[_StartedStep]()  # between steps, only a pipeline has any
        self._in_flight: SamplerOutput | None = None
        self._balancer: ExpertBalancer | None = None
        self._connector: KVConnector | None = None
        self.timer = StepTimer(spec)
        self.failed_steps = 0  # since an answer was last finished
        self._finished, self._errors = 0, Counter[str]()
        self._spec_decoder: SpecDecoder | None = None
        self._encoder = EncoderCache(vision) if (vision := spec.architecture.vision) else None
        with self.executor.guard():
            if config.draft_model:  # first, so that the pool is sized around it
                proposer = DraftModelProposer(Engine(draft_spec(spec)), spec.model.vocab_size)
                self._spec_decoder = SpecDecoder(proposer, spec)
            elif config.speculate == "mtp":
                self._spec_decoder = SpecDecoder(MtpProposer(spec, self._execute), spec)
            elif config.speculate:
                self._spec_decoder = SpecDecoder(NgramProposer(), spec)
            self._start(progress)
        # A library can't time a collective within a graph, so there the whole step has a deadline.
        self._deadline = config.collective_timeout if is_accelerator else None
        if spec.meta_model.model.tallies:
            with self.executor.guard():
                self._balancer = ExpertBalancer(spec, self._model, self.executor)
        self.updater = WeightUpdater(spec, self.executor, self._caches, self.workers)
        sizes = (spec.model.vocab_size, self.pool.max_model_len)
        loras = (config.lora_slot_count, self.loras.configured)
        self.limits = Limits(*sizes, spec.tasks, spec.architecture.pooling, bool(vision), *loras)

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.sequences or self._started)

    @property
    def sequences(self) -> Mapping[str, Sequence]:
        """The open ones, by request id, oldest first."""
        return self._scheduler.sequences

    @property
    def hooks(self) -> Hooks:
        return self._model.hooks

    @property
    def _shares(self) -> bool:
        """A hook must see every position, and may change what is cached. So none is shared."""
        return self.spec.caches_prefixes and not (self.hooks or self._is_profiling)

    def reset_cache(self) -> None:
        for cache in self._caches:
            cache.pool.withdraw_all()
        if self._encoder:
            self._encoder.clear()

    @property
    def weight_version(self) -> int:
        self._check_weights()
        return self.updater.version

    def update_weights(self, source: WeightSource) -> int:
        """Returns the new version. The engine must have no work."""
        return update_weights(source, lambda function: function(self.updater))

    def abort_all(self) -> list[str]:
        """Returns their ids."""
        for request_id in (aborted := list(self._scheduler.sequences)):
            self._scheduler.remove(request_id)
        return aborted

    def stats(self) -> Stats:
        return replace(
            self._scheduler.stats(),
            kv_pages_fetched=self._connector.fetched if self._connector else 0,
            steps=self.timer.steps,
            guessed_tokens=self._spec_decoder.drafted if self._spec_decoder else 0,
            accepted_tokens=self._spec_decoder.accepted if self._spec_decoder else 0,
            finished=self._finished,
            errors=dict(self._errors),
            weight_version=self._cache.weight_version,
            encoded_images=self._encoder.encoded if self._encoder else 0,
            loras=tuple(self.loras.slots.slot_of),
        )

    def start_connector(self, storage: PageStorage | None) -> KVConnector:
        """From now on, evicted pages go to the storage."""
        self._connector = KVConnector(self.spec, self.executor, self._cache, storage)
        return self._connector

    def expert_load(self) -> ExpertLoad | None:
        """None for a dense model. It waits for the device, so isn't for every step."""
        with self.executor.guard(self._deadline):
            return self._balancer.load(is_busy=self.has_work) if self._balancer else None

    def add(self, request: Request, matcher: "LLMatcher | None" = None) -> None:
        """A request that has a grammar comes with its compiled `matcher`.

        Raises `ShoalError` if its adapter can't be read.
        """
        if request.lora:
            self.loras.prepare(request.lora)
        self._sampler.add(self._scheduler.add(request, shares=self._shares), matcher)

    def abort(self, request_id: str, *, is_finished: bool = False) -> None:
        if is_finished and request_id in self._scheduler.sequences:
            self._finished, self.failed_steps = self._finished + 1, 0
        self._scheduler.remove(request_id)

    def rewrite(self, request_id: str, first: int, tokens: list[int], agreed: int) -> None:
        """For a draft model: as `Scheduler.rewrite`. It must replace every placeholder."""
        self._scheduler.rewrite(self._scheduler.sequences[request_id], first, tokens, agreed)

    def draft(self, samples: DraftSamples) -> dict[str, int]:
        """For a draft model: a step that doesn't wait. Returns the new tokens' ids, by request."""
        with self._scheduled() as chunks:
            self.timer.begin(plan := StepPlan.of(chunks, rows_to_sample(chunks)))
            sampling, tokens = [chunk for chunk in chunks if chunk.samples], list[int]()
            rows = [(self._scheduler.sequences[chunk.request_id], chunk.end) for chunk in sampling]
            for logits in self._execute(plan, samples.tensor):
                tables, _ = self._sampler.sample(logits, rows)
                tokens += samples.add(tables["tokens"])
            for chunk, token in zip(sampling, tokens, strict=True):
                self._scheduler.commit(chunk, token)
            self.timer.end()
        return {chunk.request_id: token for chunk, token in zip(sampling, tokens, strict=True)}

    def run(self) -> Iterator[list[Update]]:
        """Step until there is no work. Between steps, the caller may add, abort or stop reading."""
        while self.has_work:
            yield self.step()

    def step(self) -> list[Update]:
        """Start one batch, and return its updates. If that raises, its requests are dropped.

        An accelerator is kept one batch ahead, so there the updates are those of the batch before.
        A pipeline has a batch for each stage, and the updates are those of the oldest.
        """
        exposed = [chunk for chunk in self._ahead if chunk.request_id in self._scheduler.sequences]
        try:
            with self._scheduled() as chunks:
                exposed += chunks
                updates = self._advance(chunks)
        except (torch.OutOfMemoryError, MemoryError) as error:  # in a group, it ends the group
            failed = dict.fromkeys(chunk.request_id for chunk in exposed)
            updates = [Update(request_id, error=out_of_memory(error)) for request_id in failed]
            self._count(updates, "out_of_memory")
        else:
            self._count(updates, "not_finite")
        return updates

    def logits(
        self, prompt: list[int], images: tuple[Image, ...] = (), lora: LoraRequest | None = None
    ) -> Tensor:
        """[len(prompt), vocabulary], on the host. The engine must have no other work."""
        self._check_weights()
        while self._started:  # of requests that were aborted
            self.step()
        # Asking for prompt logprobs keeps the prefix cache from skipping positions.
        self.add(Request(uuid.uuid4().hex, prompt, 0, prompt_logprobs=0, images=images, lora=lora))
        pieces = []
        while self.has_work:
            with self._scheduled() as chunks:
                # No more rows at a time than the device has kept room for.
                rows, most = list(range(len(chunks[0].token_ids))), self.spec.max_sequences
                plan = StepPlan.of(chunks, [rows[first : first + most] for first in rows[::most]])
                pieces += [logits.cpu() for logits in self._execute(plan)]
                self._scheduler.commit(chunks[0], None)
        return torch.cat(pieces)

    @property
    def _ahead(self) -> list[Chunk]:
        """Those of earlier steps that are yet to be committed."""
        sampling = self._in_flight.chunks if self._in_flight else []
        return sampling + [chunk for step in self._started for chunk in step.chunks]

    def _check_weights(self) -> None:
        if self.updater.is_torn:
            raise ShoalError("a weight update was cut short as it wrote: call update_weights again")

    def _start(self, progress: Progress) -> None:
        spec, executor = self.spec, self.executor
        self._worker = executor.init_workers(spec)
        self._worker.progress = progress
        self.pool = size_pool(spec, executor.collective_rpc(Worker.memory_budget))
        try:
            if startup_check.is_wanted(spec):
                startup_check.check_before_loading(spec, executor)
            executor.collective_rpc(Worker.load, self.pool.max_model_len)
            self.fingerprint = spec.fingerprint(self.pool.max_model_len)
            self._model = self._worker.model
            self._sampler = Sampler(spec)
            self.loras = LoraManager(spec, executor)
            with executor.guard(START_SECONDS):
                if spec.platform.is_accelerator and spec.cache_groups:
                    self.pool = self._profile()
                self._init_cache(self.pool)
        except torch.OutOfMemoryError as error:
            raise ShoalError(out_of_memory(error)) from None

    def _init_cache(self, pool: PoolSize) -> None:
        spec = self.spec
        self.workers = self.executor.collective_rpc(Worker.init_cache, pool)
        groups, config, step_tokens = spec.cache_groups, spec.config, spec.step_tokens
        pools = [POOLS[config.kv_cache](pool.pages * len(groups)) for _ in range(spec.parallel.dp)]
        shape = (groups, config.page_size, step_tokens, self.fingerprint, spec.state_pages)
        self._caches = [KVCacheManager(pages, *shape) for pages in pools]
        self._cache = self._caches[0]  # the only one, if its pages can travel
        sizes = (spec.max_sequences, step_tokens, self.timer.even_context)
        self._scheduler = Scheduler(
            self._caches, *sizes, self._encoder, self.loras.slots, config.pp
        )

    def _profile(self) -> PoolSize:
        """Run the largest step on a trial pool, to see what memory is left for the real one.

        It also compiles every kernel, which no request then has to wait for.
        """
        spec, page_size, state_pages = self.spec, self.spec.config.page_size, self.spec.state_pages
        count = spec.max_sequences
        if state_pages:  # each sequence in the step needs room for a state
            spare = self.pool.pages - math.ceil(spec.step_tokens / page_size)
            count = min(count, max(spare // (state_pages + 1), 1))
        length = min(max(spec.step_tokens // count, 2), self.pool.max_model_len)
        each = math.ceil(length / page_size) + state_pages
        trial = replace(self.pool, pages=min(self.pool.pages, count * each))
        self._is_profiling = True  # a prompt that is cached may stop short, for a snapshot
        self._init_cache(trial)
        if self._model.has_graphs and "generate" in spec.tasks and startup_check.is_wanted(spec):
            decode = partial(self._trial_logits, min(count, 2), min(length, 5))
            startup_check.check_graphs(spec, self.executor, decode)
        sampling = Sampling(temperature=1, presence_penalty=1)
        for index in range(count):
            prompt = [index % spec.model.vocab_size] * length
            scored = None if index else 1
            request = Request(f"profile {index}", prompt, 1, sampling, frozenset(), 1, scored)
            self.add(
                request if "generate" in spec.tasks else Request(request.id, prompt, 0, pools=True)
            )
        while self.has_work:
            with self._scheduled() as chunks:
                self._run_step(chunks)
        self.executor.collective_rpc(Worker.profile_encoder)
        self._is_profiling = False
        self.timer = StepTimer(spec)  # those steps' times were the compiler's
        budgets = self.executor.collective_rpc(Worker.close_trial_pool, self._transit_bytes)
        return size_pool(spec, budgets)

    def _trial_logits(self, sequences: int, length: int) -> Tensor:
        """Of made-up sequences of this length, in a step with a prefill and then in decodes."""
        vocabulary, pieces = self.spec.model.vocab_size, list[Tensor]()
        for index in range(sequences):
            prompt = [(index + 1) % vocabulary] * (1 if index else length // 2)
            self.add(Request(f"trial {index}", prompt, length - len(prompt)))
        while self.has_work:
            with self._scheduled() as chunks:
                plan = StepPlan.of(chunks, rows_to_sample(chunks))
                pieces += [logits.cpu().clone() for logits in self._execute(plan)]
                for chunk in chunks:
                    token = (chunk.token_ids[-1] + sequences) % vocabulary
                    self._scheduler.commit(chunk, token if chunk.samples else None)
        return torch.cat(pieces)

    @contextmanager
    def _scheduled(self) -> Iterator[list[Chunk]]:
        chunks = self._scheduler.schedule(shares=self._shares, slowness=self.timer.slowness)
        try:
            with self.executor.guard(self._deadline):
                yield chunks
        except BaseException:  # Ctrl-C too: the step's pages are published, and may be unwritten
            for chunk in self._ahead + chunks:
                self._scheduler.remove(chunk.request_id, keep_cached=False, first_bad=chunk.start)
            self._in_flight = None
            self._started.clear()
            if self._encoder:
                self._encoder.clear()
            raise

    def _advance(self, chunks: list[Chunk]) -> list[Update]:
        if not self._spec_decoder or not chunks or self.hooks or any(c.pools for c in chunks):
            return self._run_step(chunks)
        # Verifying waits for all the stages, which costs nothing only if they have no other work.
        is_alone = len(self._scheduler.sequences) == len(chunks[0].token_ids) == 1
        if self.spec.config.pp > 1 and (self._started or not is_alone):
            return self._run_step(chunks)
        step = self._spec_decoder.begin(chunks, self._scheduler, self._worker.runner.draft_limit)
        updates = self._verify(step, chunks) if step.drafted else self._run_step(chunks, waits=True)
        self._spec_decoder.end(step, self.timer.step_seconds)
        return updates

    def _run_step(self, chunks: list[Chunk], *, waits: bool = False) -> list[Update]:
        """Unless it `waits`, a pipeline samples only when it is full, or has nothing to start."""
        self.timer.begin(plan := StepPlan.of(chunks, rows_to_sample(chunks)))
        is_working = bool(chunks or self._in_flight or self._started)
        sequences = [self._scheduler.sequences[chunk.request_id] for chunk in chunks]
        updates, launched = [], None
        if chunks:
            logits = self._execute(plan, self._in_flight.tokens if self._in_flight else None)
            self._started.append(_StartedStep(chunks, sequences, logits))
        if self._started and (waits or not chunks or len(self._started) == self.spec.config.pp):
            chunks, sequences, logits = self._started.popleft()
            # A mask needs the last step's token. The device has this step to get on with.
            if self._in_flight and self._sampler.grammar_masks.masks_any(sequences):
                updates, self._in_flight = self._commit(self._in_flight.sampled()), None
            launched = self._sampler.launch(chunks, sequences, logits)
            next(logits, None)  # a step that wants no logits must still leave the pipeline
        if due := self._in_flight if self._overlaps else launched:
            updates = self._commit(due.sampled())
        self._in_flight = launched if self._overlaps else None
        if is_working:
            self.timer.end()
        return updates

    def _verify(self, step: Verification, chunks: list[Chunk]) -> list[Update]:
        """One run of the model, and then a round of commits for each draft that is accepted."""
        self.timer.begin(step.plan)
        step.run(self._execute, self._sampler)
        updates = []
        while chunks:
            if replay := step.replay(chunks):
                self._execute(replay)
            updates += self._commit(step.sampled(chunks, self._sampler))
            chunks = self._scheduler.skip_ahead(step.accept(chunks))
        self.timer.end()
        return updates

    def _count(self, updates: list[Update], error_kind: str) -> None:
        if finished := sum(update.finish_reason is not None for update in updates):
            self._finished, self.failed_steps = self._finished + finished, 0
        kinds = ["grammar" if each.is_refusal else error_kind for each in updates if each.error]
        self._errors.update(kinds)
        self.failed_steps += error_kind in kinds

    def _execute(self, plan: StepPlan, sampled: Tensor | None = None) -> Iterator[Tensor]:
        if self._connector:
            self._connector.send_evicted()
        if self._balancer and plan.mode == "step":
            self._balancer.before_step(len(plan.token_ids))
        if self._encoder and plan.mode == "step" and (encoding := self._encoder.take_plan()):
            self.timer.add_encoding(encoding.cost)
            self.executor.broadcast(Worker.encode_images, encoding)
        if plan.has_loras:
            self.loras.write_slots()
        return self.executor.execute(plan, sampled)

    def _commit(self, sampled: list[Sampled]) -> list[Update]:
        news = []
        for chunk, request, update in sampled:
            sequence = self._scheduler.sequences.get(request.id)
            if not sequence or sequence.request is not request:
                continue  # it ended while this step ran
            update.cached_tokens = sequence.cached_tokens
            if update.error:  # a refusal's keys and values are sound
                self._scheduler.remove(request.id, keep_cached=update.is_refusal)
            else:
                token = update.token_ids[0] if chunk.samples else None
                update.finish_reason = self._scheduler.commit(chunk, token)
            if update.token_ids or update.is_last:
                update.timing = sequence.take_timing()
            if update.token_ids or update.prompt_logprobs or update.is_last:
                news.append(update)
        return news
