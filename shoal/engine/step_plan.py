"""One step: as the scheduler sees it, and as it is sent to the workers."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple, Self

from shoal.engine.lora_slots import NO_LORA
from shoal.engine.messages import Image
from shoal.kvstore.page_table import PageRun

SCORED_ROWS = 64  # a prompt's logits are taken this many rows at a time, to bound memory
MOST_DRAFT_TOKENS = 32  # in a step

# A replay has recurrent layers take in a token that was tentative in the last step. A draft pass
# runs only the MTP layer.
Mode = Literal["step", "replay", "draft"]
ImageLayout = tuple[tuple[int, int, int], ...]  # each one's first token, height and width


class ImageRun(NamedTuple):
    """The `count` tokens from `place` in a chunk, which are an image's from its `first` on."""

    key: bytes  # of the image's embeddings
    place: int
    first: int
    count: int  # type: ignore[assignment]


class ChunkImages(NamedTuple):
    """What a chunk has of its sequence's images, which may all lie before it or after it."""

    runs: list[ImageRun]
    cost: float  # of encoding those that aren't cached, in tokens
    layout: ImageLayout  # only with multimodal RoPE


class EncoderPlan(NamedTuple):
    """The images to encode before a step, by key, and the keys whose embeddings are still kept."""

    new: dict[bytes, Image]
    kept: set[bytes]
    cost: float  # in tokens


@dataclass(slots=True)  # not frozen, which would double the time to make one
class Chunk:
    """One sequence's part in a step: `token_ids`, at the positions from `start`.

    A negative id is a placeholder: ~i means the i-th token that the previous step samples, or the
    i-th of this step's `DraftSamples`.
    """

    request_id: str
    row: int
    start: int
    end: int
    token_ids: list[int]
    new_pages: tuple[PageRun, ...]
    scored: range  # the positions whose logits give the next prompt token's logprob
    samples: bool  # whether the last position's logits give a new token
    is_last: bool  # whether the answer then has its full length
    pools: bool = False  # whether its hidden states give the answer
    token_types: bytes = b""
    images: ChunkImages | None = None
    lora_slot: int = NO_LORA


@dataclass(frozen=True)
class StepPlan:
    """What workers need to run a step. They keep each sequence's page table, so only changes come.

    A sequence's row is its own until it stops running. The next one there writes over it.
    """

    rows: list[int]
    starts: list[int]
    counts: list[int]  # of each sequence's tokens
    token_ids: list[int]
    new_pages: list[tuple[int, ...]] = field(default_factory=list)  # (row, group, first, *pages)
    logit_rows: list[list[int]] = field(default_factory=list)  # the tokens for each logits tensor
    # The sequences, by their place here, that leave their recurrent state as it was.
    tentative: list[int] = field(default_factory=list)
    mode: Mode = "step"
    pooled: list[tuple[int, int]] = field(default_factory=list)  # each one's first row, and its end
    token_types: bytes = b""
    images: dict[int, ChunkImages] = field(default_factory=dict)  # by the sequence's place here
    lora_slots: list[int] = field(default_factory=list)  # each sequence's, if any has an adapter

    @classmethod
    def of(cls, chunks: list[Chunk], logit_rows: list[list[int]], mode: Mode = "step") -> Self:
        counts = [chunk.end - chunk.start for chunk in chunks]
        ends = zip(chunks, accumulate(counts), strict=True)
        slots = [chunk.lora_slot for chunk in chunks]
        return cls(
            [chunk.row for chunk in chunks],
            [chunk.start for chunk in chunks],
            counts,
            [token for chunk in chunks for token in chunk.token_ids],
            [(c.row, run.group, run.first, *run.pages) for c in chunks for run in c.new_pages],
            logit_rows,
            mode=mode,
            pooled=[(end - len(chunk.token_ids), end) for chunk, end in ends if chunk.pools],
            token_types=b"".join([chunk.token_types for chunk in chunks]),
            images={index: chunk.images for index, chunk in enumerate(chunks) if chunk.images},
            lora_slots=slots if slots.count(NO_LORA) < len(slots) else [],
        )

    @property
    def has_loras(self) -> bool:
        """Adapters change neither the MTP layer nor the inputs that a replay takes."""
        return self.mode == "step" and bool(self.lora_slots)

    @property
    def has_image_tokens(self) -> bool:
        """A draft pass takes them for text."""
        return self.mode == "step" and any(each.runs for each in self.images.values())

    @property
    def only_decodes(self) -> bool:
        return len(self.token_ids) == len(self.rows) and 0 not in self.counts

    @property
    def decodes(self) -> int:
        """How many of the first sequences have one token each."""
        return next((i for i, count in enumerate(self.counts) if count > 1), len(self.counts))


def rows_to_sample(chunks: list[Chunk]) -> list[list[int]]:
    """The logits that `Sampler` reads, in order: pieces of each scored prompt, then last tokens."""
    pieces, last_rows = list[list[int]](), []
    for chunk, end in zip(chunks, accumulate([c.end - c.start for c in chunks]), strict=True):
        if chunk.scored:
            rows = [end - chunk.end + position for position in chunk.scored]
            pieces += [rows[i : i + SCORED_ROWS] for i in range(0, len(rows), SCORED_ROWS)]
        if chunk.samples:
            last_rows.append(end - 1)
    return [*pieces, last_rows] if last_rows else pieces
