"""`shoal generate` and `shoal chat`: a model in this process, at the terminal."""

import contextlib
import sys
from collections.abc import Generator, Iterator
from typing import Annotated, Any

import typer

from shoal.cli.options import ModelArgument, OptionalModelArgument, load_llm, with_options
from shoal.config import EngineConfig
from shoal.errors import RequestError
from shoal.frontend.sampling_params import SamplingParams

MaxTokens = Annotated[int | None, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. By default, the model's.")]
TopP = Annotated[float | None, typer.Option(help="Sample within this much of the probability.")]
TopK = Annotated[int | None, typer.Option(help="Sample among this many tokens.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same answer.")]
Lora = Annotated[str | None, typer.Option(help="The adapter to use, by its name in lora_modules.")]


@with_options(EngineConfig)
def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - for standard input.")],
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. Repeatable.")] = None,
    lora: Lora = None,
    *,
    options: dict[str, Any],
) -> None:
    """Continue a prompt, and print the new text."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        stop=stop,
    )
    with load_llm(model, options, lora) as llm:
        _show(llm.stream(sys.stdin.read() if prompt == "-" else prompt, params, lora=lora))


@with_options(EngineConfig)
def chat(
    model: OptionalModelArgument = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    lora: Lora = None,
    *,
    options: dict[str, Any],
) -> None:
    """Chat with a model. Ctrl-C cuts an answer short, /reset starts over, and Ctrl-D quits."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed
    )
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    with load_llm(model, options, lora) as llm:
        for line in _lines():
            if line == "/reset":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _show(llm.stream(asked, params, lora=lora))
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error}. Type /reset to start over.", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if is_interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print("Type /reset to start over, or Ctrl-D to quit.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_interactive else "").strip():
                yield line


def _show(pieces: Generator[str, None, None]) -> str:
    """Print an answer as it comes, until it ends or Ctrl-C does; return what was printed."""
    text = ""
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(pieces):
        for piece in pieces:
            print(piece, end="", flush=True)
            text += piece
    print()
    return text
