"""What a gateway and the KV store spend, in front of many simulated replicas.

The gateway, its router and the store's actor are real, and so are HTTP, TCP and Ray between them.
The traffic is Mooncake's trace at full length. Time runs slowly, so that two cores can keep up,
and each part's CPU time is divided by the simulated time. See docs/routing.md.
"""

import argparse
import asyncio
import logging
import os
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from mooncake import BLOCK_TOKENS, REPLICAS_FOR_A_TRACE, Arrival, read_trace

from shoal.cluster.runtime import embedded_cluster

APPLICATION, STORE, PAGE_TOKENS = "scale", "store", 16
WARM_SECONDS, TIMED_SECONDS = 15, 15  # simulated. An answer takes about ten
TICK_SECONDS = 3  # the trace rounds its times to this, and they are spread out again


def block_tokens(block: int) -> list[int]:
    return np.random.default_rng(block).integers(999, 40_000, BLOCK_TOKENS).tolist()


class Clients:
    """Streams each arrival's answer, in a process of its own."""

    async def run(self, url: str, trace: list[Arrival], slowdown: float) -> None:
        import aiohttp
        import msgspec

        async def ask(session: aiohttp.ClientSession, arrival: Arrival) -> None:
            await asyncio.sleep(arrival.time * slowdown)
            prompt = [token for block in arrival.blocks for token in block_tokens(block)]
            prompt += block_tokens(random.getrandbits(60))[: arrival.prompt_tokens - len(prompt)]
            body = {"prompt": prompt, "max_tokens": max(arrival.new_tokens, 1), "stream": True}
            async with session.post("/v1/completions", data=msgspec.json.encode(body)) as reply:
                reply.raise_for_status()
                async for _ in reply.content.iter_any():
                    pass

        settings = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(url, **settings) as session:
            await asyncio.gather(*(ask(session, arrival) for arrival in trace))


def timed(function: Callable[..., Awaitable[Any]], seconds: list[float]) -> Callable[..., Any]:
    async def wrapper(*arguments: object) -> object:
        began = time.perf_counter()
        result = await function(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    return wrapper


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


async def measure(options: argparse.Namespace) -> None:
    import ray
    from simulated_replicas import SimulatedReplicas

    from shoal.actors.kv_store import KVStore
    from shoal.cluster.app import http_config, served_model_config
    from shoal.config import ServeConfig
    from shoal.host import listen_on
    from shoal.ray_compat import SERVE_NAMESPACE
    from shoal.router.gateway import HttpServer
    from shoal.router.http.routes import Api
    from shoal.router.served_model import ServedModel

    size, slowdown = options.replicas, options.slowdown
    actor = ray.remote(num_cpus=0, max_concurrency=100_000)
    store = actor(KVStore).options(name=STORE, namespace=SERVE_NAMESPACE).remote(0)
    store_pid = (await store.status.remote()).pid
    empty = psutil.Process(store_pid).memory_info().rss
    here = {"runtime_env": {"env_vars": {"PYTHONPATH": str(Path(__file__).parent.resolve())}}}
    replicas = actor(SimulatedReplicas).options(**here).remote(APPLICATION, STORE, slowdown)
    await replicas.start.remote(size, options.blocks * BLOCK_TOKENS // PAGE_TOKENS, PAGE_TOKENS)
    pages = (await store.status.remote()).pages
    index_bytes = psutil.Process(store_pid).memory_info().rss - empty

    patient = dict.fromkeys(("heartbeat_timeout", "stall_timeout"), 10 * slowdown)
    settings = {"model": options.model, "replicas": size, "request_log": os.devnull}
    config = ServeConfig.parse(settings | patient)
    model = await ServedModel.load(served_model_config(config, "pool"), APPLICATION)
    decisions: list[float] = []
    model.router.route = timed(model.router.route, decisions)
    server = HttpServer(Api(http_config(config), [model], APPLICATION).asgi_app())
    serving = asyncio.create_task(server.serve([listener := listen_on("127.0.0.1", 0)]))

    trace = read_trace(options.trace, max(1, size // REPLICAS_FOR_A_TRACE))
    spread = random.Random(0).random
    trace = [each._replace(time=each.time + TICK_SECONDS * spread()) for each in trace]
    trace = [each for each in trace if each.time < WARM_SECONDS + TIMED_SECONDS]
    clients = actor(Clients).options(**here).remote()
    asking = clients.run.remote(f"http://127.0.0.1:{listener.getsockname()[1]}", trace, slowdown)
    await asyncio.sleep(WARM_SECONDS * slowdown)
    if ray.wait([asking], timeout=0)[0]:
        await asking  # it can only have failed
    decisions.clear()
    parts = {"One gateway": os.getpid(), "The store": store_pid}
    before = {name: cpu_seconds(pid) for name, pid in parts.items()}
    await asyncio.sleep(TIMED_SECONDS * slowdown)
    cores = {name: (cpu_seconds(pid) - before[name]) / TIMED_SECONDS for name, pid in parts.items()}
    cuts, rate = statistics.quantiles(decisions, n=100), len(decisions) / TIMED_SECONDS

    print(f"{len(model.replicas.ready)} replicas, {rate:.0f} requests a second")
    print(f"A decision: {cuts[49] * 1e3:.1f} ms, and {cuts[98] * 1e3:.1f} ms at p99")
    for name, used in cores.items():
        print(f"{name}: {used:.2f} cores, so it saturates at {size / used:.0f} replicas")
    print(f"The index: {pages:,} pages in {index_bytes / 2**30:.2f} GiB")
    began = time.perf_counter()
    await store.forget.remote(next(iter(model.replicas.ready)))
    print(f"Forgetting a lost replica: {(time.perf_counter() - began) * 1e3:.0f} ms")
    ray.kill(clients)
    server.should_exit = server.force_exit = True
    await serving
    logging.disable()  # or each replica is reported lost
    for _ in range(2):  # a connection's end starts further tasks
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--replicas", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=2048, help="of 512 tokens, in each cache")
    parser.add_argument("--slowdown", type=float, default=6)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with embedded_cluster({}, 0) as settle:
        settle()
        asyncio.run(measure(options))


if __name__ == "__main__":
    main()
