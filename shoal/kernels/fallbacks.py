"""Moving one operation of an accelerator's kernel set to its next choice."""

from collections.abc import Mapping
from typing import NamedTuple

from shoal.kernels.base import Kernels
from shoal.kernels.reference import ReferenceKernels

GRAPHS = "graphs"  # falls back as an operation does, to eager steps


class Operation(NamedTuple):
    """Methods of `Kernels` that move together, since one takes what another gives."""

    methods: tuple[str, ...]
    # Whether graphs can stay on with the reference: it is outside them, or never meets the host.
    keeps_graphs: bool = False
    # Before the reference: "triton" is the exact set's, which calls no cuBLAS.
    first_choices: tuple[str, ...] = ()


_ATTENTION = ("rotate_and_store", "store_latent", "store_index_keys", "select_blocks", "attention")
_GATES = ("swiglu", "geglu", "clamped_swiglu", "limited_swiglu")

# The slowest to check come first.
OPERATIONS = {
    "attention": Operation((*_ATTENTION, "sparse_attention", "linear_by_head")),
    "latent_prefill": Operation(("latent_attention",), first_choices=("absorbed",)),
    "linear": Operation(("linear",), first_choices=("triton",)),
    "experts": Operation(("dispatch", "grouped_linear", "combine", "combine_held")),
    "sample": Operation(("sample",), keeps_graphs=True),
    "logits": Operation(("logits",), first_choices=("triton",)),
    "encoder_attention": Operation(("encoder_attention",)),
    "lora": Operation(("add_lora",)),
    "select_rows": Operation(("select_rows",)),
    "compress": Operation(("compress",)),
    "rows": Operation(("rotate", "store_rows")),
    "streams": Operation(("collapse_streams", "expand_streams"), keeps_graphs=True),
    "scan": Operation(("scan",)),
    "short_conv": Operation(("short_conv",)),
    "hash_ngrams": Operation(("hash_ngrams",)),
    "route": Operation(("route", "route_by_token", "tally", "look_up")),
    "activation": Operation((*_GATES, "_activate"), keeps_graphs=True),
    "norm": Operation(("add_rms_norm", "add_layer_norm"), keeps_graphs=True),
    "logprobs": Operation(("log_softmax", "top_k"), keeps_graphs=True),
    "penalise": Operation(("penalise",), keeps_graphs=True),
    "embed": Operation(("embed",), keeps_graphs=True),
}


def next_choices(kernels: Kernels, operation: str) -> tuple[str, ...]:
    """After the usual one, best first. Exact kernels have none that is exact."""
    if operation == GRAPHS:
        return ("eager",)
    if kernels.is_exact:
        return ()
    return (*OPERATIONS[operation].first_choices, "reference")


def stops_graphs(fallbacks: Mapping[str, str]) -> bool:
    in_reference = (OPERATIONS[name] for name, choice in fallbacks.items() if choice == "reference")
    return GRAPHS in fallbacks or not all(each.keeps_graphs for each in in_reference)


def fall_back(kernels: Kernels, fallbacks: Mapping[str, str]) -> None:
    """Give each of these operations to its choice. Do so before a model is built on the kernels."""
    kernels.captures_graphs &= not stops_graphs(fallbacks)
    if fallbacks.keys() & {"attention", "latent_prefill"}:
        kernels.expansion_bytes = 0  # a step that expands would still call Triton's attention
    kernels.fallbacks |= {name: choice for name, choice in fallbacks.items() if name != GRAPHS}
    for name, choice in fallbacks.items():
        if choice in ("triton", "reference"):
            other = _kernels_of(choice, kernels)
            for method in OPERATIONS[name].methods:
                setattr(kernels, method, getattr(other, method))


def _kernels_of(choice: str, like: Kernels) -> Kernels:
    if choice == "reference":
        return ReferenceKernels(like.platform, like.dtype)
    from shoal.kernels.triton.chip import Chip
    from shoal.kernels.triton.kernels import TritonKernels

    return TritonKernels(
        like.platform, Chip.of(like.platform), like.dtype, exact=True, graphs=False
    )
