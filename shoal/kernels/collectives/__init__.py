"""How the members of a group exchange tensors: through shared memory, or `torch.distributed`."""

from shoal.kernels.collectives.base import Collectives, Seat

__all__ = ["Collectives", "Seat"]
