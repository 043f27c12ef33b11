from typing import Annotated, Any

import typer

from shoal.cli.options import ModelArgument, engine_options, with_options
from shoal.config import EngineConfig

_PROMPT = "A shoal is a group of fish that stay together, and a school is one that swims in step."


@with_options(EngineConfig)
def compare(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The text to run.", show_default=False)] = _PROMPT,
    tolerance: Annotated[float, typer.Option(min=0, help="Of the relative error.")] = 0.01,
    *,
    options: dict[str, Any],
) -> None:
    """Run a model here and in transformers, and name the first layer at which they differ."""
    from shoal.llm import LLM
    from shoal.tools.compare import compare

    with LLM(model, **engine_options(options)) as llm:
        comparison = compare(llm, llm.encode(prompt))
    culprit = comparison.first_divergence(tolerance)
    for name, error in comparison.errors.items():
        print(f"{error:8.3%}  {name}")
        if name == culprit:
            print(f"First divergence: {name}")
            raise typer.Exit(1)
    print(f"All {len(comparison.errors)} points agree within {tolerance:.1%}")
