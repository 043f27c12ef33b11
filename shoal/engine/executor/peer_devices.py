"""Shows each worker the GPUs of its replica's other workers on its host, for peer access.

Its own comes first, so that it is the default device of every thread and child process.
"""

import os
from collections.abc import Mapping, Sequence

# Those that take devices in any order. Other vendors' workers see only their own.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def own_device() -> dict[str, str]:
    """The variables that now show this process a single device."""
    values = {name: os.environ.get(name, "") for name in _VARIABLES}
    return {name: value for name, value in values.items() if value and "," not in value}


def show_peers(index: int, nodes: Sequence[str], devices: Sequence[Mapping[str, str]]) -> None:
    """Before the driver starts, which reads them once. `devices` has each worker's `own_device`."""
    near = [each for each, node in zip(devices, nodes, strict=True) if node == nodes[index]]
    for name, own in devices[index].items():
        os.environ[name] = ",".join(dict.fromkeys([own, *(each.get(name, own) for each in near)]))
