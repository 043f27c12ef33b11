from typing import Any

import typer

from shoal.cli.options import OptionalModelArgument, engine_options, with_options
from shoal.config import EngineConfig


@with_options(EngineConfig)
def doctor(model: OptionalModelArgument = None, *, options: dict[str, Any]) -> None:
    """Describe this machine, and check each kernel on it: at MODEL's sizes, if one is named."""
    model = model or options.get("model")
    config = EngineConfig.parse(engine_options(options) | {"model": model or "none"})

    from shoal.tools.doctor import examine

    has_failed = False
    for finding in examine(config, has_model=bool(model)):
        print(finding.row(name_width=21), flush=True)
        has_failed |= finding.has_failed
    raise typer.Exit(int(has_failed))
