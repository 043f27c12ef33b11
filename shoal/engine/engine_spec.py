"""Everything that can be known, and refused, before the model is loaded or a device is opened."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from platform import machine
from typing import Self

import torch

from shoal import __version__
from shoal.config import EngineConfig
from shoal.distributed import Collectives, ParallelRank
from shoal.engine.parallel_plan import Footprint, ParallelPlan
from shoal.errors import ShoalError
from shoal.host import host_name
from shoal.kernels import Kernels, choose_kernels
from shoal.kernels.platforms import Platform, choose_platform
from shoal.kernels.weights import INT8_COMPUTE_KINDS
from shoal.kvstore.cache_spec import CacheSpec
from shoal.models.architecture import Architecture
from shoal.models.config import ModelConfig
from shoal.models.decoder import Model, build_model
from shoal.models.hub import DIGEST_PREFIX, model_folder
from shoal.models.layers.builder import LayerBuilder
from shoal.models.loading.checkpoint import Checkpoint, Progress
from shoal.models.loading.matrices import Source
from shoal.models.loading.random_weights import RandomWeights
from shoal.models.meta_model import MetaModel, meta_vision_slots
from shoal.models.pooling import Task
from shoal.models.quantization.quantise import PACKINGS
from shoal.models.quantization.schemes import Scheme
from shoal.models.wrappers import TOWER_PREFIXES

logger = logging.getLogger(__name__)

# (sequences, tokens) in a step. A CPU is busy at sizes that would leave an accelerator idle.
_CPU_STEP, _ACCELERATOR_STEP = (64, 192), (256, 4096)
_CPU_ENCODER_TOKENS = 512  # no stream waits on an encoder's step


@dataclass(frozen=True)
class EngineSpec:
    """A model and its resolved settings, for one worker: by default rank 0."""

    config: EngineConfig
    platform: Platform
    folder: Path
    layout: ParallelPlan
    parallel: ParallelRank
    weights: Checkpoint | RandomWeights
    max_sequences: int
    step_tokens: int
    is_draft: bool = False  # whether it runs a draft model, which rolls its sequences back

    @classmethod
    def resolve(cls, config: EngineConfig, index: int = 0, is_tied: bool | None = None) -> Self:
        """Another worker is told whether the head `is_tied`, to spare it reading all of both."""
        platform = choose_platform(config.device, config.kernels)
        architecture = ParallelPlan.architecture_for(config)  # refusals come before the download
        ParallelPlan.check(config, architecture)
        if (config.max_model_len or 0) > architecture.config.max_positions:
            raise ShoalError(
                f"max_model_len is {config.max_model_len}, but the model has only "
                f"{architecture.config.max_positions} positions"
            )
        # By the length that was asked for: the pool may hold less, and mustn't decide an answer.
        rope = architecture.config.rope.for_length(
            config.max_model_len or architecture.config.max_positions
        )
        architecture = replace(architecture, config=replace(architecture.config, rope=rope))
        if config.quantization and (scheme := architecture.scheme):
            if not scheme.general or scheme.general.packing.kind != config.quantization:
                raise ShoalError(f"{config.model} is already quantised: leave out quantization")
            config = config.model_copy(update={"quantization": None})  # it only names the format
        if config.input_scales and not config.quantization:
            raise ShoalError(
                "input_scales needs quantization, and a checkpoint that isn't already quantised"
            )
        folder = model_folder(config)
        weights = Checkpoint(folder) if config.has_weights else RandomWeights(folder)
        _check_digest(config, weights)
        int8_compute = _has_int8_compute(config, platform, architecture.scheme)
        source = _source(config, architecture, weights)
        source = replace(source, int8_compute=int8_compute, input_scales=config.input_scales)
        if architecture.config.tie_word_embeddings and isinstance(weights, Checkpoint):
            is_tied = (
                not weights.has_a_head_of_its_own(source.spell) if is_tied is None else is_tied
            )
            architecture = replace(
                architecture, config=replace(architecture.config, tie_word_embeddings=is_tied)
            )
        if architecture.vision and isinstance(weights, Checkpoint):
            architecture = _with_vision_checked(architecture, weights, source)

        sequences, tokens = _ACCELERATOR_STEP if platform.is_accelerator else _CPU_STEP
        if architecture.config.encoder:
            tokens = max(tokens, _CPU_ENCODER_TOKENS)
        tokens = config.max_num_batched_tokens or tokens
        sequences = min(config.max_num_seqs or sequences, tokens)  # each has a token in each step
        if (vision := architecture.vision) and vision.is_bidirectional:
            tokens = max(tokens, sequences + vision.most_tokens)  # such an image can't be chunked
        is_cpp = platform.kernel_sets[0] == "cpu" and config.kernels in ("auto", "cpu")
        layout = ParallelPlan(config, architecture, source, is_cpp and machine() == "x86_64")
        parallel = layout.workers[index]
        spec = cls(config, platform, folder, layout, parallel, weights, sequences, tokens)
        if config.speculate and "generate" not in spec.tasks:
            raise ShoalError(f"{config.model} doesn't generate text: leave out speculate")
        if isinstance(weights, Checkpoint):
            unused = architecture.unused_prefixes(source.spell)
            weights.check(spec.meta_model.slots, unused, bool(architecture.scheme))
        return spec

    @property
    def architecture(self) -> Architecture:
        return self.layout.architecture

    @property
    def model(self) -> ModelConfig:
        return self.architecture.config

    @property
    def source(self) -> Source:
        return self.layout.source

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.architecture.tasks(is_bare=self.source.spell.is_bare)

    @property
    def usual_length(self) -> int:
        """The longest sequence, unless `max_model_len` says otherwise."""
        pooling, positions = self.architecture.pooling, self.model.max_positions
        trained = pooling.max_tokens if pooling and self.model.encoder else None
        return min(trained or positions, positions)

    @property
    def caches_prefixes(self) -> bool:
        return self.config.enable_prefix_caching and not self.model.encoder

    @property
    def shares_pages(self) -> bool:
        """Whether its pages can go to the KV store and to other replicas."""
        is_paged = self.config.kv_cache == "paged"
        return is_paged and self.caches_prefixes and not self.parallel.dp_attention

    @property
    def page_holders(self) -> int:
        """The workers that each hold a part of every page. They come before any expert actors."""
        return self.config.tp * self.config.pp

    @cached_property
    def meta_model(self) -> MetaModel:
        """Of the whole model."""
        return MetaModel.of(self.architecture, self.source)

    @cached_property
    def kernels(self) -> Kernels:
        """Choosing them may open the device."""
        kernels = choose_kernels(self.config, self.platform, self.source.dtype)
        kernels.kv_dtype = self.layout.kv_dtype
        return kernels

    @property
    def arithmetic(self) -> str:
        """Workers for which this is the same give the same bits."""
        if not self.source.int8_compute:
            return self.kernels.arithmetic
        weights = " and ".join(self.kernels.int8_activation_kinds)
        return f"{self.kernels.arithmetic} with blocks of int8 activations for {weights}"

    @cached_property
    def footprint(self) -> Footprint:
        return self.layout.footprint(self.parallel, self.kernels.resident_bits(self.source.dtype))

    @cached_property
    def cache_groups(self) -> list[CacheSpec]:
        """The kind of each. A static cache and a draft model keep the pages behind a window."""
        groups, keeps_all = self.meta_model.cache.groups, self.config.kv_cache == "static"
        return [CacheSpec(())] * len(groups) if keeps_all or self.is_draft else groups

    @cached_property
    def state_pages(self) -> int:
        """That a sequence's recurrent state takes, or 0. Ranks' tables must agree, so the most."""
        if not self.model.has_state:
            return 0
        return max(part.state_pages for part in self.layout.footprints())

    def pages_to_run(self, length: int) -> int:
        """The most that one sequence of this length holds at once, in the average group."""
        sizes = (length, self.config.page_size, self.step_tokens)
        pages = sum(kind.most_pages(*sizes) for kind in self.cache_groups) + 2 * self.state_pages
        return math.ceil(pages / max(len(self.cache_groups), 1))

    @property
    def weight_bytes(self) -> int:
        return self.footprint.weight_bytes

    @property
    def token_bytes(self) -> int:
        return self.footprint.token_bytes

    def fingerprint(self, max_model_len: int) -> bytes:
        """Of all that decides the bits of a KV page, beside its tokens."""
        config, model = self.config, self.model
        parts: tuple[object, ...] = (
            __version__,
            (self.folder / "config.json").read_bytes(),
            self.weights.digest if isinstance(self.weights, Checkpoint) else None,
            self.source.scheme,  # which a quantiser's own file may hold
            (self.source.dtype, self.source.packing, self.arithmetic),
            (config.tp, config.ep, config.page_size),
            (self.layout.kv_dtype, bool(self.architecture.mtp)),
            model.rope.frequencies(model.rotary_dim, max_model_len).tolist(),  # longrope has two
        )
        if config.redundant_experts and self.platform.is_accelerator:
            parts += ("movable experts",)  # exact kernels then add their results in another order
        if config.input_scales:
            parts += ("input scales",)
        if config.pp > 1:  # the bits are the same, but each stage keeps its own part of a page
            parts += ([worker.layers for worker in self.layout.workers],)
        if self.parallel.dp_attention:
            parts += ("dp_attention",)
        if self.architecture.vision:
            parts += (self.architecture.vision,)  # some of which is from the image processor
        return hashlib.sha256(repr(parts).encode()).digest()

    def load_model(self, collectives: Collectives, max_model_len: int, progress: Progress) -> Model:
        spare, lora = self.config.redundant_experts, self.layout.lora_sizes
        build = LayerBuilder(self.kernels, self.source, collectives, spare, max_model_len, lora)
        model = build_model(self.architecture, build)
        if whole := self.layout.whole_model:
            model.join_pipeline(whole)
        self.weights.load(build.slots + model.vision_slots, self.platform, progress)
        return model


def _check_digest(config: EngineConfig, weights: Checkpoint | RandomWeights) -> None:
    if isinstance(weights, Checkpoint) and (config.revision or "").startswith(DIGEST_PREFIX):
        found = DIGEST_PREFIX + weights.digest
        if found != config.revision:
            raise ShoalError(
                f"the weights in {config.model} on {host_name()} have changed: "
                f"they are {found}, not {config.revision}"
            )


def _with_vision_checked(
    architecture: Architecture, weights: Checkpoint, source: Source
) -> Architecture:
    """If the vision encoder's tensors are missing or unfit, the text model still runs."""
    assert architecture.vision
    if not any(name.startswith(TOWER_PREFIXES) for name in weights.files):
        return architecture.without_vision("its checkpoint has no vision encoder")
    try:
        weights.check_part(meta_vision_slots(architecture.vision, source))
    except ShoalError as error:
        logger.warning("This model won't take images: %s", error)
        return architecture.without_vision(str(error))
    return architecture


def _has_int8_compute(config: EngineConfig, platform: Platform, scheme: Scheme | None) -> bool:
    if platform.is_accelerator or config.kernels == "triton":
        return False
    if config.int8_compute is not None:
        return config.int8_compute
    return scheme.int8_compute if scheme else config.quantization in INT8_COMPUTE_KINDS


def _source(
    config: EngineConfig, architecture: Architecture, weights: Checkpoint | RandomWeights
) -> Source:
    dtype = weights.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.dtype == "auto" and dtype == torch.float32 and architecture.config.encoder:
        dtype = torch.float16  # most are published in fp32, and need no more digits than this
    packing, scheme = PACKINGS.get(str(config.quantization)), architecture.scheme
    if isinstance(weights, Checkpoint):
        return Source(dtype, weights.files, scheme, packing, architecture.spelling(weights.files))
    if scheme and scheme.is_fp4:
        return Source(dtype, None, scheme, packing, architecture.spelling())
    if scheme and scheme.general:  # other random weights come as floats, and are rounded to match
        packing = replace(scheme.general.packing, is_reordered=False)
    return Source(dtype, packing=packing, spell=architecture.spelling())
