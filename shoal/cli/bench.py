import json
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from shoal.cli.options import with_options
from shoal.config import EngineConfig
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.tools.bench import Summary


@with_options(EngineConfig)
def bench(
    model: Annotated[
        str | None, typer.Argument(help="A model to serve and time; with --url, its name there.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="A running OpenAI-compatible server.")] = None,
    workload: Annotated[
        Literal["single", "crowd", "prefix", "long"],
        typer.Option(help="A preset for the next five options."),
    ] = "crowd",
    requests: Annotated[int | None, typer.Option(min=1, help="Requests in all.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Requests at a time.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, help="A prompt's own tokens.")] = None,
    shared_tokens: Annotated[int | None, typer.Option(min=0, help="A common prefix.")] = None,
    new_tokens: Annotated[int | None, typer.Option(min=1, help="Tokens in an answer.")] = None,
    vocab_size: Annotated[int, typer.Option(min=1, help="Prompts use ids below this.")] = 30_000,
    seed: Annotated[int | None, typer.Option(help="Repeat the same prompts.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="SHOAL_API_KEY", help="For --url.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    options: dict[str, Any],
) -> None:
    """Measure time to first token, inter-token latency and throughput."""
    from shoal.tools.bench import WORKLOADS, measure
    from shoal.tools.local_server import local_server

    sizes = {
        "requests": requests,
        "concurrency": concurrency,
        "prompt_tokens": prompt_tokens,
        "shared_tokens": shared_tokens,
        "new_tokens": new_tokens,
    }
    load = replace(WORKLOADS[workload], **{k: v for k, v in sizes.items() if v is not None})
    if url and options:
        raise ShoalError(f"{next(iter(options))} is an engine option, so it has no effect on --url")
    if not url and not (model or options.get("model")):
        raise ShoalError("name a model to serve, or give the --url of a server")
    with ExitStack() as stack:
        if not url:
            settings = options | {"model": model or options["model"], "api_key": api_key}
            url, model = stack.enter_context(local_server(settings)).url, None
        summary = measure(url, load, model=model, api_key=api_key, seed=seed, vocab_size=vocab_size)
    print(json.dumps(asdict(summary)) if as_json else _table(summary))


def _table(summary: "Summary") -> str:
    spreads = {
        "Time to first token": summary.time_to_first_token_ms,
        "Inter-token latency": summary.inter_token_latency_ms,
        "Gap between chunks": summary.inter_chunk_latency_ms,
    }
    rows = {
        "Model": summary.model,
        "Requests": f"{summary.requests} in {summary.seconds:.2f} s",
        "Prompt tokens": f"{summary.prompt_tokens} ({summary.cached_tokens} cached)",
        "Output tokens": str(summary.output_tokens),
        "Throughput": f"{summary.output_tokens_per_second:.1f} output tokens/s",
    } | {
        label: f"{spread.median:.1f} ms median, {spread.p99:.1f} ms p99"
        for label, spread in spreads.items()
        if spread
    }
    return "\n".join(f"{label:<21}{value}" for label, value in rows.items())
