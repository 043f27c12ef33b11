"""A mixture of experts, apart from its matmuls: choosing, sorting by expert, and adding up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.kernels.arguments import Dispatch, Routing
from shoal.kernels.triton.chip import early_launch, wait_for_inputs
from shoal.kernels.triton.states import softplus

_BLOCK = 1024


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, routing.chosen)
    ids = torch.empty_like(weights, dtype=torch.int32)
    size = experts // routing.groups
    _route[(tokens,)](
        *(logits, routing.bias, routing.gains, ids, weights, float(routing.scale)),
        CHOSEN=routing.chosen,
        SCORING=_scoring(routing),
        NORMALISES=routing.normalises,
        GROUPS=routing.groups,
        KEPT_GROUPS=routing.kept_groups,
        JUDGES=routing.judges,
        SIZE=size,
        PADDED_GROUPS=triton.next_power_of_2(routing.groups),
        PADDED_SIZE=triton.next_power_of_2(size),
        num_warps=1,
        **early_launch(),
    )
    return ids, weights


def route_by_token(
    logits: Tensor, routing: Routing, token_ids: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, routing.chosen)
    ids = torch.empty_like(weights, dtype=torch.int32)
    _route_by_token[(tokens,)](
        *(logits, token_ids, table, routing.gains, ids, weights, float(routing.scale)),
        *(_scoring(routing), routing.normalises, experts, routing.chosen),
        *map(triton.next_power_of_2, (experts, routing.chosen)),
        num_warps=1,
        **early_launch(),
    )
    return ids, weights


def _scoring(routing: Routing) -> str:
    if routing.is_root_softplus:
        return "root softplus"
    return "sigmoid" if routing.is_sigmoid else "softmax"


def tally(
    logits: Tensor, ids: Tensor, routing: Routing, real_tokens: Tensor, totals: Tensor
) -> None:
    tokens, experts = logits.shape
    sizes = (experts, routing.chosen, triton.next_power_of_2(experts))
    _tally[(tokens,)](
        logits, ids, real_tokens, totals, _scoring(routing), *sizes, num_warps=1, **early_launch()
    )


def look_up(ids: Tensor, table: Tensor) -> Tensor:
    out, choices = torch.empty_like(ids), ids.numel()
    sizes = (ids.shape[1], table.shape[1], _BLOCK)
    _look_up[(triton.cdiv(choices, _BLOCK),)](ids, table, out, choices, *sizes)
    return out


def dispatch(x: Tensor, ids: Tensor, experts: int) -> Dispatch:
    choices, width = ids.numel(), x.shape[1]
    out = Dispatch(x.new_empty(choices, width), ids.new_empty(experts + 1), torch.empty_like(ids))
    _sort_choices[(experts + 1,)](ids, out.starts, out.places, choices, _BLOCK, **early_launch())
    _spread[choices, triton.cdiv(width, _BLOCK)](
        x, ids, out.places, out.rows, experts, ids.shape[1], width, _BLOCK, **early_launch()
    )
    return out


def combine(
    rows: Tensor,
    places: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    starts: Tensor | None = None,
) -> Tensor:
    """With `starts`, the rows after the last expert's are not read."""
    (tokens, chosen), width = places.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _BLOCK))
    sizes = (0 if starts is None else len(starts) - 1, chosen, width, _BLOCK)
    _combine[grid](rows, places, weights, shared, starts, out, *sizes, **early_launch())
    return out


@triton.jit
def _best(values: tl.tensor, ids: tl.tensor, is_open: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the COUNT largest of the open values, in each row. The lowest id wins a tie."""
    values = tl.where(values == values, values, float("-inf"))  # so that a NaN still chooses
    left = is_open
    for _ in range(COUNT):
        peak = tl.max(tl.where(left, values, float("-inf")), 1, keep_dims=True)
        left &= ids != tl.min(tl.where(left & (values == peak), ids, 1 << 30), 1, keep_dims=True)
    return is_open & ~left


@triton.jit
def _scores(x: tl.tensor, every: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Of some of a token's logits. A softmax's have yet to be divided by the sum of `every`'s."""
    if SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    elif SCORING == "root softplus":
        scores = tl.sqrt(softplus(x))
    else:
        scores = tl.exp(x - tl.max(every))
    return scores


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    CHOSEN: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALISES: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    JUDGES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_GROUPS * PADDED_SIZE)[None, :]
    expert = place // PADDED_SIZE * SIZE + place % PADDED_SIZE
    is_open = (place // PADDED_SIZE < GROUPS) & (place % PADDED_SIZE < SIZE)
    x = tl.load(logits + token * (GROUPS * SIZE) + expert, is_open, other=float("-inf"))
    scores = _scores(x, x, SCORING)
    if SCORING == "softmax":
        scores /= tl.sum(scores)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + expert, is_open, other=0.0)

    if GROUPS > 1:
        runs = tl.reshape(ranks, PADDED_GROUPS, PADDED_SIZE)
        members = tl.reshape(is_open, PADDED_GROUPS, PADDED_SIZE)
        group = tl.arange(0, PADDED_GROUPS)[None, :]
        judges = _best(runs, tl.reshape(place, PADDED_GROUPS, PADDED_SIZE), members, JUDGES)
        kept = _best(
            tl.sum(tl.where(judges, runs, 0.0), 1)[None, :], group, group < GROUPS, KEPT_GROUPS
        )
        is_open = tl.reshape(
            members & tl.reshape(kept, PADDED_GROUPS, 1), 1, PADDED_GROUPS * PADDED_SIZE
        )

    is_chosen = _best(ranks, place, is_open, CHOSEN)
    if NORMALISES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if gains is not None:
        scores *= tl.load(gains + expert, is_chosen, other=0.0)
    offsets = token * CHOSEN + tl.cumsum(is_chosen.to(tl.int32), 1) - 1
    tl.store(ids + offsets, expert, is_chosen)
    tl.store(weights + offsets, scores * scale, is_chosen)


@triton.jit
def _route_by_token(
    logits: tl.tensor,
    token_ids: tl.tensor,
    table: tl.tensor,
    gains: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    SCORING: tl.constexpr,
    NORMALISES: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_CHOSEN: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_EXPERTS)
    own, choice = logits + token * EXPERTS, tl.arange(0, PADDED_CHOSEN)
    every, is_chosen = tl.load(own + each, each < EXPERTS, other=float("-inf")), choice < CHOSEN
    expert = tl.load(table + tl.load(token_ids + token) * CHOSEN + choice, is_chosen, other=0)
    scores = tl.where(is_chosen, _scores(tl.load(own + expert), every, SCORING), 0.0)
    if SCORING == "softmax":
        scores /= tl.sum(_scores(every, every, SCORING))
    if NORMALISES:
        scores /= tl.sum(scores) + 1e-20
    if gains is not None:
        scores *= tl.load(gains + expert)
    tl.store(ids + token * CHOSEN + choice, expert, is_chosen)
    tl.store(weights + token * CHOSEN + choice, scores * scale, is_chosen)


@triton.jit
def _tally(
    logits: tl.tensor,
    ids: tl.tensor,
    real_tokens: tl.tensor,
    totals: tl.tensor,
    SCORING: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if token < tl.load(real_tokens):
        x = tl.load(logits + token * EXPERTS + each, each < EXPERTS, other=float("-inf"))
        scores = _scores(x, x, SCORING)
        tl.atomic_add(totals + EXPERTS + each, scores / tl.sum(scores), each < EXPERTS, "relaxed")
        chosen = tl.load(ids + token * CHOSEN + each, each < CHOSEN, other=0)
        tl.atomic_add(totals + chosen, 1.0, each < CHOSEN, "relaxed")


@triton.jit(do_not_specialize=["choices"])
def _look_up(
    ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    choices: tl.tensor,
    CHOSEN: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = table + tl.load(ids + each, each < choices, other=0) * TURNS
    tl.store(out + each, tl.load(row + each // CHOSEN % TURNS), each < choices)


@triton.jit(do_not_specialize=["choices"])
def _sort_choices(
    ids: tl.tensor, starts: tl.tensor, places: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program counts the choices of all earlier experts, then numbers its own from there."""
    wait_for_inputs()
    expert, row = tl.program_id(0), 0
    for first in range(0, choices, BLOCK):
        each = first + tl.arange(0, BLOCK)
        row += tl.sum((tl.load(ids + each, each < choices, other=expert) < expert).to(tl.int32))
    tl.store(starts + expert, row)
    for first in range(0, choices, BLOCK):
        each = first + tl.arange(0, BLOCK)
        is_own = tl.load(ids + each, each < choices, other=-1) == expert
        tl.store(places + each, row + tl.cumsum(is_own.to(tl.int32), 0) - 1, is_own)
        row += tl.sum(is_own.to(tl.int32))


@triton.jit
def _spread(
    x: tl.tensor,
    ids: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    choice, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_sent = (tl.load(ids + choice) < EXPERTS) & (columns < WIDTH)
    values = tl.load(x + choice // CHOSEN * WIDTH + columns, is_sent)
    tl.store(rows + tl.load(places + choice).to(tl.int64) * WIDTH + columns, values, is_sent)


@triton.jit
def _combine(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    if shared is not None:
        total += tl.load(shared + token * WIDTH + columns, inside).to(tl.float32)
    for choice in tl.static_range(CHOSEN):
        place, is_read = tl.load(places + token * CHOSEN + choice), inside
        if starts is not None:
            is_read &= place < tl.load(starts + EXPERTS)
        row = tl.load(rows + place.to(tl.int64) * WIDTH + columns, is_read, other=0.0)
        total += tl.load(weights + token * CHOSEN + choice) * row.to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)
