"""Whether a layout's workers would fit on the GPUs that the largest models are served on."""

import math
from collections.abc import Iterator, Sequence

from shoal.engine.checks.findings import Finding
from shoal.engine.kv_cache_size import GIB
from shoal.engine.parallel_plan import Footprint

_GPU_BYTES = {"H100": 79 * GIB, "H200": 139 * GIB}
_GPUS_IN_A_NODE = 8


def describe_fit(parts: Sequence[Footprint], tokens: int, utilization: float) -> Iterator[Finding]:
    """With a GPU for each worker, and a pool of so many tokens. Activations aren't counted."""
    fullest = max(part.weight_bytes + tokens * part.token_bytes for part in parts)
    nodes = math.ceil(len(parts) / _GPUS_IN_A_NODE)
    count = f"{len(parts)} GPUs in {nodes} node{'s' * (nodes > 1)}"
    for name, size in _GPU_BYTES.items():
        spare = (utilization * size - fullest) / GIB
        detail = f"doesn't fit: the fullest of {count} lacks {-spare:.1f} GiB"
        if spare > 0:
            detail = f"the fullest of {count} has {spare:.1f} GiB left, for activations and more KV"
        yield Finding(f"On {name}s", "", detail)
