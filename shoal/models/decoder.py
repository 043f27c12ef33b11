"""The transformer that every family shares. An encoder differs only in its layers."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.kernels import Activation, KVPages, RowPages, StatePages, Weight
from shoal.kvstore.cache_spec import CacheLayout, CacheSpec, StateSpec
from shoal.models.architecture import Architecture
from shoal.models.family import Family, usual_attention, usual_feed_forward
from shoal.models.forward_context import ForwardContext
from shoal.models.layers.builder import LayerBuilder
from shoal.models.layers.data_parallel import (
    DataParallelContext,
    DataParallelMixer,
    with_whole_mixer,
)
from shoal.models.layers.decoder_layer import DecoderLayer, LayerSpec
from shoal.models.layers.experts import ParallelExperts
from shoal.models.layers.mtp import MtpLayer
from shoal.models.layers.pooler import Pooler
from shoal.models.layers.recurrent import StatefulLayer
from shoal.models.layers.stage_boundary import HandOver, SparePages, StageEnd
from shoal.models.vision.contexts import with_bidirectional_images, with_token_id
from shoal.models.vision.encoder import VisionEncoder
from shoal.models.vision.registry import build_encoder
from shoal.models.weight_slots import Slot

# Plug-ins import the first three from here.
__all__ = ["Family", "usual_attention", "usual_feed_forward", "Model", "build_model"]  # noqa: RUF022

_NO_LAYER = 1 << 20  # the number of a cache that no layer reads


class Model(ABC):
    """One worker's part of a model."""

    def __init__(self, architecture: Architecture, build: LayerBuilder) -> None:
        self.config, self.kernels, self.hooks = architecture.config, build.kernels, build.hooks
        self.collectives, self.real_tokens = build.collectives, build.real_tokens
        self.tallies, self.spread = build.tallies, build.spread
        self.matrices = build.matrices  # whose slots a weight update fills again
        self.adapters = build.adapters
        self.pooler: Pooler | None = None
        self.vision: VisionEncoder | None = None
        self.mixers: dict[int, Any] = {}  # those that have a cache, by its number
        self._cache_groups: list[CacheSpec] | None = None  # if they aren't of its own choosing
        self.is_eager = False  # if so, no step is recorded or replayed
        self._can_record = architecture.family.only_calls_kernels or not architecture.has_own_layers

    @property
    def can_record(self) -> bool:
        return self._can_record and not (self.hooks or self.is_eager)

    @property
    def has_graphs(self) -> bool:
        return self.kernels.captures_graphs and self.can_record

    @property
    def vision_slots(self) -> list[Slot]:
        """They aren't among those of `matrices`, since a checkpoint or an update may lack them."""
        return self.vision.matrices.slots if self.vision else []

    @property
    def cache_layout(self) -> CacheLayout:
        caches = {index: mixer.cache for index, mixer in self.mixers.items()}
        return CacheLayout.of(caches, self._cache_groups)

    def join_pipeline(self, whole: "Model") -> None:
        """Make it a part of the `whole` model, whose adapters and page tables all stages get."""
        if self.adapters and whole.adapters:
            self.adapters.elsewhere = whole.adapters.modules - self.adapters.modules

    def new_cache(self, pages: int, page_size: int) -> list[KVPages]:
        """The buffers of `cache_layout`."""
        if (layout := self.cache_layout).holds_rows:
            return [self.kernels.new_row_pages(pages, page_size, *layout.buffers[0].shape)]
        makers: dict[int, Any] = {}  # the first layer in each is the one that has its shape
        for layer, place in layout.places.items():
            makers.setdefault(place.buffer, self.mixers[layer])
        return [mixer.new_pages(pages, page_size) for mixer in makers.values()]

    def layer_caches(self, buffers: list[KVPages]) -> list[tuple[int, Any, int]]:
        """Each layer that has a cache, with its part of the buffers and its page table's number."""
        found = []
        for layer, place in self.cache_layout.places.items():
            spec, buffer = self.mixers[layer].cache, buffers[place.buffer]
            own: KVPages | RowPages | StatePages = buffer
            if isinstance(spec, StateSpec):
                own = _as_state(buffer).after(place.offset)
            elif spec.rows:
                own = buffer.rows_within(place.offset, *spec.shape, *spec.rows)
            elif spec.packs:
                own = buffer.within(place.offset, place.first_head, *spec.shape[1:])
            found.append((layer, own, place.group))
        return found

    @abstractmethod
    def __call__(self, context: ForwardContext) -> Tensor:
        """A row for each token: its final hidden state, or what the next stage needs."""

    @abstractmethod
    def draft(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        """The MTP layer's hidden states, from those of the tokens before the context's."""

    def replay(self, context: ForwardContext) -> Tensor:
        """As `StatefulLayer.replay`. It has no result, and returns the token ids."""
        for mixer in self.mixers.values():
            if isinstance(mixer, StatefulLayer):
                mixer.replay(context)
        return context.token_ids

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole on rank 0. Another rank gets only its shard, and an expert actor no columns."""
        return hidden


class ExpertShard(Model):
    """An expert actor's part: some of the experts of each of its stage's layers."""

    def __init__(self, architecture: Architecture, build: LayerBuilder) -> None:
        super().__init__(architecture, build)
        config = self.config
        assert config.experts
        own = config.experts.layers & set(build.parallel.layers or config.experts.layers)
        layers = {index: ParallelExperts(config, build, index) for index in sorted(own)}
        self.mtp = [layers.pop(index) for index in {config.num_hidden_layers} & set(layers)]
        self.layers = list(layers.values())

    def __call__(self, context: ForwardContext) -> Tensor:
        return self._serve(self.layers, context)

    def draft(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        return self._serve(self.mtp, context)

    def _serve(self, layers: list[ParallelExperts], context: ForwardContext) -> Tensor:
        for layer in layers:
            layer.serve(len(context.token_ids))
        return self.kernels.empty(torch.float32, len(context.token_ids), 0)


class Stage(Model):
    """A rank's part of a run of layers. Every rank has the whole residual stream."""

    received: Tensor  # [the most tokens, `HandOver.width`], which the worker fills for each step

    def __init__(self, architecture: Architecture, build: LayerBuilder) -> None:
        super().__init__(architecture, build)
        config, parallel, layers = self.config, build.parallel, architecture.layers
        self._images, self.hand_over = architecture.vision, HandOver(config, build.kernels)
        self._add_entry(architecture, build)
        self.blocks: list[DecoderLayer] = []
        self.block_weights: list[list[Weight]] = []
        for index in parallel.layers or range(len(layers)):
            first, spec = len(build.matrices.weights), _for_rank(layers[index], build)
            self.blocks.append(self._adopt(spec.build(config, build, index), build))
            self.block_weights.append(build.matrices.weights[first:])
        self.norm = layers[0].form.exit(config, build) if parallel.is_last_stage else None
        if not self.norm:
            last = self.blocks[-1]
            last.after_block = StageEnd(last.after_block.name, last.after_block.handles)

    def join_pipeline(self, whole: Model) -> None:
        super().join_pipeline(whole)
        layout, caches = whole.cache_layout, [mixer.cache for mixer in self.mixers.values()]
        self._cache_groups = layout.groups
        if layout.groups and all(isinstance(cache, StateSpec) for cache in caches):
            state_values = sum(cache.values for cache in caches)
            self.mixers[_NO_LAYER] = SparePages(self.kernels, layout, state_values)

    def __call__(self, context: ForwardContext) -> Tensor:
        rows = self.received[: len(context.token_ids)]
        return self._run_layers(*self.hand_over.unpack(rows, context))

    def draft(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _add_entry(self, architecture: Architecture, build: LayerBuilder) -> None:
        """What comes before the layers. A later stage has nothing there."""

    def _adopt(self, block: DecoderLayer, build: LayerBuilder) -> DecoderLayer:
        self.mixers |= block.cached_layers()
        if build.parallel.dp_attention and block.token_mixer:
            block.token_mixer = DataParallelMixer(block.token_mixer, self.config, build)
        return block

    def _run_layers(self, residual: Tensor, context: ForwardContext) -> Tensor:
        if not isinstance(context, DataParallelContext):
            context = self._for_attention(context)
        elif context.own:
            context = replace(context, own=self._for_attention(context.own))
        update = None
        for block in self.blocks:
            update = block(residual, update, context)
        return self.norm(residual, update) if self.norm else self.hand_over.pack(residual, context)

    def _for_attention(self, context: ForwardContext) -> ForwardContext:
        if not (context.images and self._images and self._images.is_bidirectional):
            return context
        windows = context.caches.keys() & set(self.config.windows or ())
        return with_bidirectional_images(self.kernels, context, windows) if windows else context


class Decoder(Stage):
    """A rank's part of a whole model, or of its first stage: with the embedding and the LM head."""

    def __init__(self, architecture: Architecture, build: LayerBuilder) -> None:
        super().__init__(architecture, build)
        config = self.config
        self.mtp = architecture.mtp and MtpLayer(_for_rank(architecture.mtp, build), config, build)
        if self.mtp:
            self._adopt(self.mtp.block, build)
        self.head = self.embedding
        if self._has_head:
            self.head = build.head("lm_head", self.vocabulary, config.hidden_size)
        self.after_head = build.hooks.point("lm_head")
        if architecture.pooling:
            self.pooler = Pooler(architecture.pooling, config, build)
        if architecture.vision:
            self.vision = build_encoder(architecture.vision, build)

    def __call__(self, context: ForwardContext) -> Tensor:
        embeddings = self.after_embedding(self._embed(context))
        if context.images:
            context = self._place_images(embeddings, context)
        return self._run_layers(*self.entry(embeddings, context))

    def draft(self, context: ForwardContext, hidden: Tensor) -> Tensor:
        assert self.mtp
        return self.mtp(self._embed(context), hidden, context)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.kernels.logits(hidden, self.head)
        if cap := self.config.logit_soft_cap:
            self.kernels.activate(own, Activation.TANH, inner=1 / cap, outer=cap, out=own)
        self.after_head(own)
        if not self.vocabulary.is_split:
            return own
        return self.collectives.join_columns(own, self.vocabulary.sizes, everywhere=False)

    def _add_entry(self, architecture: Architecture, build: LayerBuilder) -> None:
        config = self.config
        self.vocabulary = build.share(config.vocab_size)
        # Of a tied pair, some quantisers keep only the head.
        has_own = (
            build.has("model.embed_tokens.weight", usually=True) or not config.tie_word_embeddings
        )
        has_head = not config.tie_word_embeddings
        if config.trusts_tensors and has_own:
            has_head = build.has("lm_head.weight", usually=has_head)
        generates = "generate" in architecture.tasks(is_bare=build.is_bare)
        self._has_head = has_head and generates
        table = (
            "model.embed_tokens" if has_own else "lm_head",
            self.vocabulary,
            config.hidden_size,
        )
        rounded = None if has_head or not generates else build.matrices.rounded_head(*table)
        self.embedding = rounded or build.matrices.embedding(*table)
        self.after_embedding = build.hooks.point("model.embed_tokens")
        self.entry = architecture.layers[0].form.entry(config, build)

    def _embed(self, context: ForwardContext) -> Tensor:
        scale, first = self.config.embedding_scale, self.vocabulary.own.start
        embeddings = self.kernels.embed(context.token_ids, self.embedding, scale, first)
        if self.vocabulary.is_split:
            self.collectives.all_reduce(embeddings)
        return embeddings

    def _place_images(self, embeddings: Tensor, context: ForwardContext) -> ForwardContext:
        """Overwrites their tokens' embeddings, and returns the context that the layers see."""
        assert self.vision
        for first, rows in context.images:
            self.kernels.activate(rows, out=embeddings[first : first + len(rows)])
        if (token_id := self.vision.config.token_id) is not None:
            context = with_token_id(self.kernels, context, token_id)
        return context


def _for_rank(spec: LayerSpec, build: LayerBuilder) -> LayerSpec:
    return with_whole_mixer(spec) if build.parallel.dp_attention else spec


def _as_state(buffer: KVPages) -> StatePages:
    assert buffer.memory is not None
    if buffer.memory[0, 0].nbytes % 4:
        raise ShoalError("page_size must be a multiple of 4, for this model's recurrent state")
    return StatePages(buffer.memory.view(torch.float32))


def build_model(architecture: Architecture, build: LayerBuilder) -> Model:
    if not build.parallel.is_rank:
        return ExpertShard(architecture, build)
    return (Stage if build.parallel.stage else Decoder)(architecture, build)
