import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from shoal import LLM
from shoal.cluster.ray_environment import local_cluster_environment

NODE_MEMORY = 3 << 30


@pytest.fixture(scope="package")
def cluster():
    """Two Ray nodes on this machine, to which this process is connected."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, local_cluster_environment(Path(home))),
    ):
        import ray
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        ray_constants.ENABLE_RAY_CLUSTER = False  # for loopback, if Ray was imported before
        nodes = Cluster()
        for name in ("near", "far"):
            sizes = {"num_cpus": 1, "memory": NODE_MEMORY, "object_store_memory": 100 << 20}
            nodes.add_node(resources={name: 1}, include_dashboard=False, **sizes)
        try:
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(scope="package")
def spread(cluster):
    """Makes an `LLM`, on the last one's actors if there are as many: starting them takes seconds.

    With `hosts=2`, members or runs of them alternate between the nodes. Use only the latest.
    """
    from shoal.cluster.connect import Placement
    from shoal.cluster.remote_engine import RemoteEngine

    kept = {}

    def make(folder, hosts=1, **options):
        def start(config, _):
            together = config.members // config.pp if config.pp > 1 else 1
            places = tuple(["near", "far"][i // together % hosts] for i in range(config.members))
            if places not in kept or not kept[places].close.alive:
                while kept:
                    kept.popitem()[1].close()
                bundles = [{"CPU": 0.001, place: 0.001} for place in places]
                kept[places] = RemoteEngine(Placement(config, bundles))
            try:
                kept[places].load(config)
            except BaseException:
                kept.popitem()[1].close()
                raise
            return kept[places]

        with mock.patch("shoal.llm._start_engine", start):
            return LLM(folder, **{"kv_cache_tokens": 1024} | options)

    yield make
    while kept:
        kept.popitem()[1].close()
