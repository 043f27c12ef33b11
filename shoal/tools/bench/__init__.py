"""Times any OpenAI-compatible server, through streamed completions."""

from shoal.tools.bench.runner import measure
from shoal.tools.bench.timing import Summary, Trace
from shoal.tools.bench.workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Summary", "Trace", "Workload", "measure"]
