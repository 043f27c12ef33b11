"""What kernels are given and give back, beside tensors, weights and pages."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor

from shoal.kernels.pages import RowPages
from shoal.kernels.weights import Weight


class Activation(IntEnum):
    """A function of one value, for `Kernels.activate`."""

    IDENTITY = 0
    SIGMOID = 1
    SILU = 2
    GELU = 3  # in its tanh form
    RELU2 = 4  # ReLU, squared
    TANH = 5
    ROOT_SIGMOID = 6  # the sigmoid of the square root, which keeps its sign
    ERF_GELU = 7  # GELU in its exact form


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence. All tensors are int32.

    In a step that is padded to fit a graph, the last sequences may have no tokens.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], consecutive within a sequence
    slots: Tensor  # [tokens]: page * page_size + place, where its key and value go
    query_starts: Tensor  # [sequences + 1]: each sequence's first token, then the total
    page_table: Tensor  # [sequences, pages]; a row's unused tail is never read
    decodes: int = 0  # this many of the first sequences are known to have one token each
    # The other sequences' lengths, summed. It isn't known in a step that is recorded.
    prefill_context: int | None = None
    # [tokens]: the last position that each attends to, if some see past their own. It never falls
    # within a sequence, nor passes the sequence's last token. A window still begins where it did.
    last_seen: Tensor | None = None


@dataclass(frozen=True)
class LatentKeys:
    """How a token's compressed projection becomes its key: one part normalised, one rotated."""

    norm_weight: Tensor  # [latent] in fp32
    epsilon: float
    is_interleaved: bool  # RoPE pairs neighbours, not the two halves


@dataclass(frozen=True)
class HeadNorm:
    """An RMSNorm of each query head and each key head, before RoPE."""

    weights: Tensor  # [2, head_dim] in fp32: the queries', then the keys'
    epsilon: float
    normalises_values: bool = False  # too, with no weights


@dataclass(frozen=True)
class AttentionPattern:
    """What a query attends to: one KV head, at the `window` positions that end with its own."""

    kv_head_of: Tensor  # [heads] in int32, ascending. An uneven shard has groups of unequal size
    largest_group: int
    scale: float
    window: int | None
    sinks: Tensor | None = None  # [heads] in fp32: a score that joins the softmax, with no value
    soft_cap: float | None = None  # a score becomes cap * tanh(score / cap)
    block_size: int = 1  # of sparse attention, in positions

    @classmethod
    def of(
        cls, kv_head_of: list[int], scale: float, device: torch.device, window: int | None = None
    ) -> Self:
        table = torch.tensor(kv_head_of, dtype=torch.int32, device=device)
        return cls(table, max(Counter(kv_head_of).values()), scale, window)


@dataclass(frozen=True)
class LatentLayer:
    """What latent attention needs of its layer. The up-projections have a matrix for each head."""

    key_up: Weight  # from a query's plain part to the latent space
    value_up: Weight  # from the latent space to a value
    keys: LatentKeys
    rope: Tensor
    pattern: AttentionPattern


@dataclass(frozen=True)
class Rotation:
    """What `Kernels.rotate` does to each head: any norm, and then RoPE. Tensors are fp32."""

    rope: Tensor  # [positions, rotary]: cosines, then sines
    first: int = 0  # of the `rotary` dimensions that turn. Each keeps its place
    is_interleaved: bool = False  # RoPE pairs neighbours, not the two halves
    is_inverse: bool = False  # it turns the other way
    lag: int = 0  # a token turns as the position so many before its own does, or as the first
    gains: Tensor | None = None  # [width], for an RMSNorm
    biases: Tensor | None = None  # [width], which make that a LayerNorm
    epsilon: float = 0


class AttendedRows(NamedTuple):
    """Which of a cache's rows each token attends to. By default, all that it can see."""

    pages: RowPages
    batch: Batch  # with that cache's page table
    selected: Tensor | None = None  # only these, as `Kernels.select_rows` gives them
    window: int | None = None  # or only the last so many. Earlier pages may hold anything


@dataclass(frozen=True)
class StreamRule:
    """The parameters of a manifold-constrained hyper-connection over n streams, in fp32.

    There are n mixes for the way in, n for the way out, and n * n between the streams. After the
    last layer there are only the first n.
    """

    weight: Tensor  # [mixes, n * hidden]
    scales: Tensor  # [3], one for each kind of mix, or [1]
    biases: Tensor  # [mixes]
    norm_epsilon: float
    epsilon: float
    iterations: int  # of Sinkhorn's normalisation


@dataclass(frozen=True)
class Recurrence:
    """A recurrent layer's own parameters, in fp32. `Kernels.scan` says what each does."""

    key_head_of: Tensor  # [heads] in int32: whose query and key each head takes
    log_rates: Tensor  # [heads]
    step_bias: Tensor  # [heads], or [heads * key_dim] if each of a key's dimensions has a step
    skips: Tensor | None = None  # [heads], for Mamba-2


@dataclass(frozen=True)
class NgramHash:
    """How a token and those before it choose a row of a table, for each of several heads.

    The heads are shared evenly among the lengths from 2 up. An n-gram's hash is the exclusive or of
    its tokens times their multipliers. All tokens before an `end_id`, or the first, count as that.
    """

    multipliers: Tensor  # [longest] in int64, the latest token's first
    starts: Tensor  # [heads + 1] in int64. A head takes the hash modulo its number of rows
    end_id: int


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose experts. The lowest id wins a tie."""

    chosen: int
    is_sigmoid: bool = False  # else softmax
    bias: Tensor | None = None  # [experts] in fp32. It affects the choice, but not the weights
    # Experts lie in `groups` equal runs, of which only the best `kept_groups` are chosen from. A
    # run scores the sum of its best `judges`.
    groups: int = 1
    kept_groups: int = 1
    judges: int = 1
    normalises: bool = True  # the chosen scores, to a sum of 1
    scale: float = 1
    gains: Tensor | None = None  # [experts] in fp32, which multiply the weights too
    is_root_softplus: bool = False  # a score is sqrt(softplus(logit)), whatever `is_sigmoid` says


class Dispatch(NamedTuple):
    """A copy of each token for each of its experts, sorted by expert."""

    rows: Tensor  # [tokens * chosen, hidden]
    starts: Tensor  # [experts + 1] in int32: each expert's first row, then the total
    places: Tensor  # [tokens, chosen] in int32: the row of each choice


class SamplingRow(NamedTuple):
    """How to sample one row of logits."""

    temperature: float  # 0 for greedy
    top_k: int  # 0 for all
    top_p: float
    min_p: float
    uniform: float  # the draw, in [0, 1)


@dataclass(frozen=True)
class LoraStack:
    """One matmul's LoRA weights, with a slot for each adapter. A part is a fused projection.

    Rows of `a` and `b` past a part's rank may hold anything.
    """

    a: Tensor  # [slots, parts, most rank, inputs]
    b: Tensor  # [slots, most rank, outputs], transposed, and with the parts side by side
    ranks: Tensor  # [slots, parts] in int32. It is 0 where an adapter leaves a part as it is
    scales: Tensor  # [slots, parts] in fp32
    starts: Tensor  # [parts + 1] in int32: each part's first column, then the total
    widths: tuple[int, ...]  # the parts' columns, for the host

    def write(self, slot: int | slice, parts: slice, a: Tensor, b: Tensor, scale: float) -> None:
        """`a` is [parts, rank, inputs], and `b` is [rank, those parts' columns], for each slot."""
        (rank, width), first = b.shape[-2:], sum(self.widths[: parts.start])
        self.a[slot, parts, :rank].copy_(a)
        self.b[slot, :rank, first : first + width].copy_(b)
        self.ranks[slot, parts].fill_(rank)
        self.scales[slot, parts].fill_(scale)
