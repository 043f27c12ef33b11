"""Whether evicted pages come back with their bits, and what copying them out costs the steps."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpu.shapes import Setup
from gpu.speed import Shoal
from shoal.engine.checks.findings import Finding, Verdict, verdict
from shoal.engine.messages import Request, Sampling
from shoal.kvstore.prefix_hashing import extend_hashes, root_hash

_SENDING_SECONDS = 1  # in which the last bundle goes


class Storage:
    """Stands in for the cluster's store. It counts all pages, and keeps only some."""

    def __init__(self, wanted: list[bytes]) -> None:
        self._wanted, self._kept, self.bytes = set(wanted), dict[bytes, np.ndarray](), 0

    def put(self, _rank: int, hashes: list[bytes], rows: np.ndarray, _durable: bool = True) -> None:
        self._kept |= {key: rows[i].copy() for i, key in enumerate(hashes) if key in self._wanted}
        self.bytes += rows.nbytes

    def get(self, _rank: int, hashes: list[bytes]) -> list[np.ndarray]:
        return [self._kept[key][None] for key in hashes]


def measure(setup: Setup) -> Iterator[Finding]:
    """With a pool that an offline job overflows."""
    shape = setup.shape
    tokens = max(shape.batches) * shape.context_tokens
    lengths = {
        "max_model_len": 2 * shape.context_tokens,
        "page_size": min(shape.context_tokens // 4, 16),
    }
    subject = Shoal(replace(setup, tuning_seconds=0), "", kv_cache_tokens=tokens, **lengths)
    engine, prompt, hashes = subject.engine, list(range(shape.context_tokens + 1)), list[bytes]()
    extend_hashes(
        hashes, prompt[:-1], engine.spec.config.page_size, root_hash(engine.fingerprint, "")
    )
    storage = Storage(hashes)

    def answer() -> tuple[int, object]:
        engine.add(Request("kept", prompt, 1, Sampling(), logprobs=5))
        [update] = [update for news in engine.run() for update in news]
        return update.cached_tokens, update.logprobs

    def comes_back() -> tuple[Verdict, str]:
        connector = engine.start_connector(storage)
        answer()
        expected = answer()
        while set(hashes) & set(connector.inventory()):
            subject.offline_rates()
        time.sleep(_SENDING_SECONDS)
        connector.fetch(fetch := connector.plan_fetch(0, hashes))
        while connector.land(fetch):
            pass
        is_same = connector.fetched == len(hashes) and answer() == expected
        return verdict(
            is_same
        ), f"{connector.fetched} of {len(hashes)} pages, and the same logprobs"

    def cost() -> tuple[Verdict, str]:
        engine.start_connector(None)
        without = subject.offline_rates()[0]
        engine.start_connector(storage)
        storage.bytes, began = 0, time.perf_counter()
        share = subject.offline_rates()[0] / without
        rate = storage.bytes / (time.perf_counter() - began) / 1e9
        return "", f"{share:8.1%} of the speed without it, while it takes {rate:.1f} GB/s"

    yield Finding.of("cold tier: evicted pages come back", comes_back)
    yield Finding.of("cold tier: offline", cost)
