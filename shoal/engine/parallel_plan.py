"""Which workers a model runs on, and how much each of them holds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from shoal.config import EngineConfig
from shoal.distributed import ParallelRank
from shoal.engine.stage_layers import stage_layers
from shoal.errors import ShoalError
from shoal.kernels.pages import INTEGER_KV_DTYPE, KV_DTYPE, KV_DTYPES
from shoal.models.architecture import Architecture
from shoal.models.config import ModelConfig
from shoal.models.decoder import Decoder
from shoal.models.hub import find_adapter, model_folder
from shoal.models.layers.decoder_layer import is_built_in
from shoal.models.loading.matrices import Source
from shoal.models.loading.random_weights import declared_dtype
from shoal.models.lora.bank import LoraSizes
from shoal.models.lora.files import AdapterFiles
from shoal.models.meta_model import MetaModel
from shoal.models.quantization.quantise import PACKINGS

_LEAST_LORA_RANK = 16  # by default, for the adapters that are loaded later


@dataclass(frozen=True)
class Footprint:
    """The memory that one worker needs."""

    parallel: ParallelRank
    weight_bytes: int
    token_bytes: int  # of the KV cache
    state_pages: int = 0  # of that cache, for one recurrent state


@dataclass(frozen=True)
class ParallelPlan:
    """How a model is divided among its workers."""

    config: EngineConfig
    architecture: Architecture
    source: Source
    has_fast_int16: bool = False  # as the C++ kernels have on x86. Arm's is no faster than its fp32

    @property
    def kv_dtype(self) -> torch.dtype:
        """`auto` is int16 wherever the matmuls are in integers, and attention can be too."""
        if self.config.kv_cache_dtype != "auto":
            return KV_DTYPES[self.config.kv_cache_dtype]
        model = self.architecture.config
        has_heads = not (model.latent or model.compressed)
        is_usual = has_heads and not (model.head_dim % 2 or self.architecture.has_own_layers)
        in_integers = self.has_fast_int16 and self.source.dtype != torch.float32
        # W8A8 magnifies any change of rounding, so its checkpoints would no longer answer alike.
        is_w8a8 = "w8a8" in self.source.kinds
        return INTEGER_KV_DTYPE if is_usual and in_integers and not is_w8a8 else KV_DTYPE

    @cached_property
    def lora_sizes(self) -> LoraSizes | None:
        config = self.config
        if not config.lora_slot_count:
            return None
        folders = (find_adapter(path, config.download_dir) for path in config.lora_modules.values())
        adapters = list(map(AdapterFiles.read, folders))
        rank = config.max_lora_rank or max([_LEAST_LORA_RANK, *(each.rank for each in adapters)])
        return LoraSizes(config.lora_slot_count, rank, any(each.has_experts for each in adapters))

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        """From `config.json` alone, for a checkpoint as it is usually published."""
        folder, architecture = model_folder(config, weights=False), cls.architecture_for(config)
        dtype = declared_dtype(folder) if config.dtype == "auto" else getattr(torch, config.dtype)
        packing = PACKINGS.get(str(config.quantization))
        cls.check(config, architecture)
        source = Source(dtype, None, architecture.scheme, packing, architecture.spelling())
        return cls(config, architecture, source)

    @staticmethod
    def architecture_for(config: EngineConfig) -> Architecture:
        folder = model_folder(config, weights=False)
        overrides = config.mm_processor_kwargs if config.max_images else {}  # a draft model has 0
        architecture = Architecture.read(folder, overrides)
        architecture.check_cache(config.page_size, config.kv_cache_dtype)
        if architecture.vision and not config.max_images:
            architecture = architecture.without_vision("max_images is 0")
        if vision := architecture.vision:
            context = config.max_model_len or architecture.config.max_positions
            vision = replace(vision, most_tokens=min(vision.most_tokens, context))
            architecture = replace(architecture, vision=vision)
        return architecture.with_mtp() if config.speculate == "mtp" else architecture

    @staticmethod
    def check(config: EngineConfig, architecture: Architecture) -> None:
        """Refuses a layout that the model can't have."""
        model, spare = architecture.config, config.redundant_experts
        count = model.experts.count if model.experts and model.experts.layers else 0
        _check_stages(config, architecture)
        if config.dp_attention:
            _check_dp_attention(config, model)
        elif config.tp > model.num_attention_heads:
            raise ShoalError(
                f"tp is {config.tp}, but the model has only {model.num_attention_heads} query heads"
            )
        elif model.recurrent and config.tp > model.recurrent.heads:
            raise ShoalError(
                f"tp is {config.tp}, but the model has only {model.recurrent.heads} recurrent heads"
            )
        if not count and (config.ep or spare):
            option = "ep" if config.ep else "redundant_experts"
            raise ShoalError(f"{config.model} has no experts: leave out {option}")
        if config.ep > count * config.pp:
            stages = f" for each of {config.pp} stages" * (config.pp > 1)
            raise ShoalError(f"ep is {config.ep}, but the model has only {count} experts{stages}")
        mixers = filter(None, (each.channel_mixer for each in architecture.layers))
        if config.ep and not all(map(is_built_in, mixers)):
            raise ShoalError(
                "ep can't be used with this family, whose feed-forward layers are its own"
            )
        holders = config.ep or config.tp
        if spare > count * (holders - 1):
            raise ShoalError(
                f"redundant_experts is {spare}, but {count} experts on {holders} "
                f"{'expert actor' if config.ep else 'rank'}{'s' * (holders > 1)} "
                f"can use at most {count * (holders - 1)} copies"
            )

    @cached_property
    def whole_model(self) -> Decoder | None:
        """On the meta device, if it is divided into stages."""
        if self.config.pp == 1:
            return None
        model = MetaModel.of(self.architecture, self.source, lora=self.lora_sizes).model
        assert isinstance(model, Decoder)
        return model

    @cached_property
    def workers(self) -> list[ParallelRank]:
        workers = [ParallelRank.of(self.config, index) for index in range(self.config.members)]
        if not self.whole_model:
            return workers
        layers = stage_layers(self.config, self.whole_model)
        return [replace(each, layers=layers[each.stage]) for each in workers]

    def meta_model(self, parallel: ParallelRank) -> MetaModel:
        """Of one worker's part."""
        slots = (self.config.redundant_experts, self.lora_sizes)
        return MetaModel.of(self.architecture, self.source, parallel, *slots, self.whole_model)

    def footprint(self, parallel: ParallelRank, bits: int) -> Footprint:
        """At `bits` for each weight that isn't quantised."""
        meta_model = self.meta_model(parallel)
        cache, size = meta_model.cache, self.kv_dtype.itemsize
        state_pages = cache.state_pages(self.config.page_size, size)
        token_bytes = cache.token_bytes(size, is_scaled=self.kv_dtype != KV_DTYPE)
        return Footprint(parallel, meta_model.weight_bytes(bits), token_bytes, state_pages)

    def footprints(self, bits: int | None = None) -> list[Footprint]:
        bits = bits or 8 * self.source.dtype.itemsize
        return [self.footprint(worker, bits) for worker in self.workers]


def _check_stages(config: EngineConfig, architecture: Architecture) -> None:
    count, given = len(architecture.layers), config.pp_layers
    if config.pp > count:
        raise ShoalError(f"pp is {config.pp}, but the model has only {count} layers")
    if given and len(given) != config.pp:
        raise ShoalError(f"pp_layers has {len(given)} stages, but pp is {config.pp}")
    if given and sum(given) != count:
        raise ShoalError(f"pp_layers adds up to {sum(given)}, but the model has {count} layers")
    if config.pp == 1:
        return
    if config.ep % config.pp:
        raise ShoalError(
            f"ep is {config.ep}, but must be a multiple of pp, {config.pp}: "
            "the stages have equally many expert actors"
        )
    if config.redundant_experts:
        raise ShoalError("redundant_experts can't be used with pp: a stage's experts don't move")
    if config.speculate == "mtp":
        raise ShoalError(
            "speculate can't be 'mtp' with pp: that layer needs both ends of the pipeline in "
            "each pass. 'ngram' and a draft model work"
        )


def _check_dp_attention(config: EngineConfig, model: ModelConfig) -> None:
    if not (model.experts and model.experts.layers):
        raise ShoalError(
            f"dp_attention is for a mixture of experts, and {config.model} is dense: "
            "give it replicas instead"
        )
    if model.streams and model.streams.ngrams:
        raise ShoalError(
            "dp_attention can't be used with this model, whose n-gram tables are divided among "
            "the ranks and keep a state for each request"
        )
