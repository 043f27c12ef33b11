"""Mixed requests, while processes are killed and frozen; then ten times the load that is admitted.

It starts its own server, on loopback. See docs/reliability.md.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
from faults import Faults

from shoal.tools.local_server import local_server

MAX_NUM_SEQS, QUEUE, REPLICAS, VOCABULARY = 8, 8, 2, 2000
OPTIONS = {"replicas": REPLICAS, "max_num_seqs": MAX_NUM_SEQS, "max_queue": QUEUE, "gateways": 2}
# Small enough that pages are evicted, and the tier overflows, all through the run.
OPTIONS |= {"kv_cache_tokens": 1536, "kv_store_memory": "4MiB", "kv_fetch": "always", "threads": 1}
SHAPES = {
    "experts": {"tp": 2, "ep": 1},
    "stages": {"pp": 2, "prefill_replicas": 1, "prefill_threshold": 100},
}
KINDS, CLIENTS, LEAVING_SHARE = 200, 16, 0.05
RETRY_SECONDS = 2  # as Retry-After says
SILENT_SECONDS = 7  # a stream has keep-alives, so after this its gateway is taken for lost
OVERLOAD_SECONDS, SETTLING_SECONDS, MOST_SENDS = 30, 300, 20
MOST_GROWTH = 0.05  # of a process's memory, from the run's second quarter to its last

Json = dict[str, Any]


def write_model(folder: Path) -> None:
    """A tiny random mixture of experts, so that the time goes to the cluster's own work."""
    import torch
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = MixtralConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes)
    MixtralForCausalLM(config).save_pretrained(folder)


def mixed_bodies() -> list[Json]:
    draw, tokens = random.Random(0), range(VOCABULARY)
    prefixes = [draw.choices(tokens, k=size) for size in (0, 0, 70, 100, 130, 200, 400, 600)]
    settings = [
        {"temperature": 0},
        {"top_p": 0.9, "n": 2, "logprobs": 0},
        {"frequency_penalty": 0.5, "repetition_penalty": 1.1, "logprobs": 0},
        {"top_k": 20, "stop_token_ids": list(range(40))},
    ]
    return [
        {
            "model": draw.choice(list(SHAPES)),
            "prompt": draw.choice(prefixes) + draw.choices(tokens, k=draw.randint(1, 150)),
            "max_tokens": draw.randint(1, 100),
            "seed": seed,
            "priority": draw.choice([0, 0, -1, 1]),
            "return_token_ids": True,
            "stream": draw.random() < 0.8,
            "stream_options": {"resumable": True},
        }
        | draw.choice(settings)
        for seed in range(KINDS)
    ]


class RefusedError(Exception):
    """It has the status, or the message of an error event."""


class Soak:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session, self.bodies, self.counts = session, mixed_bodies(), Counter[str]()
        self.recoveries = Counter[str]()

    async def status(self) -> Json:
        while True:
            try:
                async with asyncio.timeout(3), self.session.get("/status") as response:
                    return await response.json()
            except (aiohttp.ClientError, TimeoutError):
                await asyncio.sleep(0.1)

    async def chunks(self, body: Json) -> AsyncIterator[Json]:
        """As a client should, it sends the request again if its connection breaks."""
        headers: dict[str, str] = {}
        timeout = aiohttp.ClientTimeout(900, sock_read=SILENT_SECONDS if body["stream"] else None)
        for _ in range(MOST_SENDS):
            sending = self.session.post(
                "/v1/completions", json=body, headers=headers, timeout=timeout
            )
            try:
                async with sending as response:
                    if response.status != 200:
                        raise RefusedError(response.status)
                    if not body["stream"]:
                        yield await response.json()
                        return
                    while (event := await response.content.readuntil(b"\n\n")).endswith(b"\n\n"):
                        fields = dict(x.split(": ", 1) for x in event.decode().split("\n") if x)
                        if fields.get("data") == "[DONE]":
                            return
                        if "data" in fields:
                            yield json.loads(fields["data"])
                            headers["last-event-id"] = fields["id"]
            except aiohttp.ClientError:
                pass
            self.recoveries["resumed" if headers else "sent again"] += 1
        raise RefusedError("no gateway answered")

    async def complete(self, body: Json) -> object:
        """Each choice's tokens, logprobs and ending; or else the status, or the error event."""
        choices = defaultdict(lambda: [[], [], None])
        try:
            async for chunk in self.chunks(body):
                if "error" in chunk:
                    return chunk["error"]["message"]
                for piece in chunk["choices"]:
                    whole = choices[piece["index"]]
                    whole[0] += piece["token_ids"]
                    whole[1] += piece["logprobs"]["token_logprobs"] if piece["logprobs"] else []
                    whole[2] = piece["finish_reason"]
        except RefusedError as error:
            return error.args[0]
        return dict(choices)

    async def insist(self, body: Json) -> object:
        """A lost replica takes its share of the queue with it."""
        while (answer := await self.complete(body)) == 429:
            self.recoveries["told to wait"] += 1
            await asyncio.sleep(RETRY_SECONDS)
        return answer

    async def run(self, requests: int, faults: Faults, least_faults: int, seconds: float) -> None:
        """Until there have been enough of both requests and faults."""
        draw = random.Random(1)

        async def client() -> None:
            while self.counts.total() < requests or faults.counts.total() < least_faults:
                kind = draw.randrange(KINDS)
                patience = draw.random() / 4 if draw.random() < LEAVING_SHARE else None
                try:
                    answer = await asyncio.wait_for(self.insist(self.bodies[kind]), patience)
                except TimeoutError:
                    self.counts["left early" if patience else "LOST"] += 1
                else:
                    wrong = "CHANGED" if isinstance(answer, dict) else f"LOST ({answer})"
                    self.counts["same" if answer == self.expected[kind] else wrong] += 1

        await self.settled()
        self.expected = [await self.insist(body) for body in self.bodies]  # each alone
        assert all(isinstance(answer, dict) for answer in self.expected), self.expected[0]
        async with asyncio.TaskGroup() as tasks:
            striking = tasks.create_task(faults.keep_striking(seconds))
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            striking.cancel()

    async def settled(self) -> Json:
        wanted = sum(REPLICAS + shape.get("prefill_replicas", 0) for shape in SHAPES.values())
        async with asyncio.timeout(SETTLING_SECONDS):
            while True:
                await asyncio.sleep(1)
                replicas = (status := await self.status())["replicas"]
                is_idle = not any(each["running"] + each["waiting"] for each in replicas)
                if len(replicas) == wanted and is_idle:
                    return status

    async def overload(self) -> tuple[Counter[object], list[float]]:
        outcomes, refusals, end = Counter[object](), [], time.monotonic() + OVERLOAD_SECONDS

        async def client(draw: random.Random) -> None:
            await asyncio.sleep(draw.random() * 2)
            while (began := time.monotonic()) < end:
                answer = await self.complete(self.bodies[kind := draw.randrange(KINDS)])
                outcomes[200 if answer == self.expected[kind] else str(answer)[:80]] += 1
                if answer == 429:
                    refusals.append(time.monotonic() - began)
                    await asyncio.sleep(RETRY_SECONDS)

        clients = 10 * len(SHAPES) * REPLICAS * (MAX_NUM_SEQS + QUEUE)
        await asyncio.gather(*(client(random.Random(seed)) for seed in range(clients)))
        return outcomes, sorted(refusals)


def memory_is_flat(faults: Faults) -> bool:
    """Of each process that lasted the whole run."""
    print("MiB in the run's second quarter, and in its last:")
    samples, is_flat = max(map(len, faults.memory.values())), True
    for process, sizes in faults.memory.items():
        if len(sizes) == samples and process.is_running():
            quarter = max(samples // 4, 1)
            early, late = map(statistics.mean, (sizes[quarter : 2 * quarter], sizes[-quarter:]))
            grew = late > (1 + MOST_GROWTH) * early + 2
            print(f"  {process.name()} {process.pid}: {early:.0f}, {late:.0f}{' GREW' * grew}")
            is_flat &= not grew
    return is_flat


async def soak(url: str, server: int, options: argparse.Namespace) -> bool:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # so that both gateways get some
    async with aiohttp.ClientSession(url, connector=connector) as session:
        run, began = Soak(session), time.monotonic()
        faults = Faults(server, run.status)
        await run.run(options.requests, faults, options.faults, options.seconds)
        print(f"{run.counts.total()} requests in {time.monotonic() - began:.0f} s")
        print(f"{dict(run.counts)}, after {dict(run.recoveries)}")
        print(f"{faults.counts.total()} faults: {dict(faults.counts)}")
        before = await run.settled()
        moved = sum(len(failure["requests"]) for failure in before["failures"])
        print(f"{len(before['failures'])} replicas were lost, with {moved} requests open")
        is_flat = memory_is_flat(faults)

        outcomes, refusals = await run.overload()
        after = await run.settled()
    ids = [{replica["id"] for replica in status["replicas"]} for status in (before, after)]
    leaked = sum(r["kv_pages_used"] for status in (before, after) for r in status["replicas"])
    median, p99 = (refusals[int(len(refusals) * share)] * 1000 for share in (0.5, 0.99))
    print(f"Overloaded: {dict(outcomes)}. A 429 took {median:.0f} ms, and {p99:.0f} ms at p99")
    print(f"Restarted by the overload: {len(ids[1] - ids[0])}. Pages still held: {leaked}")
    is_whole = run.counts.keys() <= {"same", "left early"} and outcomes.keys() == {200, "429"}
    return is_whole and is_flat and ids[0] == ids[1] and not leaked


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="at least")
    parser.add_argument("--faults", type=int, default=32, help="at least")
    parser.add_argument("--seconds", type=float, default=8, help="between faults")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        models = [{"model": folder, "served_model_name": name} | SHAPES[name] for name in SHAPES]
        with local_server({"models": models} | OPTIONS) as server:
            sys.exit(not asyncio.run(soak(server.url, server.process.pid, options)))


if __name__ == "__main__":
    main()
