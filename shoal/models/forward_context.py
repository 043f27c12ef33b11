"""What a forward pass gives every layer, beside its input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shoal.kernels import Batch


@dataclass(frozen=True)
class ForwardContext:
    """One step's tokens, and where each layer finds its part of the KV cache."""

    token_ids: Tensor  # [tokens] in int32
    # By layer: its `KVPages` or `StatePages`, and the positions and page table of its cache group.
    caches: Mapping[int, tuple[Any, Batch]]
    # In a step, the tokens whose inputs recurrent layers keep. In a replay, places among those.
    kept_tokens: Tensor | None = None
    layer_inputs: Tensor | None = None  # [tokens, layers, width]: Gemma's per-layer embeddings
    # For an encoder, which has no cache: where its tokens lie, and each one's type in int32.
    batch: Batch | None = None
    token_types: Tensor | None = None
    # Runs of tokens that stand for an image: the first one's row, and [rows, hidden] in fp32.
    images: Sequence[tuple[int, Tensor]] = ()
    # With multimodal RoPE, in int32: [tokens], or in a step that has images [3, tokens].
    rope_positions: Tensor | None = None
    # The latest indexer's selection, [tokens, count] in int32, for the layers that have none.
    selected_rows: list[Tensor] = field(default_factory=list)
