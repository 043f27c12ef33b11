"""What the decoder needs to know about a model, whatever its family calls it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from pydantic import PositiveFloat, PositiveInt

from shoal.kernels import Routing
from shoal.models.keys import Keys
from shoal.models.rope import Rope


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A head's query and key have a plain part and a rotary part."""

    rank: int
    query_rank: int | None  # None if queries are projected in one step
    plain_dim: int
    rotary_dim: int
    value_dim: int
    is_interleaved: bool


@dataclass(frozen=True)
class LightningIndexer:
    """DeepSeek's indexer, which selects the cached rows that each token attends to."""

    heads: int
    width: int
    count: int  # of the rows that it selects
    is_interleaved: bool = False  # its RoPE
    shared_layers: frozenset[int] = frozenset()  # these have none, and take the last selection


class Compression(NamedTuple):
    """How one layer compresses its cache."""

    ratio: int  # of positions to rows
    is_sparse: bool  # if so, its runs overlap, and an indexer selects among them


@dataclass(frozen=True)
class Compressed:
    """DeepSeek-V4's attention: one shared head in a window, and in most layers compressed rows."""

    window: int
    query_rank: int
    output_groups: int  # of heads, each with its own first output projection
    output_rank: int  # of each group
    layers: Mapping[int, Compression]
    rope: Rope  # of those layers


@dataclass(frozen=True)
class Manifold:
    """Manifold-constrained hyper-connections: a residual of several streams, mixed by Sinkhorn."""

    streams: int
    iterations: int
    epsilon: float


@dataclass(frozen=True)
class Recurrent:
    """A hybrid's recurrent layers. Each head's state is [key_dim, value_dim]."""

    layers: frozenset[int]
    heads: int
    key_heads: int  # whose queries and keys the heads share
    key_dim: int
    value_dim: int
    taps: int  # of the short convolution
    has_bias: bool = False  # on its projections
    has_conv_bias: bool = False


@dataclass(frozen=True)
class Ngrams:
    """Tables of hashed n-grams, which some layers add to the residual streams."""

    layers: tuple[int, ...]
    size: int  # of the longest
    heads_each: int  # for each length from 2 up
    least_rows: int  # of a head
    row_multiple: int  # that a table is padded to
    pieces: int  # that it is stored in
    width: int  # of all heads' rows together
    taps: int
    end_id: int


@dataclass(frozen=True)
class Streams:
    """A residual of several streams, and the rank of the projections that mix them."""

    count: int
    rank: int
    ngrams: Ngrams | None = None


@dataclass(frozen=True)
class Encoder:
    """What an encoder adds to each token's embedding: those of its position and its type."""

    token_types: int
    first_position: int = 0  # the row of the table that a sequence begins at


class Clamp(NamedTuple):
    """The settings of `Kernels.clamped_swiglu`."""

    alpha: float
    limit: float


class Limit(NamedTuple):
    """The setting of `Kernels.limited_swiglu`."""

    limit: float


Nonlinearity = Literal["silu", "gelu", "relu2", "erf_gelu"] | Clamp | Limit


@dataclass(frozen=True)
class Experts:
    """A model's mixtures of experts: their sizes, their routing, and their tensors' names."""

    count: int
    width: int
    routing: Routing
    layers: frozenset[int]  # the others have a dense MLP
    shared_width: int = 0
    has_shared_gate: bool = False
    has_routing_bias: bool = False  # which affects only the choice
    has_biases: bool = False  # on the router and on the experts' matmuls
    has_gains: bool = False  # one for each expert's weight
    latent_width: int | None = None  # that tokens are narrowed to, for the experts
    hash_layers: frozenset[int] = frozenset()  # in which a table chooses by the token's id
    # Names in a checkpoint. The last three are for one that stacks its experts in two tensors.
    block: str = "mlp"
    router: str = "gate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    is_stacked: bool = False  # as published
    is_transposed: bool = False


@dataclass(frozen=True)
class ModelConfig:
    """A model's sizes and settings. The first are Llama's, and the rest are families' own."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope: Rope

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    trusts_tensors: bool = False  # for the QKV bias and the head, over the fields above
    has_qk_norm: bool = False
    norm_offset: float = 0  # added to the stored weight of every norm
    windows: Mapping[int, int] = field(default_factory=dict)  # by layer; the rest see everything
    attention_scale: float | None = None  # by default, 1 / sqrt(head_dim)
    embedding_scale: float = 1
    attention_soft_cap: float | None = None
    activation: Nonlinearity = "silu"
    residual_scale: float = 1  # of each branch's output
    logit_scale: float = 1
    logit_soft_cap: float | None = None
    latent: Latent | None = None
    recurrent: Recurrent | None = None
    streams: Streams | None = None
    encoder: Encoder | None = None
    layer_inputs: tuple[int, int] | None = None  # per-layer embeddings' vocabulary and width
    has_mtp: bool = False  # a multi-token prediction layer, numbered after the others
    tensors: Mapping[str, str] = field(default_factory=dict)  # as in `Family`, which these join
    experts: Experts | None = None
    unused_prefixes: tuple[str, ...] = ()  # of tensors that a checkpoint may have, to no effect
    extras: Mapping[str, Any] = field(default_factory=dict)  # for an outside family's own layers
    indexer: LightningIndexer | None = None
    compressed: Compressed | None = None
    manifold: Manifold | None = None

    @classmethod
    def read(cls, keys: Keys) -> Self:
        """The fields that all families share."""
        hidden, heads = (keys.read(n, PositiveInt) for n in ("hidden_size", "num_attention_heads"))
        kv_heads = keys.read("num_key_value_heads", PositiveInt, heads)
        if heads % kv_heads:
            raise keys.error("num_key_value_heads", "must divide num_attention_heads")
        positions = keys.read("max_position_embeddings", PositiveInt, 2048)
        return cls(
            vocab_size=keys.read("vocab_size", PositiveInt),
            hidden_size=hidden,
            intermediate_size=keys.read("intermediate_size", PositiveInt),
            num_hidden_layers=keys.read("num_hidden_layers", PositiveInt),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=keys.read("head_dim", PositiveInt, hidden // heads),
            max_position_embeddings=positions,
            rms_norm_eps=keys.read("rms_norm_eps", PositiveFloat, 1e-6),
            tie_word_embeddings=keys.read("tie_word_embeddings", bool, False),
            rope=Rope.read(keys, positions),
        )

    @property
    def rotary_dim(self) -> int:
        return self.latent.rotary_dim if self.latent else self.rope.width(self.head_dim)

    @property
    def has_state(self) -> bool:
        """Whether any layer keeps one for each sequence."""
        return bool(self.recurrent or (self.compressed and self.compressed.layers))

    @property
    def max_positions(self) -> int:
        if self.encoder:
            return self.max_position_embeddings - self.encoder.first_position
        return max(self.max_position_embeddings, self.rope.reach)
