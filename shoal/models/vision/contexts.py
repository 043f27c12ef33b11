"""How Gemma 4's layers see a step that has images."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from shoal.kernels import Kernels
from shoal.models.forward_context import ForwardContext


def with_token_id(kernels: Kernels, context: ForwardContext, token_id: int) -> ForwardContext:
    """Every token of an image has this id."""

    def fill(ids: Tensor) -> None:
        ids.copy_(context.token_ids)
        for first, rows in context.images:
            ids[first : first + len(rows)] = token_id

    kernels.on_host(fill, ids := kernels.empty(torch.int32, len(context.token_ids)))
    return replace(context, token_ids=ids)


def with_bidirectional_images(
    kernels: Kernels, context: ForwardContext, layers: Collection[int]
) -> ForwardContext:
    """In these layers, an image's tokens see up to its end. The step must hold it whole."""
    caches = {layer: cache for layer, cache in context.caches.items() if layer in layers}
    batches = {id(batch): batch for _, batch in caches.values()}  # a group's layers share one
    positions = next(iter(batches.values())).positions

    def fill(last_seen: Tensor) -> None:
        last_seen.copy_(positions)
        for first, rows in context.images:
            last_seen[first : first + len(rows)] = positions[first + len(rows) - 1]

    kernels.on_host(fill, last_seen := kernels.empty(torch.int32, len(positions)))
    batches = {key: replace(batch, last_seen=last_seen) for key, batch in batches.items()}
    changed = {layer: (pages, batches[id(batch)]) for layer, (pages, batch) in caches.items()}
    return replace(context, caches={**context.caches, **changed})
