"""How many replicas there should be. Serve's controller loads this, so it imports little."""

import math
from typing import Any

from shoal.engine.messages import Stats

DEMAND = "shoal_demand"


def demand(stats: Stats, seats: int) -> float:
    """One replica's work, in replicas. If any wait, then those that run are all that fit."""
    is_full = stats.waiting and stats.kv_pages_used > 0.9 * stats.kv_pages_total
    return (stats.running + stats.waiting) / (max(stats.running, 1) if is_full else seats)


def wanted_replicas(context: Any) -> tuple[int, dict[str, Any]]:
    """A Serve autoscaling policy. Serve applies the bounds and the delays."""
    reported = (context.aggregated_metrics or {}).get(DEMAND, {})
    demands = [reported[replica] for replica in context.running_replicas if replica in reported]
    return math.ceil(sum(demands)) if demands else context.target_num_replicas, {}
