"""`shoal bench`: measures a server's latency, throughput and goodput."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from shoal.cli.options import (
    ApiKey,
    AsJson,
    check_model_or_url,
    refuse_unused_adapters,
    with_options,
)
from shoal.config import EngineConfig
from shoal.errors import ShoalError
from shoal.io.text_files import check_writable, write_text
from shoal.terminal import progress_bar

N = TypeVar("N", int, float)


def _sweep(meaning: str) -> Any:
    return typer.Option(metavar="N[,N]", help=f"{meaning} Several make a sweep.")


def _target(meaning: str) -> Any:
    return typer.Option(min=0, metavar="MS", help=f"For goodput: the most for {meaning}.")


@with_options(EngineConfig)
def bench(
    model: Annotated[
        str | None, typer.Argument(help="A model to serve and time; with --url, its name there.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="A running OpenAI-compatible server.")] = None,
    workload: Annotated[
        Literal["single", "few", "crowd", "prefix", "long"],
        typer.Option(help="A preset for the next five options."),
    ] = "crowd",
    requests: Annotated[int | None, typer.Option(min=1, help="Requests in a run.")] = None,
    concurrency: Annotated[str | None, _sweep("Requests at a time.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="A prompt's own tokens.")] = None,
    shared_tokens: Annotated[int | None, typer.Option(min=0, help="A common prefix.")] = None,
    new_tokens: Annotated[int | None, typer.Option(min=1, help="Tokens in an answer.")] = None,
    request_rate: Annotated[str | None, _sweep("Requests a second, at random moments.")] = None,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help="Send these.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Replay this traffic.")] = None,
    encoding: Annotated[str | None, typer.Option(help="That file's, if not UTF-8.")] = None,
    trace_speed: Annotated[str | None, _sweep("How many times as fast.")] = None,
    trace_scale: Annotated[float, typer.Option(min=1e-3, max=16, help="Of its lengths.")] = 1,
    ttft: Annotated[float | None, _target("the first token")] = None,
    tpot: Annotated[float | None, _target("each later token, on average")] = None,
    latency: Annotated[float | None, _target("a whole request")] = None,
    vocab_size: Annotated[int, typer.Option(min=1, help="Prompts use ids below this.")] = 30_000,
    seed: Annotated[int | None, typer.Option(help="Repeat the same prompts and moments.")] = None,
    api_key: ApiKey = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report.")] = None,
    as_json: AsJson = False,
    *,
    options: dict[str, Any],
) -> None:
    """Measure latency, throughput and goodput, at one load or at several."""
    from shoal.tools.bench import report
    from shoal.tools.bench.runner import Load, sweep
    from shoal.tools.bench.timing import Targets
    from shoal.tools.bench.workloads import WORKLOADS, prompts_from, replay_of
    from shoal.tools.client import Client
    from shoal.tools.local_server import local_server

    check_model_or_url(model, url, options)
    sizes = {"prompt_tokens": prompt_tokens, "shared_tokens": shared_tokens}
    _refuse_beside(prompts and "prompts", **sizes)
    sizes |= {"new_tokens": new_tokens}
    _refuse_beside(trace and "trace", prompts=prompts, request_rate=request_rate, **sizes)
    if not trace and (trace_speed or trace_scale != 1):
        raise ShoalError("--trace-speed and --trace-scale need a --trace")
    if encoding and not (trace or prompts):
        raise ShoalError("--encoding needs --prompts or a --trace")
    sizes |= {"requests": requests}
    preset = replace(WORKLOADS[workload], **{k: v for k, v in sizes.items() if v is not None})
    usual = None if request_rate or trace else preset.concurrency
    levels = product(
        _numbers("concurrency", concurrency, int, usual),
        _numbers("request-rate", request_rate, float, None),
        _numbers("trace-speed", trace_speed, float, 1.0 if trace else None),
    )
    loads = [Load(*level) for level in levels]
    targets = Targets(ttft, tpot, latency) if {ttft, tpot, latency} != {None} else None
    if trace:
        calls = replay_of(trace, requests, trace_scale, vocab_size, encoding)
    elif prompts:
        calls = prompts_from(prompts, requests, preset.new_tokens, encoding)
    else:
        calls = preset.calls(seed, vocab_size)
    if html:
        check_writable(html)

    with ExitStack() as stack:
        if not url:
            refuse_unused_adapters(options)
            settings = options | {"model": model or options["model"], "api_key": api_key}
            url, model = stack.enter_context(local_server(settings)).url, None
        client, bar = Client(url, api_key, "benchmark"), stack.enter_context(progress_bar("Timing"))
        runs = list(
            sweep(client, calls, loads, model=model, seed=seed, targets=targets, progress=bar)
        )
    print(report.as_json(runs) if as_json else report.as_text(runs))
    if html:
        source = Path(trace or prompts or "").name or "random tokens"
        write_text(html, report.as_html(runs, source, targets))


def _refuse_beside(file_flag: str | None, **others: object) -> None:
    for name, value in others.items():
        if file_flag and value is not None:
            raise ShoalError(f"--{name.replace('_', '-')} can't be combined with --{file_flag}")


def _numbers(
    flag: str, given: str | None, kind: Callable[[str], N], default: N | None
) -> list[N | None]:
    if given is None:
        return [default]
    try:
        numbers = [kind(part) for part in given.split(",")]
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < math.inf for number in numbers):
        raise ShoalError(f"--{flag} takes numbers above 0, with commas between, not {given!r}")
    return list(numbers)
