"""The arithmetic that a model's attention does on one rank, for estimating a step's time."""

from typing import NamedTuple

from shoal.models.config import ModelConfig


class AttentionWork(NamedTuple):
    """In floating-point operations, over all layers."""

    per_token: float  # at most, whatever its context
    per_pair: float  # more, for each position in that context


def attention_work(model: ModelConfig, tp: int) -> AttentionWork:
    # A latent query is as wide as the whole cached key.
    width = model.latent.rank + model.rotary_dim if model.latent else model.head_dim
    per_row, layers = 4 * model.num_attention_heads * width / tp, model.num_hidden_layers
    if not (indexer := model.indexer):
        return AttentionWork(
            0, per_row * (layers - len(model.recurrent.layers if model.recurrent else ()))
        )
    per_key = 2 * indexer.heads * indexer.width  # every rank scores them all
    if not (compressed := model.compressed):
        selecting = layers - len(indexer.shared_layers)
        return AttentionWork(per_row * layers * indexer.count, per_key * selecting)
    kinds = compressed.layers.values()
    rows = layers * compressed.window + sum(indexer.count for each in kinds if each.is_sparse)
    per_pair = sum((per_key if each.is_sparse else per_row) / each.ratio for each in kinds)
    return AttentionWork(per_row * rows, max(per_pair, 1))
