"""How many replicas there should be. Serve's controller loads this, so it imports little."""

import math
from typing import Any

from shoal.engine.messages import Stats

DEMAND = "shoal_demand"
_PROMPTS_PER_REPLICA = 2  # one that is being prefilled, and the next


def demand(stats: Stats, max_num_seqs: int) -> float:
    """One replica's work, in replicas."""
    fitting = max(stats.running, 1) if stats.is_short_of_pages else max_num_seqs
    return (stats.running + stats.waiting) / fitting


def prefill_demand(stats: Stats, backlog: int, step_tokens: int) -> float:
    """Likewise. A prefill replica takes one long prompt at a time, or a step of short ones."""
    return min(stats.running + stats.waiting, backlog / step_tokens) / _PROMPTS_PER_REPLICA


def wanted_replicas(context: Any) -> tuple[int, dict[str, Any]]:
    """A Serve autoscaling policy. Serve applies the bounds and the delays."""
    reported = (context.aggregated_metrics or {}).get(DEMAND, {})
    demands = [reported[replica] for replica in context.running_replicas if replica in reported]
    wanted = math.ceil(sum(demands)) if demands else context.target_num_replicas
    return wanted, {}
