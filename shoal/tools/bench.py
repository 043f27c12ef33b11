"""Times any OpenAI-compatible server, through streamed completions."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import aiohttp
import numpy as np

from shoal.errors import ShoalError, first_line

_SILENCE_SECONDS = 600  # a server that sends nothing for this long has failed


@dataclass(frozen=True)
class Workload:
    """Greedy requests on random token ids, `concurrency` at a time."""

    requests: int
    concurrency: int
    prompt_tokens: int  # beyond the shared ones
    new_tokens: int
    shared_tokens: int = 0

    def prompts(self, seed: int | None, vocab_size: int) -> list[list[int]]:
        token_ids = range(vocab_size // 30, vocab_size)  # special tokens tend to come first
        draw = random.Random(seed)
        shared = draw.choices(token_ids, k=self.shared_tokens)
        return [
            shared + draw.choices(token_ids, k=self.prompt_tokens) for _ in range(self.requests)
        ]


WORKLOADS = {
    "single": Workload(requests=1, concurrency=1, prompt_tokens=128, new_tokens=128),
    "crowd": Workload(requests=32, concurrency=16, prompt_tokens=128, new_tokens=64),
    "prefix": Workload(16, concurrency=16, prompt_tokens=32, new_tokens=32, shared_tokens=1024),
    "long": Workload(requests=1, concurrency=1, prompt_tokens=2048, new_tokens=1),
}


@dataclass
class Trace:
    """One request's timings, in seconds."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk with a choice
    counts: list[int | None] = field(default_factory=list)  # tokens by then, if the server says
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def new_tokens(self) -> int:
        return int(self.usage.get("completion_tokens", len(self.arrivals)))

    def token_gaps(self) -> list[float]:
        """The wait for each token after the first chunk. A chunk's tokens share its wait."""
        gaps = []
        for (began, before), (ended, after) in pairwise(
            zip(self.arrivals, self.counts, strict=True)
        ):
            tokens = 1 if before is None or after is None else after - before
            gaps += [(ended - began) / tokens for _ in range(tokens)]
        return gaps


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float

    @classmethod
    def in_milliseconds(cls, seconds: list[float]) -> Self | None:
        return cls(*(np.percentile(seconds, [50, 99]) * 1000).tolist()) if seconds else None


@dataclass(frozen=True)
class Summary:
    model: str
    requests: int
    seconds: float  # from the first request sent to the last one finished
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    time_to_first_token_ms: Spread | None
    inter_token_latency_ms: Spread | None
    inter_chunk_latency_ms: Spread | None

    @classmethod
    def of(cls, model: str, traces: list[Trace]) -> Self:
        seconds = max(t.arrivals[-1] for t in traces) - min(t.sent for t in traces)
        output_tokens = sum(t.new_tokens for t in traces)
        details = [t.usage.get("prompt_tokens_details") or {} for t in traces]
        chunk_gaps = [later - earlier for t in traces for earlier, later in pairwise(t.arrivals)]
        return cls(
            model=model,
            requests=len(traces),
            seconds=seconds,
            prompt_tokens=sum(t.usage.get("prompt_tokens", 0) for t in traces),
            cached_tokens=sum(each.get("cached_tokens") or 0 for each in details),
            output_tokens=output_tokens,
            requests_per_second=len(traces) / seconds,
            output_tokens_per_second=output_tokens / seconds,
            time_to_first_token_ms=Spread.in_milliseconds([t.arrivals[0] - t.sent for t in traces]),
            inter_token_latency_ms=Spread.in_milliseconds(
                [g for t in traces for g in t.token_gaps()]
            ),
            inter_chunk_latency_ms=Spread.in_milliseconds(chunk_gaps),
        )


def measure(
    url: str,
    workload: Workload,
    *,
    model: str | None = None,
    api_key: str | None = None,
    seed: int | None = None,
    vocab_size: int = 30_000,
) -> Summary:
    """Run `workload` after one short warm-up request. Any failed request fails the run.

    Without a seed the prompts are new, so that an earlier run's cache can't flatter this one.
    """
    if not url.startswith(("http://", "https://")):
        raise ShoalError(f"the URL {url!r} must begin with http:// or https://")
    base = f"{url.rstrip('/').removesuffix('/v1')}/v1"
    try:
        return asyncio.run(
            _measure(base, workload, workload.prompts(seed, vocab_size), model, api_key)
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ShoalError(f"can't benchmark {url}: {first_line(error)}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShoalError(f"{url} doesn't answer as OpenAI's API does: {error!r}") from None


async def _measure(
    base: str, workload: Workload, prompts: list[list[int]], model: str | None, api_key: str | None
) -> Summary:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_SECONDS),
    ) as session:
        name = model or await _first_model(session, base)
        turns = asyncio.Semaphore(workload.concurrency)

        async def in_turn(prompt: list[int], new_tokens: int) -> Trace:
            async with turns:
                return await _stream(session, base, name, prompt, new_tokens)

        await in_turn(prompts[0][-4:], 4)
        traces = await asyncio.gather(*(in_turn(p, workload.new_tokens) for p in prompts))
    return Summary.of(name, traces)


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    async with session.get(f"{base}/models") as response:
        await _check(response)
        return str((await response.json())["data"][0]["id"])


async def _stream(
    session: aiohttp.ClientSession, base: str, model: str, prompt: list[int], new_tokens: int
) -> Trace:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    trace, is_finished = Trace(sent=time.perf_counter()), False
    async with session.post(f"{base}/completions", json=body) as response:
        await _check(response)
        async for line in response.content:
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue
            event = json.loads(data)
            if "error" in event:
                raise ShoalError(f"a stream from {base} failed: {event['error']}")
            usage = event.get("usage") or {}
            trace.usage = usage or trace.usage
            if event["choices"]:
                trace.arrivals.append(time.perf_counter())
                trace.counts.append(usage.get("completion_tokens"))
                is_finished |= bool(event["choices"][0].get("finish_reason"))
    if not is_finished:
        raise ShoalError(f"a stream from {base} ended before its answer did")
    return trace


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        detail = " ".join((await response.text()).split())[:300]
        raise ShoalError(f"{response.url} answered {response.status}: {detail}")
