"""What each layer keeps in the KV cache, and how layers are grouped to share one pool of pages."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

_MOST_GROUPS = 12  # each adds a page table to every step
_USUAL_PAGE_SIZE = 16


class Rows(NamedTuple):
    """A cache of one fp16 row for each `ratio` positions. Past 1, it is a compressed one."""

    width: int
    ratio: int = 1

    @property
    def spacing(self) -> int:
        """The positions that have room for a row between them. A page must have a multiple."""
        return math.gcd(self.ratio, _USUAL_PAGE_SIZE)

    @property
    def token_values(self) -> int:
        return math.ceil(self.width / self.spacing)


@dataclass(frozen=True)
class CacheSpec:
    """A layer's cache that keeps every position, as full and latent attention need."""

    shape: tuple[int, ...]  # of one token's values
    index_width: int = field(default=0, kw_only=True)  # of its index key, for sparse attention
    # If set, the shape is (2, heads, width), and the layer may lie within a larger one's buffer. It
    # is how many fit there in the whole model, so that every rank groups its layers alike.
    packs: int = field(default=0, kw_only=True)
    # If one cache of a model has these, all have. They lie side by side in a single buffer.
    rows: Rows | None = field(default=None, kw_only=True)

    def first_needed(self, position: int) -> int:
        """The earliest position that the layer reads to compute this one."""
        return 0

    def tokens_to_reserve(self, length: int, computed: int, step_tokens: int) -> int:
        """The position up to which a sequence should have pages before its next step."""
        return length

    def most_pages(self, length: int, page_size: int, step_tokens: int) -> int:
        """That a sequence of up to this length holds at once."""
        return math.ceil(length / page_size)


@dataclass(frozen=True)
class SlidingWindowSpec(CacheSpec):
    """A layer's cache that keeps only the last `window` positions."""

    window: int

    def first_needed(self, position: int) -> int:
        return max(position + 1 - self.window, 0)

    def tokens_to_reserve(self, length: int, computed: int, step_tokens: int) -> int:
        return min(length, computed + step_tokens)

    def most_pages(self, length: int, page_size: int, step_tokens: int) -> int:
        span = self.window + step_tokens + page_size  # which may begin anywhere in a page
        return math.ceil(min(length, span) / page_size)


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer's cache: one state for a sequence, however long that is."""

    values: int  # in fp32


class Place(NamedTuple):
    """Where a layer's cache is. States' page table comes after those of the groups."""

    group: int
    buffer: int
    offset: int = 0  # in values: of a state, or of a token's keys among the buffer's
    first_head: int = 0  # among the buffer's scales


@dataclass(frozen=True)
class CacheLayout:
    """Layers of one kind, in groups of about one size. A page belongs to one group at a time.

    So the groups take turns on the same buffers, each with one layer in a buffer, or a few small
    ones, and a page that a sliding group frees can go to a full one. Recurrent layers are dealt out
    over the buffers too, and a sequence's state takes as many pages as it fills.
    """

    groups: list[CacheSpec]  # the kind of each, without a shape
    buffers: list[CacheSpec]  # the shape of a token in each, without a kind
    places: dict[int, Place]  # by layer
    state_values: list[int]  # in each buffer
    holds_rows: bool = False  # as `CacheSpec.rows` describes

    @classmethod
    def of(
        cls, layers: Mapping[int, CacheSpec | StateSpec], groups: list[CacheSpec] | None = None
    ) -> Self:
        """A pipeline stage is given the whole model's `groups`, since all share the page tables."""
        attending = {i: layer for i, layer in layers.items() if isinstance(layer, CacheSpec)}
        kinds = [replace(layer, shape=(), index_width=0, rows=None) for layer in attending.values()]
        counts = Counter(sorted(kinds, key=lambda kind: type(kind) is not CacheSpec))
        holds_rows = any(layer.rows for layer in attending.values())
        size = _row_group_size(attending.values()) if holds_rows else _group_size(counts)
        groups = groups or [
            kind
            for kind, count in counts.items()
            for _ in range(
                1
                if holds_rows and type(kind) is CacheSpec
                else math.ceil(count / _room(kind, size))
            )
        ]
        group_of, seen = {}, Counter[CacheSpec]()
        for kind, number in zip(kinds, attending, strict=True):
            group_of[number] = groups.index(kind) + seen[kind] % groups.count(kind)
            seen[kind] += 1
        buffers, places = (_fill_rows if holds_rows else _fill_buffers)(attending, group_of)
        filled = [0] * len(buffers)
        for number, state in layers.items():
            if isinstance(state, StateSpec):
                buffer = filled.index(min(filled))
                places[number] = Place(len(groups), buffer, filled[buffer])
                filled[buffer] += state.values
        return cls(groups, buffers, places, filled, holds_rows)

    @property
    def token_values(self) -> int:
        """The keys and values that a token has room for, while every group holds it."""
        return len(self.groups) * sum(math.prod(buffer.shape) for buffer in self.buffers)

    def token_bytes(self, value_bytes: int, is_scaled: bool) -> int:
        """With index keys, in fp16, and with an fp32 scale for each head if it `is_scaled`."""
        heads = sum(math.prod(buffer.shape[:-1]) for buffer in self.buffers)
        beside = 4 * heads * is_scaled + 2 * sum(b.index_width for b in self.buffers)
        return self.token_values * value_bytes + len(self.groups) * beside

    def state_pages(self, page_size: int, value_bytes: int) -> int:
        rooms = (math.prod(buffer.shape) * page_size * value_bytes for buffer in self.buffers)
        pairs = zip(self.state_values, rooms, strict=True)
        return max((math.ceil(4 * values / room) for values, room in pairs), default=0)


def pages_to_run(
    groups: Sequence[CacheSpec], state_pages: int, length: int, page_size: int, step_tokens: int
) -> int:
    """The most that one sequence of this length holds at once, in the average group."""
    pages = sum(kind.most_pages(length, page_size, step_tokens) for kind in groups)
    return math.ceil((pages + 2 * state_pages) / max(len(groups), 1))


def _room(kind: CacheSpec, buffers: int) -> int:
    """The layers that a group has room for."""
    return buffers * max(kind.packs, 1)


def _group_size(counts: Mapping[CacheSpec, int]) -> int:
    """In buffers: the one that wastes least, first of all in full groups, whose pages are many."""

    def cost(size: int) -> tuple[int, ...]:
        groups = {kind: math.ceil(count / _room(kind, size)) for kind, count in counts.items()}
        every, full = (
            sum(groups.values()),
            sum(n for k, n in groups.items() if type(k) is CacheSpec),
        )
        return max(every, _MOST_GROUPS), full * size, every * size, every

    return min(range(1, max(counts.values(), default=1) + 1), key=cost)


def _row_group_size(layers: Collection[CacheSpec]) -> int:
    """The sliding layers in a group: as many as fit in the room that all the others need."""
    room = sum(layer.shape[0] for layer in layers if type(layer) is CacheSpec)
    widths = [layer.shape[0] for layer in layers if type(layer) is not CacheSpec]
    fitting = room // max(widths, default=1) if room else len(widths)
    return max(fitting, math.ceil(len(widths) / (_MOST_GROUPS - 1)))


def _fill_rows(
    layers: Mapping[int, CacheSpec], group_of: Mapping[int, int]
) -> tuple[list[CacheSpec], dict[int, Place]]:
    places, filled = {}, Counter[int]()
    for number, layer in layers.items():
        places[number] = Place(group := group_of[number], 0, filled[group])
        filled[group] += layer.shape[0]
    most = max(filled.values())
    return [CacheSpec((most + most % 2,))], places  # a state's values take two each


def _fill_buffers(
    layers: Mapping[int, CacheSpec], group_of: Mapping[int, int]
) -> tuple[list[CacheSpec], dict[int, Place]]:
    """Each layer, the largest first, takes the first buffer in which its group has room for it."""
    buffers: list[CacheSpec] = []
    places: dict[int, Place] = {}
    free: dict[tuple[int, int], Place] = {}  # where a group's next layer in a buffer would begin

    def has_room(layer: CacheSpec, at: Place) -> bool:
        buffer = buffers[at.buffer]
        if not (layer.packs and buffer.packs):
            return not at.offset and (buffer.shape, buffer.index_width) == (
                layer.shape,
                layer.index_width,
            )
        (_, heads, width), (_, all_heads, whole_width) = layer.shape, buffer.shape
        return (
            at.first_head + heads <= all_heads
            and at.offset + heads * width <= all_heads * whole_width
        )

    for number, layer in sorted(layers.items(), key=lambda pair: -math.prod(pair[1].shape)):
        group = group_of[number]
        starts = (free.get((group, index), Place(group, index)) for index in range(len(buffers)))
        at = next((at for at in starts if has_room(layer, at)), Place(group, len(buffers)))
        if at.buffer == len(buffers):
            buffers.append(CacheSpec(layer.shape, index_width=layer.index_width, packs=layer.packs))
        places[number], (*_, heads, width) = at, (1, *layer.shape)
        end = at._replace(offset=at.offset + heads * width, first_head=at.first_head + heads)
        free[group, at.buffer] = end
    return buffers, places
